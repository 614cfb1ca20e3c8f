"""Compare two runs' buffers, such as running statistics, after each step."""

import math
from collections.abc import Sequence

import numpy as np

from polyopt.checkpoint.samples import gap, norm
from polyopt.diff.causes import Cause, Causes
from polyopt.diff.layer_pairs import LayerPairs, parent
from polyopt.diff.pairs import TensorPair
from polyopt.diff.replay import RecordedStep
from polyopt.model.arrays import last_digit

_MEAN, _VARIANCE = "running_mean", "running_var"


class BufferComparison:
    """Call `add` for each step, and `finish` once all other causes are known."""

    def __init__(self, pairs: Sequence[TensorPair], layers: LayerPairs, causes: Causes) -> None:
        self._pairs, self._layers, self._causes = pairs, layers, causes
        self._mismatches: dict[str, tuple[int, float]] = {}  # the first step, and its gap
        self._counts: dict[str, float] = {}  # the least number of values behind a norm's statistic
        self._corrected: dict[str, float] = {}  # the largest gap of a variance defined otherwise

    def _defines_variance_otherwise(self, pair: TensorPair) -> bool:
        infos = (self._layers.info(side, parent(x)) for side, x in enumerate(pair.names))
        kinds = {each.settings.get("unbiased_variance") for each in infos}
        return pair.names[0].endswith(_VARIANCE) and kinds == {True, False}

    def add(
        self, number: int, steps: Sequence[RecordedStep], tolerance: float, drift: float
    ) -> None:
        """`drift` is how far any weight is from its counterpart, which a mean may inherit."""
        runs = [step.snapshot.run for step in steps]
        sizes = {x.layer: x.output.size for x in steps[0].snapshot.model.calls}
        for pair in self._pairs:
            name = pair.names[0]
            if not all(x in run.weights for run, x in zip(runs, pair.names, strict=True)):
                self._causes.doubt(f"The buffer {name!r} changes its shape, and was not followed.")
                continue
            stored = pair.weights(runs)
            a, b = (each.astype(np.float64) for each in pair.align(*stored))
            norms = [x.snapshot.weight_norms[key] for x, key in zip(steps, pair.names, strict=True)]
            size = max(gap(a, b), gap(*map(np.array, norms)) if pair.one_to_one else 0.0)
            limit = max(tolerance, *(2 * last_digit(each) for each in stored))
            if name.endswith(_MEAN):  # It may be zero but for rounding.
                variance = runs[0].weights.get(name.removesuffix(_MEAN) + _VARIANCE, np.zeros(1))
                spread = norm(np.sqrt(np.abs(variance.astype(np.float64))))
                allowed = 0.03 * limit * spread + drift * math.sqrt(a.size)
                limit += allowed / (max(norm(a), norm(b)) or 1.0)
            if size > limit and self._defines_variance_otherwise(pair):
                if parent(name) in sizes:
                    self._counts[name] = sizes[parent(name)] / math.prod(pair.shapes[0][name])
                self._corrected[name] = max(self._corrected.get(name, 0.0), size)
                limit += 1 / self._counts.get(name, 2)
            if not size <= limit:
                self._mismatches.setdefault(name, (number, size))

    def finish(self) -> None:
        """Report the buffers that differ before any other cause could have changed them."""
        causes = self._causes
        others = [x.step + (x.stage == "update") for x in causes.in_order()]
        for name, (step, size) in self._mismatches.items():
            if step < min(others, default=math.inf) and not causes.doubts:
                message = "The buffers are updated differently, though the layers agree."
                fix = (
                    "Compare how each model updates them, and in which mode it runs between steps."
                )
                cause = Cause("buffers", step, "forward", message, fix, min(size, 2.0))
                cause.layer = parent(name)
                causes.add(cause, [name])
        if self._corrected and not others:
            sentence = (
                f"BatchNorm's running variances are up to {max(self._corrected.values()):.0e} "
                "apart, since one framework divides by n and the other by n - 1."
            )
            if self._corrected.keys() <= self._counts.keys():
                causes.qualify(sentence)
            else:
                causes.doubt(f"{sentence} The records do not show n, so there may be more to it.")
