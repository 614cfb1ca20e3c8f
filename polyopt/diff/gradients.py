"""Find the first step whose gradients differ by more than rounding can have grown to.

A gradient jumps where rounding carries a unit across a kink, such as ReLU's. That leaves the layers
after it alone, while another batch, loss or forward pass changes every gradient. So the tensor that
agrees best is held to a tight limit, and each of the others to a loose one.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polyopt.checkpoint.run_record import Pass
from polyopt.checkpoint.samples import gap, norm
from polyopt.diff.causes import SIDES, Cause, Causes, Stage
from polyopt.diff.gradient_causes import (
    Cap,
    Norms,
    batch_cause,
    cap_of,
    totals,
    training_passes,
    varies,
)
from polyopt.diff.pairs import TensorPair
from polyopt.diff.replay import RecordedStep, TensorStep
from polyopt.errors import listing
from polyopt.model.arrays import NumpyArray, last_digit, numpy_dtype

_FIRST, _LATER, _LOOSE = 3e-5, 1e-3, 0.1
_FEWEST = 8  # elements whose direction says something
_MANY = 64  # elements, among which a jump at a kink turns a gradient more than it stretches it


class _Gap(NamedTuple):
    """`ratio` is B's norm over A's, and `turn` the gap that remains if they are made equal.

    `stretch` is the gap between the samples' norms.
    """

    name: str
    gap: float
    ratio: float
    turn: float
    stretch: float
    size: int


class _Judged(NamedTuple):
    """One step. `tensors` differ; `ratio`, `turn` and `usual` are medians.

    `doubtful` tensors are further apart than a kink is likely to take them from equal weights.
    """

    tensors: list[str]
    doubtful: list[str]
    ratio: float
    turn: float
    usual: float
    largest: float
    allowed: float


def _precision(grads: Sequence[NumpyArray]) -> float:
    """Under autocast, float32 gradients hold half-precision numbers."""
    full = [x for x in grads if np.unique(x).size >= 32]
    halves = [
        np.zeros(0, half)
        for half in map(numpy_dtype, ("bfloat16", "float16"))
        if 2 * sum(np.array_equal(x.astype(half), x) for x in full) > len(full)
    ]
    return max(map(last_digit, [*grads, *halves]), default=0.0)


def _gaps(
    links: Sequence[TensorPair], steps: Sequence[RecordedStep], digit: float, recent: Norms
) -> list[_Gap]:
    """Leave out a gradient that is nothing but rounding, such as a bias's before a norm.

    So too one of a few elements as it passes through zero. `recent` has A's last norms.
    """
    found = []
    for link in links:
        one, other = (x.changes[name] for x, name in zip(steps, link.names, strict=True))
        if one.grad is not None and other.grad is not None:
            x, y = link.pick(one.grad, other.grad)
            sizes, count = (norm(x), norm(y)), x.size
            turn = gap(x / (sizes[0] or 1), y / (sizes[1] or 1))
            stretch = gap(*map(np.array, sizes))
            if link.entire and not math.isnan(one.norm + other.norm):
                sizes, count = (one.norm, other.norm), math.prod(link.made)
            if count < _FEWEST and any(5 * max(sizes) < each[link.names[0]] for each in recent):
                continue
            total = max(gap(x, y), abs(sizes[0] - sizes[1]) / (max(sizes) or 1))
            ratio = sizes[1] / sizes[0] if sizes[0] else math.inf
            own = _Gap(link.names[0], total, ratio, turn, stretch, int(np.count_nonzero(x)))
            found.append((max(sizes) / math.sqrt(max(count, 1)), own))
    floor = statistics.median([x for x, _ in found if x] or [0]) * max(1e-3, 10 * digit)
    return [own for size, own in found if size > floor]


def _stretched(own: _Gap, allowed: float) -> bool:
    if own.size >= _MANY and own.stretch > max(_LATER, allowed, 2 * own.turn):
        return True
    return abs(own.ratio - 1) > max(1e-2, allowed, 10 * own.turn)


def _judged(gaps: Sequence[_Gap], allowed: float) -> _Judged:
    if not gaps:
        return _Judged([], [], 1.0, 0.0, 0.0, 0.0, allowed)
    wide = [each for each in gaps if each.size >= _FEWEST]
    ratio, usual = (
        statistics.median_low(x) for x in ([x.ratio for x in gaps], [x.gap for x in gaps])
    )
    turn = statistics.median_low([each.turn for each in wide or gaps])
    least = min(x.turn for x in wide) if wide else min(x.gap for x in gaps)
    scaled = abs(ratio - 1) > max(_LATER, allowed, 3 * turn)
    if least > allowed or scaled:
        odd = [each for each in gaps if each.gap > allowed]
    else:
        odd = [x for x in gaps if x.gap > max(_LOOSE, 10 * allowed)]
        odd = odd or [x for x in wide if _stretched(x, allowed)]
    # The share of units that cross a kink is about that of the rounding, and the gap is its root.
    likely = max(3e-2, 30 * math.sqrt(least), 10 * allowed)
    doubtful, largest = [x.name for x in gaps if x.gap > likely], max(x.gap for x in gaps)
    return _Judged([x.name for x in odd], doubtful, ratio, turn, usual, largest, allowed)


def _penalty(
    links: Sequence[TensorPair], steps: Sequence[RecordedStep], allowed: float
) -> Cause | None:
    """Look for gradients that differ by a multiple of their weights, which no kink can do."""
    factors = {}
    for link in links:
        one, other = (x.changes[name] for x, name in zip(steps, link.names, strict=True))
        if one.grad is not None and other.grad is not None:
            (x, y), (weight, _) = (
                link.pick(one.grad, other.grad),
                link.pick(one.before, other.before),
            )
            if np.count_nonzero(weight) > 2 and gap(x, y) > allowed:
                factor = float((y - x) @ weight / (weight @ weight))
                # A gradient that lies along its weight may only have been scaled.
                scaled = gap(y - x, x * ((y - x) @ x / (x @ x or 1)))
                if gap(y - x, factor * weight) < 0.02 * scaled:
                    factors[link.names[0]] = factor
    if not factors:
        return None
    factor = statistics.median_low(factors.values())
    words = (
        f"{SIDES[factor > 0]}'s gradients have {abs(factor):.3g} times the weights added, as with "
        "an L2 penalty in its loss."
    )
    fix = "Give both losses the same penalty."
    return Cause("penalty", 1, "gradient", words, fix, tensors=list(factors))


def _peak(changes: Sequence[TensorStep]) -> float:
    sizes = np.abs(
        np.concatenate([[0.0], *(x.grad.ravel() for x in changes if x.grad is not None)])
    )
    return float(sizes.max()) if np.count_nonzero(sizes == sizes.max()) > 2 else 0.0


def _last_alike(cause: Cause) -> int:
    """Return the last step whose gradients are of the same weights, in spite of a cause."""
    if cause.stage == "start":
        return int(cause.kind in ("state", "count"))
    return cause.step - (cause.kind == "outside")  # It may have come before the forward pass.


class Gradients:
    """Give it each step. Call `finish` last, since other causes explain later gradients."""

    def __init__(self, links: Sequence[TensorPair], causes: Causes) -> None:
        self._links, self._causes, self.steps = links, causes, list[_Judged]()
        self._norms = [list[dict[str, float]]() for _ in SIDES]
        self._raw, self._peaks = ([list[float]() for _ in SIDES] for _ in range(2))
        self._passes = [list[list[Pass]]() for _ in SIDES]
        self._groups: list[list[tuple[str, ...]]] = []
        self._untrained: list[tuple[Cause, str]] = []
        self._penalty: Cause | None = None

    def take(self, number: int, steps: Sequence[RecordedStep]) -> None:
        for side, (snapshot, changes) in enumerate(steps):
            self._norms[side].append({name: each.norm for name, each in changes.items()})
            self._raw[side].append(math.hypot(*snapshot.gradient_norms.values()))
            self._peaks[side].append(_peak(list(changes.values())))
            self._passes[side].append(training_passes(snapshot.passes))
        self._groups = [[x.parameters for x in each.snapshot.run.groups] for each in steps]
        for link in self._links:
            self._check_trained(number, link, steps)
        digit = max(_precision(list(each.snapshot.gradients.values())) for each in steps)
        grown = [max(30 * each.usual, 5 * each.largest) for each in self.steps[-3:]]
        allowed = max(_FIRST if number == 1 else _LATER, 4 * digit, *grown)
        gaps = _gaps(self._links, steps, digit, self._norms[0][-4:-1])
        self.steps.append(_judged(gaps, allowed))
        if number == 1:
            self._penalty = _penalty(self._links, steps, allowed)

    def _check_trained(self, number: int, link: TensorPair, steps: Sequence[RecordedStep]) -> None:
        changes = [x.changes[name] for x, name in zip(steps, link.names, strict=True)]
        side = int(changes[1].grad is None)
        idle, busy, name = changes[side], changes[1 - side], SIDES[side]
        if idle.grad is not None or busy.grad is None:
            return
        if busy.norm == 0 and np.array_equal(busy.before, busy.after):
            return
        if steps[side].snapshot.run.tensors[link.names[side]].role == "frozen":
            words, fix = f"{name} has these tensors frozen.", "Freeze the same layers in both."
            self._causes.add(
                Cause("frozen", number, "gradient", words, fix, 2.0), link.names[:1], name
            )
        elif idle.group is None:
            words, fix = f"{name}'s optimizer does not hold these tensors.", "Give both the same."
            self._causes.add(
                Cause("frozen", number, "update", words, fix, 1.0), link.names[:1], name
            )
        else:
            words = f"{name} has no gradient for these tensors, and leaves them alone."
            words += " The other steps them with a gradient of zero." * (busy.norm == 0)
            fix = "Look for a detached branch, or leave unused tensors out of both optimizers."
            self._untrained.append(
                (Cause("no_gradient", number, "gradient", words, fix), link.names[0])
            )

    def _clipping(self, caps: Sequence[Cap | None]) -> Cause | None:
        """Return the first step at which a limit holds back one run alone."""
        if str(caps[0]) == str(caps[1]):
            return None
        found = []
        for side, cap in enumerate(caps):
            for scope in map(set, cap.scopes) if cap else ():
                links = [each for each in self._links if each.names[side] in scope]
                own, other = (
                    totals(self._norms[at], {x.names[at] for x in links}) for at in (side, 1 - side)
                )
                for at, (x, y) in enumerate(zip(own, other, strict=True)):
                    held = cap and (self._peaks[side][at] or x > 0.999 * cap.limit)
                    if held and not y - x <= 1e-3 * x:
                        found.append((at, [each.names[0] for each in links]))
        if not found:
            return None
        at, names = min(found)
        inside = math.isclose(self._raw[0][at], self._raw[1][at], rel_tol=1e-3)
        first, second = (str(each or "does not clip, as far as these steps show") for each in caps)
        fix = (
            "Clip alike in both. Each polyopt Optimizer takes max_grad_norm=, for one norm over "
            "all groups."
        )
        stage: Stage = "update" if inside else "gradient"
        return Cause(
            "clipping",
            at + 1,
            stage,
            f"A {first}. B {second}.",
            fix,
            1.0,
            self.steps[at].tensors or names,
        )

    def _unexplained(self, number: int) -> Cause:
        step, modes = self.steps[number - 1], [x[number - 1][-1:] for x in self._passes]
        words = (
            "The gradients differ though the weights agree, so the models or the losses differ. "
            "A record cannot tell where."
        )
        fix = (
            "Move the model with export(..., probe=batch), which names the first layer that "
            "differs. If none does, compare the losses, the labels and dropout."
        )
        if all(modes) and modes[0][0].training != modes[1][0].training:
            words += f" Only {SIDES[modes[1][0].training]}'s model is in training mode."
        words += " Mixed precision or TF32 on one side would give a gap of this size too." * (
            step.usual < 0.03
        )
        return Cause("model", number, "gradient", words, fix, step.usual, step.tensors)

    def finish(self) -> None:
        causes, earlier = self._causes, self._causes.in_order()
        sound = min(map(_last_alike, earlier), default=len(self.steps))
        first = next((n for n, each in enumerate(self.steps[:sound], 1) if each.tensors), None)
        caps = list(map(cap_of, self._norms, self._groups, self._peaks, map(varies, self._passes)))
        batch = batch_cause(self._passes)
        if batch and batch.step <= sound and not self.steps[batch.step - 1].tensors:
            # Inputs may differ in form alone, and a scaler's skip shows in later gradients.
            batch = batch if self.steps[batch.step - 1].allowed > _LOOSE else None
        found = [x for x in (batch, self._clipping(caps) if first or earlier else None) if x]
        found += [self._penalty] if self._penalty and sound else []
        at = first or 1
        step = self.steps[at - 1]
        explained = any(x.step <= at for x in found) or (
            any(caps) and any(x.kind == "frozen" for x in earlier)
        )
        apart = abs(math.log(step.ratio)) if 0 < step.ratio < math.inf else 0.0
        if (
            not explained
            and (first or not sound)
            and apart > max(1e-3 if first else 0.3, 10 * step.turn)
        ):
            larger, times = SIDES[step.ratio > 1], max(step.ratio, 1 / step.ratio)
            words = (
                f"{larger}'s gradients are {times:.4g} times the other's, as with a summed loss "
                "against a mean."
            )
            fix = (
                f"Divide {larger}'s loss by {times:.4g}: check its reduction, accumulation and "
                "loss scale."
            )
            found.append(Cause("scale", at, "gradient", words, fix, step.usual, step.tensors))
        elif first and not explained:
            found.append(self._unexplained(first))
        for each in found:
            each.effect = each.effect or self.steps[each.step - 1].usual
            causes.add(each, self.steps[each.step - 1].tensors)
        for each, name in self._untrained:
            if each.step <= min([sound or 1, *(x.step - 1 for x in found if x.kind != "model")]):
                causes.add(each, [name])
        self._note_growth()

    def _note_growth(self) -> None:
        if self._causes.in_order():
            return
        if doubtful := self.steps[0].doubtful:
            self._causes.doubts[
                f"At step 1 the gradients of {listing(doubtful, 3)} are up to "
                f"{self.steps[0].largest:.0e} apart, though others agree. A small difference in "
                "the model does that, and so can rounding at a kink. Try another first batch."
            ] = None
        largest = max(each.usual for each in self.steps)
        if blind := [n for n, x in enumerate(self.steps, 1) if x.allowed > 1 and x.usual > _LOOSE]:
            self._causes.doubts[
                f"By step {blind[0]}, rounding has grown so far that the gradients tell nothing. "
                "No step before it stands out, and the updates agree throughout."
            ] = None
        elif largest > _LATER:
            self._causes.notes[
                f"The gradients drift up to {largest:.0e} apart, but never faster than rounding "
                "grows."
            ] = None
