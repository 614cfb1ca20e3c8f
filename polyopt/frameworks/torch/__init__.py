"""PyTorch's classes, state dicts, names and files."""

from polyopt.frameworks.interface import Framework
from polyopt.frameworks.torch import classes, files, naming, resume_code, state_dict

FRAMEWORK = Framework(
    title="PyTorch",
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
    own_dialects=lambda groups: [classes.own_dialect(each.rule, each.lazy) for each in groups],
    starts_lazily=True,
    file_names=("model.pt", "optimizer.pt"),
    suffixes=(".pt", ".pth", ".bin", ".ckpt", ".pt.tar", ".pth.tar"),
    other_kinds=("distributed",),
    folder_index=files.METADATA,
    hints=("names", "order", "members", "model_key", "optimizer_key"),
)
