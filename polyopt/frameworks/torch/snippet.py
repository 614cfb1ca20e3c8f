"""The code that goes on with a run in torch."""

from pathlib import Path

from polyopt.frameworks.constructor import constructor_for
from polyopt.frameworks.run import OptimizerState
from polyopt.frameworks.snippet import call, groups_code, literal, wind_forward
from polyopt.frameworks.torch.schedulers import construction, memory
from polyopt.schedules import Plateau

_ASSIGN = "    group['lr'] = rate"


def resume_code(optimizer: OptimizerState | None, weights: Path, state: Path) -> list[str]:
    lines = [
        "import torch",
        f"model.load_state_dict(torch.load({literal(str(weights))}))",
        "params = dict(model.named_parameters(remove_duplicate=False))",
    ]
    if optimizer is None:
        return lines
    return [*lines, *optimizer_code(optimizer, state.parent), *_loading(optimizer, state)]


def optimizer_code(optimizer: OptimizerState, folder: Path) -> list[str]:
    constructor = constructor_for(optimizer)
    made = call(constructor.constructor, constructor.arguments, "groups")
    return [*groups_code(optimizer, constructor, folder), f"optimizer = {made}"]


def schedule_code(optimizer: OptimizerState) -> list[str]:
    """Return lines that build a known schedule, and wind it forward."""
    found, bases = optimizer.schedules or [], [group.base_lr for group in optimizer.groups]
    lines = wind_forward(optimizer, _ASSIGN, construction(found, bases, optimizer.position or 0))
    remembered = memory(found[0]) if isinstance(found[0], Plateau) else {}
    return lines + [f"scheduler.{name} = {literal(x)}" for name, x in remembered.items()]


def _loading(optimizer: OptimizerState, state: Path) -> list[str]:
    lines = [f"optimizer.load_state_dict(torch.load({literal(str(state))}))"]
    if optimizer.schedules:
        lines += schedule_code(optimizer)
    elif optimizer.position is not None:
        lines = wind_forward(optimizer, _ASSIGN)[:-2] + lines  # The file has the learning rates.
    if optimizer.native and optimizer.max_grad_norm:
        lines += [
            "def clip(optimizer, *_):",
            "    trained = [param for group in optimizer.param_groups for param in "
            "group['params']]",
            f"    torch.nn.utils.clip_grad_norm_(trained, {optimizer.max_grad_norm!r})",
            "optimizer.register_step_pre_hook(clip)",
        ]
    return lines
