"""Paddle's classes, state dicts, names and files."""

from polyopt.frameworks.interface import Framework
from polyopt.frameworks.paddle import (
    detect,
    files,
    layers,
    optimizers,
    schedulers,
    snippet,
    state_dict,
)

FRAMEWORK = Framework(
    title="Paddle",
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
    example_call=snippet.example,
    own_dialects=lambda groups: [optimizers.own_dialect([x.rule for x in groups])] * len(groups),
    schedule_obstacle=schedulers.obstacle,
    clips=snippet.clips,
    scaler_code=schedulers.scaler_code,
    owns_safetensors=files.owns_safetensors,
    file_names=("model.pdparams", "optimizer.pdopt"),
    load_options=("group", "names", "model_key", "optimizer_key"),
)
