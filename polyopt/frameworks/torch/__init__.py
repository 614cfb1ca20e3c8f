"""PyTorch's classes, state dicts, names and files."""

from polyopt.frameworks.interface import Framework
from polyopt.frameworks.torch import detect, files, optimizers, param_names, snippet, state_dict
from polyopt.frameworks.torch.libraries import LIBRARIES
from polyopt.frameworks.torch.schedulers import scaler_code

FRAMEWORK = Framework(
    title="PyTorch",
    naming=param_names.NAMING,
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
    own_dialects=lambda groups: [optimizers.own_dialect(each.rule, each.lazy) for each in groups],
    libraries={name: each.dialect for name, each in LIBRARIES.items()},
    starts_lazily=True,
    cycles_momentum=True,
    clips=lambda native, saved: True,
    scaler_code=scaler_code,
    file_names=("model.pt", "optimizer.pt"),
    other_suffixes=(".pth", ".bin", ".ckpt", ".pt.tar", ".pth.tar"),
    folder_index=files.METADATA,
    load_options=("names", "order", "members", "model_key", "optimizer_key"),
)
