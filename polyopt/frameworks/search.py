"""Find the weights and the optimizer among nested dictionaries, as people save them."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from polyopt.checkpoint.findings import Setting
from polyopt.checkpoint.info import Scaler, Training
from polyopt.checkpoint.weights import BATCH_COUNTER, STATISTICS
from polyopt.errors import CheckpointError, listing
from polyopt.formats.arrays import Deferred, Named, PickledModel
from polyopt.formats.refusals import RESAVE
from polyopt.formats.schema import validated
from polyopt.frameworks.load_options import ReadContext
from polyopt.frameworks.raw import (
    AVERAGE_COUNTS,
    COUNTERS,
    SCORE,
    FileContents,
    RunContents,
    averages,
    counters_in,
    different_steps,
    scaler_in,
    tensors_of,
)
from polyopt.model.arrays import Shape

_OF_SCHEDULERS = {"_last_lr", "base_lrs", "last_lr", "num_bad_epochs"}
_EXTRA_STATE = "_extra_state"  # what a layer adds to a state dict besides tensors
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|shadow)(?![a-z])", re.IGNORECASE)
_WRAPPED = re.compile(r"(.*\.)?(base|inner|wrapped)(_optim\w*)?")
_TENSORS = (np.ndarray, Deferred, Named)
_DEEPEST = 4  # how far down a state dict is looked for


class Found(NamedTuple):
    """A state dict, and where it was."""

    file: Path
    key: str
    value: Any

    def __str__(self) -> str:
        return self.key or self.file.name


def is_scheduler(tree: Mapping[Any, Any]) -> bool:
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
        if is_whole(found) or is_scheduler(found.value):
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

    The key "model" is no evidence: an average or a teacher is often called so.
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
            if not (is_model and isinstance(child.value, _TENSORS)):
                yield from _left_over(child, inside, model)


def _has_tensors(found: Found) -> bool:
    return isinstance(found.value, _TENSORS) or any(map(_has_tensors, _children(found)))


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


def _shadows(tree: Mapping[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
    """Some averages are a list of the model's parameters, in order."""
    listed = tree["shadow_params"]
    keys = [key for key in weights if key.rpartition(".")[2] not in (*STATISTICS, BATCH_COUNTER)]
    fits = [getattr(x, "shape", None) for x in listed] == [weights[key].shape for key in keys]
    return dict(zip(keys, listed, strict=True)) if fits else {}


class Search:
    """One look through the files of a framework that nests dictionaries.

    `shapes_of` gives the shape of each of an optimizer's parameters, where its state tells. Under
    `name_table`, a model's dictionary has the generated name of each key.
    """

    def __init__(
        self,
        files: Mapping[Path, FileContents],
        context: ReadContext,
        is_optimizer: Callable[[Found], bool],
        shapes_of: Callable[[Any], list[Shape | None]],
        scaler_keys: Mapping[str, str] | None = None,
        name_table: str | None = None,
    ) -> None:
        self._files, self._context, self._options = files, context, context.options
        self._shapes_of, self._name_table = shapes_of, name_table
        self._trees = {file: each.tree for file, each in files.items()}

        def is_state(found: Found) -> bool:
            listed = context.listed and context.listed <= tensors_of(found.value).keys()
            return not listed and is_optimizer(found)

        self._roots = [Found(file, "", tree) for file, tree in self._trees.items()]
        self._optimizers, self._models, self._schedulers = (
            list[Found](),
            list[Found](),
            list[Found](),
        )
        self._scalers, self._shadows = list[tuple[Found, Scaler]](), list[Found]()
        for each in (x for root in self._roots for x in _dictionaries(root, is_state)):
            if each.key.rpartition(".")[2] == name_table:
                continue
            if is_state(each):
                self._optimizers.append(each)
            elif is_scheduler(each.value) and not context.listed & each.value.keys():
                self._schedulers.append(each)
            elif scaler_keys and (scaler := scaler_in(each.value, scaler_keys)):
                self._scalers.append((each, scaler))
            elif isinstance(each.value.get("shadow_params"), list):
                self._shadows.append(each)
            elif tensors_of(each.value):
                self._models.append(each)

    def _model(self, optimizers: Sequence[Found]) -> Found | None:
        models, wanted = self._models, self._options.get("model_key")
        if several := len(models) > 1 and wanted is None:
            needed = [shape for each in optimizers for shape in self._shapes_of(each.value)]
            models = _trainable(models, needed)
            plain = [each for each in models if not _AVERAGE.search(str(each))]
            others = [each for each in models if _AVERAGE.search(str(each))]
            if (
                len(plain) == 1
                and others
                and all(averages(x.value, tensors_of(plain[0].value)) for x in others)
            ):
                models = plain
                self._context.findings.assumed.append(
                    f"{str(plain[0])!r} has the trained weights, and {listing(map(str, others))} "
                    "their average. --model-key says otherwise."
                )
        model = _choose(models, wanted, "sets of weights", "--model-key")
        if model and isinstance(model.value, PickledModel):
            raise CheckpointError(
                f"{str(model)!r} is a whole pickled model, not its state. {RESAVE}."
            )
        if model and several and model.key:
            self._context.findings.settings.append(Setting("model key", model.key, "derived"))
        return model

    def _sharing(self, model: Found | None) -> bool:
        """Whether each of several optimizers can have its own part of the model."""
        needed = [shape for each in self._optimizers for shape in self._shapes_of(each.value)]
        held = [x.shape for x in tensors_of(model.value).values()] if model else []
        alone = all(x is model or _AVERAGE.search(str(x)) for x in self._models)
        return alone and len(needed) <= len(held) and Counter(filter(None, needed)) <= Counter(held)

    def _take_weights(self, contents: RunContents, model: Found) -> list[Found]:
        contents.weights, table = tensors_of(model.value), model.value.get(self._name_table)
        generated = dict(table) if isinstance(table, Mapping) else {}
        generated |= {key: x.name for key, x in model.value.items() if isinstance(x, Named)}
        contents.generated = {key: name for key, name in generated.items() if isinstance(name, str)}
        contents.ordered = self._files[model.file].kind not in ("safetensors", "distributed")
        if not model.key:
            contents.loose = (
                _loose(model, contents.ordered, self._name_table) - self._context.listed
            )
        copies = [
            (each, averages(each.value, contents.weights))
            for each in self._models
            if each is not model and _AVERAGE.search(str(each))
        ]
        copies += [
            (x, _shadows(x.value, contents.weights)) for x in self._shadows if contents.ordered
        ]
        if len(copies := [each for each in copies if each[1]]) != 1:
            return [model]
        ((copy, contents.average),) = copies
        counts = [copy.value[key] for key in AVERAGE_COUNTS if copy.value.get(key) is not None]
        said = {"average_decay": copy.value.get("decay") if copy in self._shadows else None}
        contents.training = validated(Training, said | {"average_count": next(iter(counts), None)})
        return [model, copy]

    def _take_state(
        self, contents: RunContents, optimizers: list[Found], model: Found | None
    ) -> list[Found]:
        first, top = optimizers[0], self._trees[optimizers[0].file]
        contents.optimizers = [each.value for each in optimizers]
        contents.schedulers = [each.value for each in self._schedulers]
        counted, keys = counters_in(top if first.key else None)
        contents.training = replace(contents.training, step=counted.step, epoch=counted.epoch)
        if model and not self._options.get("mixed_steps"):
            _check_same_step(model, first, self._trees)
        scalers = self._scalers if len(self._scalers) == 1 else []
        contents.scaler = scalers[0][1] if scalers else None
        counters = [Found(first.file, key, top[key]) for key in keys]
        return [*optimizers, *self._schedulers, *counters, *(each for each, _ in scalers)]

    def contents(self, joins_optimizers: bool = False) -> RunContents:
        wanted, contents = self._options.get("optimizer_key"), RunContents()
        likely = [each for each in self._optimizers if wanted in (None, str(each))]
        model = self._model(likely if len(likely) == 1 else [])
        taken = self._take_weights(contents, model) if model else []
        if self._options.get("drop_optimizer"):
            likely = []
        elif not (joins_optimizers and wanted is None and self._sharing(model)):
            chosen = _choose(self._optimizers, wanted, "optimizers", "--optimizer-key")
            likely = [chosen] if chosen else []
        taken += self._take_state(contents, likely, model) if likely else []
        rest = [x for root in self._roots for x in _left_over(root, taken, model)]
        rest = [each for each in rest if each.key.rpartition(".")[2] != self._name_table]
        for inner in filter(lambda each: _WRAPPED.fullmatch(each.key), likely):
            wrapper = inner.key[: inner.key.rfind(".") + 1]
            beside = [x.key for x in rest if x.file == inner.file and x.key.startswith(wrapper)]
            self._context.reject_unknown("wrapper's state", beside if "optim" in wrapper else ())
        for what, wanted_tensors in (("tensors in", True), ("entries of", False)):
            if names := [str(each) for each in rest if _has_tensors(each) == wanted_tensors]:
                self._context.findings.dropped.append(
                    f"Other {what} the files: {listing(names, 9)}."
                )
        return contents
