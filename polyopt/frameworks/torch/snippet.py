"""The code that goes on with a run in torch."""

from pathlib import Path

from polyopt.frameworks.constructor import constructor_for
from polyopt.frameworks.run import OptimizerState
from polyopt.frameworks.snippet import call, groups_code, literal, wind_forward
from polyopt.frameworks.torch.schedulers import construction, memory
from polyopt.schedules import Plateau

_ASSIGN = "    group['lr'] = rate"


def resume_code(outline: OptimizerState | None, weights: Path, state: Path) -> list[str]:
    lines = [
        "import torch",
        f"model.load_state_dict(torch.load({literal(str(weights))}))",
        "params = dict(model.named_parameters(remove_duplicate=False))",
    ]
    if outline is None:
        return lines
    return [*lines, *optimizer_code(outline, state.parent), *_loading(outline, state)]


def optimizer_code(outline: OptimizerState, folder: Path) -> list[str]:
    recipe = constructor_for(outline)
    made = call(recipe.constructor, recipe.arguments, "groups")
    return [*groups_code(outline, recipe, folder), f"optimizer = {made}"]


def schedule_code(outline: OptimizerState) -> list[str]:
    """Return lines that build a known schedule, and wind it forward."""
    found, bases = outline.schedules or [], [group.base_lr for group in outline.groups]
    lines = wind_forward(outline, _ASSIGN, construction(found, bases, outline.position or 0))
    remembered = memory(found[0]) if isinstance(found[0], Plateau) else {}
    return lines + [f"scheduler.{name} = {literal(x)}" for name, x in remembered.items()]


def _loading(outline: OptimizerState, state: Path) -> list[str]:
    lines = [f"optimizer.load_state_dict(torch.load({literal(str(state))}))"]
    if outline.schedules:
        lines += schedule_code(outline)
    elif outline.position is not None:
        lines = wind_forward(outline, _ASSIGN)[:-2] + lines  # The file has the rates.
    if outline.native and outline.max_grad_norm:
        lines += [
            "def clip(optimizer, *_):",
            "    trained = [param for group in optimizer.param_groups for param in "
            "group['params']]",
            f"    torch.nn.utils.clip_grad_norm_(trained, {outline.max_grad_norm!r})",
            "optimizer.register_step_pre_hook(clip)",
        ]
    return lines
