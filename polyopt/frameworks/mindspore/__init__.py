"""MindSpore's classes, state dicts, names and files."""

from polyopt.frameworks.interface import Framework
from polyopt.frameworks.mindspore import (
    detect,
    files,
    layers,
    optimizers,
    schedulers,
    snippet,
    state_dict,
)

FRAMEWORK = Framework(
    title="MindSpore",
    naming=layers.NAMING,
    dialects=optimizers.DIALECTS,
    bugs=optimizers.BUGS,
    read=files.read,
    write=files.write,
    find_run=files.find_run,
    candidates=detect.candidates,
    describe=detect.describe,
    read_state=state_dict.read_state,
    state_dicts=state_dict.state_dicts,
    resume_code=snippet.resume_code,
    constructor=snippet.constructor_of,
    own_dialects=lambda groups: [optimizers.own_dialect([x.rule for x in groups])] * len(groups),
    libraries=optimizers.FORMERS,
    counts_steps=True,
    schedule_obstacle=snippet.schedule_obstacle,
    scaler_code=schedulers.scaler_code,
    file_names=("model.ckpt", "optimizer.ckpt"),
    owns_safetensors=files.owns_safetensors,
    load_options=("group",),
    environment={"GLOG_v": "3"},
)
