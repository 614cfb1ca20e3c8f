"""MindSpore's classes, state dicts, names and files."""

from polyopt.frameworks.interface import Framework
from polyopt.frameworks.mindspore import classes, files, naming, resume_code, schedulers, state_dict

FRAMEWORK = Framework(
    title="MindSpore",
    naming=naming.NAMING,
    dialects=classes.DIALECTS,
    bugs=classes.BUGS,
    read=files.read,
    write=files.write,
    find_parts=files.find_parts,
    candidates=state_dict.candidates,
    describe=state_dict.describe,
    read_state=state_dict.read_state,
    state_dicts=state_dict.state_dicts,
    resume_code=resume_code.resume_code,
    recipe=resume_code.recipe,
    own_dialects=lambda groups: [classes.own_dialect([x.rule for x in groups])] * len(groups),
    libraries=classes.FORMERS,
    counts_steps=True,
    schedule_obstacle=resume_code.schedule_obstacle,
    scaler_code=schedulers.scaler_code,
    file_names=("model.ckpt", "optimizer.ckpt"),
    suffixes=(".ckpt",),
    owns_safetensors=files.owns_safetensors,
    hints=("group",),
    environment={"GLOG_v": "3"},
)
