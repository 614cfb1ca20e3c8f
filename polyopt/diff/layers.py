"""Compare what two records saw inside their models: settings, activations and kinks."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from polyopt.checkpoint.layer_samples import Kink, LayerSamples
from polyopt.checkpoint.samples import gap, norm
from polyopt.diff.causes import Cause, Causes
from polyopt.diff.forward import ForwardPass, Found
from polyopt.diff.layer_pairs import LayerPairs, Names, Site, encloses
from polyopt.diff.pairs import TensorPair
from polyopt.diff.replay import RecordedStep
from polyopt.diff.setting_causes import (
    MOMENTUM,
    RANDOM,
    Difference,
    activation_cause,
    dropout_cause,
    norm_differences,
    padding_cause,
    rotary_cause,
    values_of,
)

_GROWTH = 300  # A gap in the forward pass may give gradients so many times further apart.


def _crossings(a: Sequence[Kink], b: Sequence[Kink]) -> dict[str, float]:
    """Return A's layers in which a few units crossed a kink, and how far that moves a gradient."""
    found, by_size = {}, defaultdict(list)
    for kink in b:
        by_size[kink.size].append(kink)
    for kink in a:
        if (others := by_size[kink.size]) and all(x.checksum != kink.checksum for x in others):
            # Units cross both ways, so the count changes by about the root of their number.
            change = min(abs(x.active - kink.active) for x in others)
            if change <= 3 + 1e-3 * kink.size:
                found[kink.layer] = 10 * math.sqrt((1 + change**2) / max(kink.active, 1))
    return found


class LayerComparison:
    """Call `add` for each step, `explain` where gradients differ, and `finish` last."""

    def __init__(self, pairs: Sequence[TensorPair], first: Sequence[RecordedStep]) -> None:
        runs = [step.snapshot.run for step in first]
        self.pairs = LayerPairs(runs, pairs, [step.snapshot.model.layers for step in first])
        self.passes: dict[int, ForwardPass] = {}  # by step, where both runs' layers were seen
        self._calls = [step.snapshot.model.calls for step in first]
        self._order = {x.layer: at for at, x in reversed(list(enumerate(self._calls[0])))}
        sites = self.pairs.sites(self._calls)
        layers = dict.fromkeys([*(x.layers for x in sites), *self.pairs.tensors])
        self._settings = [x for each in layers for x in norm_differences(self.pairs, each)]
        self._jump: tuple[int, Found] | None = None
        self._suspect: Cause | None = None  # a setting that explains gradients where no layer shows

    def add(self, number: int, steps: Sequence[RecordedStep]) -> None:
        calls = [step.snapshot.model.calls for step in steps]
        passes = [step.snapshot.passes[-1:] for step in steps]
        # Of micro-batches, only the last is kept. A smaller one cannot be compared with the whole.
        if all(calls) and [x.size for x in passes[0]] == [x.size for x in passes[1]]:
            explained = {x.layers for x in self._settings if x.cause.kind != MOMENTUM}
            if (found := ForwardPass(self.pairs, calls, explained)).sites:
                self.passes[number] = found

    def sees_layers(self, number: int) -> bool:
        return number in self.passes and any(all(x.layers) for x in self.passes[number].sites)

    def rounding(self, number: int) -> float:
        """Return how far rounding alone took the forward passes apart."""
        return self.passes[number].rounding if number in self.passes else 0.0

    def kink_limits(self, samples: Sequence[LayerSamples]) -> dict[str, float]:
        """Return how far crossed kinks may move each gradient. They change only earlier layers'."""
        crossings = _crossings(samples[0].kinks, samples[1].kinks)
        ends = {call.layer: at for at, call in enumerate(self._calls[0])}
        limits: dict[str, float] = defaultdict(float)
        for (layer, _), tensors in self.pairs.tensors.items() if crossings else ():
            # A block ends after its layers, but may use its own weights before them.
            inner = (at for name, at in self._order.items() if encloses(layer, name))
            start = min(inner, default=0)
            later = [size for name, size in crossings.items() if ends.get(name, math.inf) >= start]
            for name in tensors:
                limits[name] = max(limits[name], min(math.hypot(*later), 0.5))
        return limits

    def _unlike_activations(self) -> Cause | None:
        """Compare the settings of activation layers, for a model whose pass shows too little."""
        a, b = values_of(self.pairs, "activation")
        is_precise = self.sees_layers(1) and all(x.eps < 1e-6 for x in self.passes[1].sites)
        if is_precise or not (a and b) or set(a) & set(b):
            return None
        return activation_cause(str(a[0]), str(b[0]))

    def explain(self, number: int, size: float) -> bool:
        """Return whether the forward pass explains gradients that are `size` apart."""
        known = any(x.cause.kind != MOMENTUM for x in self._settings) or self._unlike_activations()
        if not self.sees_layers(number):
            a, b = (max(map(float, x), default=0.0) for x in values_of(self.pairs, "dropout"))
            if number == 1 and not known:
                self._suspect = dropout_cause(a, b) if a or b else rotary_cause(self.pairs)
            if known or self._suspect or number not in self.passes:
                return bool(known or self._suspect)
        forward = self.passes[number]
        if _GROWTH * forward.largest < size:
            return False
        least = min(forward.largest, 1.0) / _GROWTH
        if site := next((x for x in forward.jumps if (x.gap or 0) > least), None):
            self._jump = number, Found(site, forward.cause_at(site))
        return bool(site or known or forward.activations)

    def padding_cause(self, tensors: Sequence[str]) -> Cause | None:
        """Return a cause if only the gradients of embeddings with another padding_idx differ."""
        causes = {x: padding_cause(self.pairs, x) for x in self.pairs.tensors}
        owners = {name: x for x in causes if causes[x] for name in self.pairs.tensors[x]}
        if not owners.keys() >= set(tensors):
            return None
        cause, layers = causes[owners[tensors[0]]], owners[tensors[0]]
        assert cause
        return replace(cause, cause=f"{cause.cause} {self.backwards(layers)}", layer=layers[0])

    def gradient_gaps(self, number: int) -> list[tuple[Site, float]]:
        """Return the gap of each output's gradient, last first. A loss scale does not count."""
        sampled, factors = [], []
        for site in reversed(self.passes[number].sites if number in self.passes else ()):
            a, b = (call.gradient for call in site.calls)
            if site.part == "output" and site.has_weights and a and b and a.size == b.size:
                factors += [a.norm / b.norm] if a.norm and b.norm else []
                sampled += [(site, a, b)] if factors else []
        found = []
        # A loss scale would be in every gradient. A factor that one lacks is a term's weight.
        factor = next((x for x in factors if abs(x - 1) < 1e-5), factors[0]) if factors else 1.0
        for site, a, b in sampled:
            is_reordered = gap(*(x.values for x in site.samples)) > 0.5
            by_sample = 0.0 if is_reordered else gap(a.values, factor * b.values)
            by_norm = abs(a.norm - factor * b.norm) / (max(a.norm, norm(a.values)) or 1)
            found.append((site, max(by_sample, by_norm)))
        return found

    def first_backwards(self, number: int, tensors: Sequence[str], limit: float) -> Names | None:
        """Return the layer nearest to the loss whose output's or weights' gradient differs."""
        for site, size in self.gradient_gaps(number):
            if size > limit or not set(tensors).isdisjoint(self._tensors(site.layers)):
                return site.layers
        return None

    def backwards(self, layers: Names) -> str:
        return f"Going backwards, the first layer that differs is {self.pairs.title(layers)}."

    def _tensors(self, layers: Names) -> list[str]:
        """Return the tensors of a layer, or those inside it if it is compared as a whole."""
        if layers in self.pairs.tensors or not all(layers):
            return self.pairs.tensors.get(layers, [])
        inner = (x for key, x in self.pairs.tensors.items() if encloses(layers[0], key[0]))
        return [name for each in inner for name in each]

    def _next_tensors(self, forward: ForwardPass, site: Site) -> list[str]:
        """Return the tensors of the layer at a site, or of the nearest that has some."""
        at = forward.sites.index(site)
        nearest = (*forward.sites[at:], *reversed(forward.sites[:at]))
        return next(filter(None, (self._tensors(x.layers) for x in nearest)), [])

    def finish(self, causes: Causes) -> None:
        """Add the causes of the forward pass, in the order of the layers."""
        found: list[tuple[int, int, Found]] = [
            (number, forward.sites.index(each.site), each)
            for number, forward in self.passes.items()
            for each in forward.activations
        ]
        if self._jump:
            number, jump = self._jump
            found.append((number, self.passes[number].sites.index(jump.site), jump))
        outputs = self.passes[1].sites if 1 in self.passes else []
        places = {
            x.layers: at for at, x in reversed(list(enumerate(outputs))) if x.part == "output"
        }
        elsewhere: list[Difference] = []
        for each in self._settings:
            if each.layers in places and each.cause.kind != MOMENTUM:
                found.append(
                    (1, places[each.layers], Found(outputs[places[each.layers]], each.cause))
                )
            else:
                elsewhere.append(each)
        for at, (number, _, one) in enumerate(sorted(found, key=lambda x: x[:2])):
            forward = self.passes[number]
            cause = forward.located(one, number, at == 0 and not causes.has("start"))
            causes.add(cause, self._next_tensors(forward, one.site), one.cause.cause)
        for layers, cause, _ in elsewhere:
            place = f"The first such layer is {self.pairs.title(layers)}."
            located = replace(cause, cause=f"{cause.cause} {place}", layer=layers[0])
            causes.add(located, self._tensors(layers), cause.cause)
        replayed = any(x.activations for x in self.passes.values())
        for unseen in filter(
            None, (self._suspect, None if replayed else self._unlike_activations())
        ):
            causes.add(unseen, [])
        causes.demote(RANDOM)

    def report_rest(self, causes: Causes, gradient_gap: float) -> None:
        """Say what differs without a known effect, and what was not seen."""
        reported = {cause.kind for cause in causes.in_order()}
        idle = [
            rotary_cause(self.pairs),
            *(padding_cause(self.pairs, x) for x in self.pairs.tensors),
        ]
        for cause in (x for x in idle if x and x.kind not in reported):
            report = causes.note if reported else causes.qualify
            report(f"{cause.cause} No gap was traced to that, but other batches may show one.")
        if not self.sees_layers(1):
            causes.note(
                "The layers' outputs were not compared. A record lacks them in format 1 and for a "
                "compiled model, and both runs must use micro-batches of one size."
            )
        elif not (reported or causes.doubts) and (jumps := self.passes[1].jumps):
            where = self.passes[1].where(jumps[0])
            if (jumps[0].gap or 0) > _GROWTH * max(gradient_gap, 1e-6):
                causes.note(
                    f"{where} No gradient shows it: the loss ignores it, or makes up for it."
                )
            else:
                causes.doubt(f"{where} That stands out from the layers before it.")
