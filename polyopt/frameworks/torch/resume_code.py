"""The code that goes on with a run in torch."""

from pathlib import Path

from polyopt.frameworks.code import call, groups_code, literal, wind_forward
from polyopt.frameworks.outline import Outline
from polyopt.frameworks.recipe import recipe_for


def resume_code(outline: Outline | None, weights: Path, state: Path) -> list[str]:
    lines = [
        "import torch",
        f"model.load_state_dict(torch.load({literal(str(weights))}))",
        "params = dict(model.named_parameters(remove_duplicate=False))",
    ]
    if outline is None:
        return lines
    recipe = recipe_for(outline)
    lines += groups_code(outline, recipe, state.parent)
    lines += [f"optimizer = {call(recipe.constructor, recipe.arguments, 'groups')}"]
    if outline.position is not None:
        lines += wind_forward(outline, "    group['lr'] = rate")[:-2]  # The file has the rates.
    return [*lines, f"optimizer.load_state_dict(torch.load({literal(str(state))}))"]
