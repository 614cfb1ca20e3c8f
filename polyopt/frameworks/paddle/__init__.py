"""Paddle's classes, state dicts, names and files."""

from polyopt.frameworks.interface import Framework
from polyopt.frameworks.paddle import classes, files, naming, resume_code, schedulers, state_dict

FRAMEWORK = Framework(
    title="Paddle",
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
    example_call=resume_code.example,
    own_dialects=lambda groups: [classes.own_dialect([x.rule for x in groups])] * len(groups),
    schedule_obstacle=schedulers.obstacle,
    clips=resume_code.clips,
    scaler_code=schedulers.scaler_code,
    owns_safetensors=files.owns_safetensors,
    file_names=("model.pdparams", "optimizer.pdopt"),
    suffixes=(".pdparams", ".pdopt"),
    hints=("group", "names", "model_key", "optimizer_key"),
)
