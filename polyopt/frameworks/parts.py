"""Find the weights and the optimizer among nested dictionaries, as people save them."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from polyopt.checkpoint.findings import Setting
from polyopt.checkpoint.formats.arrays import Named, PickledModel
from polyopt.checkpoint.formats.refusals import RESAVE
from polyopt.core.dtypes import Shape
from polyopt.errors import CheckpointError, listing
from polyopt.frameworks.hints import Context

COUNTERS = ("global_step", "step", "iteration", "iter", "epoch", "step_num", "epoch_num")
SCORE = re.compile(r"((best|last|train|val|valid|test)_)*(loss|acc|accuracy|score|metric)")
_OF_SCHEDULERS = {"_last_lr", "base_lrs", "last_lr", "num_bad_epochs"}
_EXTRA_STATE = "_extra_state"  # what a layer adds to a state dict besides tensors
_DEEPEST = 4  # how far down a state dict is looked for


class Contents(NamedTuple):
    """What a file holds. `kind` names its format."""

    kind: str
    tree: Any
    metadata: dict[str, str]


class Found(NamedTuple):
    """A state dict, and where it was."""

    file: Path
    key: str
    value: Any

    def __str__(self) -> str:
        return self.key or self.file.name


@dataclass
class Parts:
    """The pieces of one run."""

    weights: dict[str, Any] = field(default_factory=dict)
    loose: set[str] = field(default_factory=set)  # These are weights only if they are trained.
    generated: dict[str, str] = field(default_factory=dict)  # the framework's own names, by key
    ordered: bool = True  # whether the weights are in the model's order
    optimizer: Any = None
    schedulers: list[Any] = field(default_factory=list)  # those that are saved apart from it
    counted: int | None = None  # steps, as the training script counted them


def tensors_of(tree: Mapping[Any, Any]) -> dict[str, Any]:
    return {
        key: x.array if isinstance(x, Named) else x
        for key, x in tree.items()
        if isinstance(key, str) and isinstance(x, np.ndarray | Named)
    }


def _is_scheduler(tree: Mapping[Any, Any]) -> bool:
    counts = "last_epoch" in tree and not _OF_SCHEDULERS.isdisjoint(tree)
    return counts or isinstance(tree.get("_schedulers"), list)


def _children(found: Found) -> Iterator[Found]:
    file, key, tree = found
    if isinstance(tree, Mapping | list | tuple) and not isinstance(tree, Named):
        for name, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield Found(file, f"{key}.{name}" if key else str(name), value)


def _dictionaries(
    found: Found, is_whole: Callable[[Found], bool], depth: int = 0
) -> Iterator[Found]:
    if isinstance(found.value, Mapping):
        yield found
        if is_whole(found) or _is_scheduler(found.value):
            return
    for child in _children(found) if depth < _DEEPEST else ():
        yield from _dictionaries(child, is_whole, depth + 1)


def _choose(found: list[Found], wanted: str | None, what: str, option: str) -> Found | None:
    chosen = found if wanted is None else [each for each in found if str(each) == wanted]
    if len(chosen) > 1 or (wanted is not None and not chosen):
        places = [str(each) for each in found]
        remedy = (
            f"Choose one with {option}" if len(set(places)) == len(places) else "Name fewer files"
        )
        raise CheckpointError(f"The files hold these {what}: {listing(places, 9)}. {remedy}.")
    return chosen[0] if chosen else None


def _trainable(models: list[Found], needed: list[Shape | None]) -> list[Found]:
    """Return the sets of weights that the optimizer may have trained, going by what they hold.

    A key's name is no evidence: an average or a teacher is often called "model".
    """
    shapes = Counter(each for each in needed if each is not None)
    models = sorted(models, key=lambda each: isinstance(each.value, PickledModel))
    arrays = [list(tensors_of(each.value).values()) for each in models]

    def is_model(at: int) -> bool:
        """A loss, its history or a random state, saved beside a model, is none."""
        bare = not (shapes or models[at].key or any("." in str(key) for key in models[at].value))
        return any(x.ndim > bare and x.dtype != np.uint8 for x in arrays[at])

    def fits(*places: int) -> bool:
        held = [x.shape for at in places for x in arrays[at]]
        return len(held) >= len(needed) and shapes <= Counter(held)

    real = list(filter(is_model, range(len(models)))) or list(range(len(models)))
    fitting = list(filter(fits, real))
    # The trained model may have been saved in parts, beside an average of the whole.
    first, *others = kept = real if not fitting or fits(*set(real) - set(fitting)) else fitting
    same = all(
        len(arrays[at]) == len(arrays[first])
        and all(map(np.array_equal, arrays[at], arrays[first]))
        for at in others
    )
    return [models[at] for at in (kept[:1] if same else kept)]


def _loose(model: Found, ordered: bool, name_table: str | None) -> set[str]:
    """Where a script's own entries stand among the weights, so may its own tensors."""
    tensors, keys = tensors_of(model.value), list(map(str, model.value))
    others = {x for x in keys if x != name_table and not x.endswith(_EXTRA_STATE)}
    others -= tensors.keys()
    # A state dict has the model's own tensors just before those of its layers.
    start = next((at for at, key in enumerate(keys) if "." in key and key in tensors), 0)
    own = set(itertools.takewhile(lambda key: key not in others, reversed(keys[:start])))
    return {
        key
        for key, x in tensors.items()
        if (others and "." not in key and x.ndim <= 1 and not (ordered and key in own))
        or (x.size == 1 and SCORE.fullmatch(key))
    }


def _left_over(found: Found, taken: Sequence[Found], model: Found | None) -> Iterator[Found]:
    """Yield the largest parts of a tree in which nothing was taken."""
    inside = [
        each
        for each in taken
        if each.file == found.file and f"{each.key}.".startswith(found.key and f"{found.key}.")
    ]
    is_model = model is not None and found.value is model.value
    if not inside:
        yield found
    elif is_model or all(each.value is not found.value for each in inside):
        for child in _children(found):
            if not (is_model and isinstance(child.value, np.ndarray | Named)):
                yield from _left_over(child, inside, model)


def _has_tensors(found: Found) -> bool:
    return isinstance(found.value, np.ndarray | Named) or any(map(_has_tensors, _children(found)))


def different_steps(sign: str) -> CheckpointError:
    return CheckpointError(
        f"The weights and the optimizer's state seem to be from different steps: {sign}. Pass the "
        "files of one step, or --mixed-steps to go on regardless."
    )


def _check_same_step(weights: Found, optimizer: Found, trees: Mapping[Path, Any]) -> None:
    if weights.file == optimizer.file:
        return
    one, other = trees[weights.file], trees[optimizer.file]
    signs = [
        f"{key} is {one[key]} in one and {other[key]} in the other"
        for key in COUNTERS
        if isinstance(one, Mapping)
        and isinstance(other, Mapping)
        and type(one.get(key)) is int
        and type(other.get(key)) is int
        and one[key] != other[key]
    ]
    for depth in (1, 2):
        paths = [each.file.resolve().with_suffix("").parts[-depth] for each in (weights, optimizer)]
        bare = [re.sub(r"model|weights|net|params|optimizer|optim|opt|state", "", x) for x in paths]
        numbers = [list(map(int, re.findall(r"\d{1,18}", each))) for each in bare]
        if len({re.sub(r"\d+", "#", each) for each in bare}) == 1 and numbers[0] != numbers[1]:
            signs.append(f"they are named {paths[0]!r} and {paths[1]!r}")
    if signs:
        raise different_steps(signs[0])


def search(
    files: Mapping[Path, Contents],
    context: Context,
    is_optimizer: Callable[[Found], bool],
    shapes_of: Callable[[Any], list[Shape | None]],
    name_table: str | None = None,
) -> Parts:
    """`shapes_of` gives the shape of each of an optimizer's parameters, where its state tells.

    Under `name_table`, a model's dictionary has the generated name of each key.
    """
    hints, trees = context.hints, {file: each.tree for file, each in files.items()}

    def is_state(found: Found) -> bool:
        listed = context.listed and context.listed <= tensors_of(found.value).keys()
        return not listed and is_optimizer(found)

    roots = [Found(file, "", tree) for file, tree in trees.items()]
    found = [each for root in roots for each in _dictionaries(root, is_state)]
    found = [each for each in found if each.key.rpartition(".")[2] != name_table]
    optimizers, models, schedulers = [], [], []
    for each in found:
        if is_state(each):
            optimizers.append(each)
        elif _is_scheduler(each.value) and not context.listed & each.value.keys():
            schedulers.append(each)
        elif tensors_of(each.value):
            models.append(each)
    wanted = hints.get("optimizer_key")
    likely = [each for each in optimizers if wanted in (None, str(each))]
    if several := len(models) > 1 and "model_key" not in hints:
        models = _trainable(models, shapes_of(likely[0].value) if len(likely) == 1 else [])
    model = _choose(models, hints.get("model_key"), "sets of weights", "--model-key")
    if model and isinstance(model.value, PickledModel):
        raise CheckpointError(f"{str(model)!r} is a whole pickled model, not its state. {RESAVE}.")
    if model and several and model.key:
        context.findings.settings.append(Setting("model key", model.key, "derived"))
    optimizer, parts = None, Parts()
    if not hints.get("drop_optimizer"):
        optimizer = _choose(optimizers, wanted, "optimizers", "--optimizer-key")

    taken = [each for each in (model, optimizer) if each] + (schedulers if optimizer else [])
    rest = [x for root in roots for x in _left_over(root, taken, model)]
    rest = [each for each in rest if each.key.rpartition(".")[2] != name_table]
    for what, wanted_tensors in (("tensors in", True), ("entries of", False)):
        if names := [str(each) for each in rest if _has_tensors(each) == wanted_tensors]:
            context.findings.dropped.append(f"Other {what} the files: {listing(names, 9)}.")
    if model:
        parts.weights, table = tensors_of(model.value), model.value.get(name_table)
        generated = dict(table) if isinstance(table, Mapping) else {}
        generated |= {key: x.name for key, x in model.value.items() if isinstance(x, Named)}
        parts.generated = {key: name for key, name in generated.items() if isinstance(name, str)}
        parts.ordered = files[model.file].kind not in ("safetensors", "distributed")
        if not model.key:
            parts.loose = _loose(model, parts.ordered, name_table) - context.listed
    if optimizer:
        parts.optimizer, parts.schedulers = optimizer.value, [each.value for each in schedulers]
        top = trees[optimizer.file]
        counts = [top.get(key) for key in COUNTERS[:4]] if isinstance(top, Mapping) else []
        parts.counted = next((each for each in counts if type(each) is int and each >= 0), None)
        if model and not hints.get("mixed_steps"):
            _check_same_step(model, optimizer, trees)
    return parts
