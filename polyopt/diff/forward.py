"""Follow one forward pass of both runs to the first layer that differs, and find the cause.

The place is the first input or output whose gap stands out from those before it. Usual faults are
replayed on the tensors before it, so activations, dropout and residuals are found even where they
are no layer of their own. A rotary base is named if a layer keeps it as `inv_freq`, `base` or
`rope_theta`.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from polyopt.checkpoint.layer_samples import MODEL, Activation
from polyopt.checkpoint.samples import gap
from polyopt.diff import layer_replay
from polyopt.diff.causes import SIDES, Cause
from polyopt.diff.layer_pairs import Calls, LayerPairs, Names, Site, encloses, parent, sample_gap
from polyopt.diff.layer_replay import NO_ACTIVATION
from polyopt.diff.setting_causes import (
    activation_cause,
    dropout_cause,
    rotary_cause,
    zeroed_padding_cause,
)

_JUMP = 30  # One layer may magnify the rounding error that it is given so many times.
_LEAST_JUMP = 1e-5
_MOST_ROUNDING = 1e-3
_SAME_RESIDUAL = "Add the residual and apply the norm at the same places in both."


class Found(NamedTuple):
    site: Site
    cause: Cause


def _cause(kind: str, message: str, fix: str) -> Cause:
    return Cause(kind, 1, "forward", message, fix)


def _zero_fraction(sample: Activation | None) -> float:
    """One framework may leave rounding noise where another has an exact zero."""
    sizes = np.abs(sample.values) if sample else np.full(1, math.nan)
    return float(np.mean(sizes <= 1e-6 * sizes.mean())) if sample else math.nan


class ForwardPass:
    """Compares one pass. `explained` are the layers whose settings are known to differ."""

    def __init__(self, pairs: LayerPairs, calls: Sequence[Calls], explained: set[Names]) -> None:
        self._pairs, self._calls = pairs, calls
        self.sites = pairs.sites(calls)
        self.activations: list[Found] = []  # Replaying them shows that these differ.
        self.jumps: list[Site] = []  # Their gap stands out from all before, for another reason.
        self.rounding = 0.0  # the largest gap before any of those
        self.largest = 0.0
        for at, site in enumerate(self.sites):
            self._visit(at, site, explained)

    def _visit(self, at: int, site: Site, explained: set[Names]) -> None:
        size = site.gap or 0.0
        if self._is_healed(at):
            return
        # A loss may apply the last activation itself, so there only the gradients can tell.
        if size > 3 * site.eps and any(x.has_weights and all(x.layers) for x in self.sites[at:]):
            a, b = layer_replay.activations(site, self.sites[:at])
            if a and b:
                self.activations.append(Found(site, activation_cause(a, b)))
        is_known = site.layers in explained and site.part == "output"
        is_known |= bool(self.activations) and self.activations[-1].site is site
        if not is_known and size > max(_LEAST_JUMP, _JUMP * self.largest, 4 * site.eps):
            self.jumps.append(site)
        if not (is_known or self.activations or self.jumps) and self.largest == self.rounding:
            self.rounding = max(self.rounding, min(size, _MOST_ROUNDING))
        self.largest = max(self.largest, size)

    def _is_healed(self, at: int) -> bool:
        """Whether a large gap is gone from the next new input, as when layers end elsewhere."""
        size = self.sites[at].gap or 0.0
        if size < 1e-2 or (self.sites[at].has_weights and self.sites[at].part == "input"):
            return False
        agreeing = [x.samples[0].norm for x in self.sites[:at] if (x.gap or 0) < size / 100]
        for site in self.sites[at + 1 :]:
            is_small = (site.gap or 0) < min(size, 1) / 100
            if site.has_weights and site.part == "input" and site.samples[0].norm not in agreeing:
                return is_small
            if is_small and site.has_weights:
                agreeing.append(site.samples[0].norm)
        return False

    def where(self, site: Site) -> str:
        """Return a sentence that names a site as the first that differs."""
        size = "in its shape" if site.gap == math.inf else f"by {site.gap:.1e}"
        title = self._pairs.title(site.layers)
        if site.layers[0] == MODEL:
            return f"The model's output differs {size}, after the last layer that can be compared."
        return f"The first layer that differs is {title}: its {site.part}, {size}."

    def _dropout_near(self, side: int, site: Site) -> tuple[float, str]:
        """Return the rate and layer of a dropout that one run may have applied before a site."""
        earlier = self.sites[: self.sites.index(site)]
        own, calls = site.layers[side], self._calls[side]
        start = max((x.positions[side] for x in earlier if x.calls != site.calls), default=-1)
        near = {each.layer for each in calls[start + 1 : site.positions[side]]}
        called = {each.layer for each in calls}
        for name in self._pairs.layers[side]:
            # An attention layer may pass its rate to a function, or that of a layer that it holds.
            holder = name if name in called else parent(name)
            if encloses(parent(holder), own) and self._pairs.is_attention(side, holder):
                near |= {name} if self._is_attention(site) else set()
        near |= {own} if site.part == "output" else set()
        rates = {x: self._pairs.info(side, x).settings.get("dropout") for x in near}
        return max(((x, name) for name, x in rates.items() if type(x) is float), default=(0.0, ""))

    def _shares_masks(self, site: Site) -> bool:
        """Whether the runs agreed after an earlier dropout, as two of one framework and seed do."""
        end = max((x.positions[0] for x in self.sites[: self.sites.index(site)]), default=0)
        return any(
            self._pairs.info(0, x.layer).settings.get("dropout") for x in self._calls[0][:end]
        )

    def _is_attention(self, site: Site) -> bool:
        """Whether a site is an attention layer's output, or the input of its last projection."""
        name = site.layers[0]
        if site.part == "output":
            return self._pairs.is_attention(0, name) and not self._pairs.family(0, name)
        before = self._calls[0][max(site.positions[0] - 8, 0) : site.positions[0]]
        matrices = [x for x in before if self._pairs.family(0, x.layer) == "matrix" and x.given]
        inputs = [x.given.norm for x in matrices[-3:] if x.given]
        follows_three = len(inputs) == 3 and len(set(inputs)) == 1
        follows_fused = any(
            x.given and x.output.size == 3 * x.given.size == 3 * site.samples[0].size
            for x in matrices[-1:]
        )
        holders = (name.rsplit(".", depth)[0] for depth in (1, 2) if name.count(".") >= depth)
        is_inside = any(self._pairs.is_attention(0, each) for each in holders)
        is_inside &= any(encloses(parent(parent(name)), x.layer) for x in matrices[-1:])
        is_matrix = self._pairs.family(0, name) == "matrix"
        return is_matrix and (follows_three or follows_fused or is_inside)

    def _masks_in_one_run(self, site: Site) -> bool:
        """Masked keys and values get a gradient of zero, so look for that just before a site."""
        earlier = [x for x in self.sites[: self.sites.index(site)] if x.part == "output"]
        fractions = ([_zero_fraction(x.gradient) for x in each.calls] for each in earlier[-2:])
        return any(min(each) < 0.002 and max(each) > 0.02 for each in fractions)

    def _attention_cause(self, site: Site) -> Cause:
        if cause := rotary_cause(self._pairs):
            return cause
        sequences, positions = layer_replay.agreeing_parts(site)
        # Under a causal mask the first position sees only itself, and the last sees all.
        only_last = len(positions) > 1 and positions[-1] and not positions[0]
        beyond_window = len(positions) > 3 and all(positions[:3])
        fix = "Pass the same mask to both, and check whether True means keep or hide."
        if only_last:
            return _cause("attention_mask", "Only one run's attention mask is causal.", fix)
        if any(sequences) or beyond_window or self._masks_in_one_run(site):
            message = "The attention mask differs, as when only one run masks the padding."
            return _cause("attention_mask", message, fix)
        if positions and positions[0]:
            message = "The attention's scores differ, under the same causal mask."
            fix = "Compare the rotary embedding's base and layout, and the scale of the scores."
        else:
            message = "The attention differs."
            fix = (
                "Compare the attention mask, the rotary embedding's base and layout, the scale of "
                "the scores, the number of heads, and dropout."
            )
        return _cause("attention", message, fix)

    def _norm_order_cause(self, site: Site) -> Cause | None:
        """Look for a norm that feeds a layer in one run, and follows that layer in the other."""
        for other in self.sites[self.sites.index(site) :] if site.part == "input" else ():
            if other.positions[1] >= site.positions[1]:
                continue
            for side, (norm, layer) in enumerate([(site, other), (other, site)]):
                output, given = norm.calls[side].output, layer.calls[side].given
                is_norm = self._pairs.family(0, norm.layers[0]) == "norm"
                if is_norm and given and np.array_equal(output.values, given.values):
                    message = (
                        f"{SIDES[side]} applies {norm.layers[0]!r} before {layer.layers[0]!r}, and "
                        f"{SIDES[1 - side]} after it, as a norm after the residual is."
                    )
                    return _cause("residual", message, _SAME_RESIDUAL)
        return None

    def _replayed_cause(self, site: Site) -> Cause | None:
        """Return a cause that reproduces the gap at a site from the tensors before it."""
        if site.gap == math.inf:
            return None
        known = list(map(layer_replay.sources, self._calls, site.positions, site.samples))
        stated = [self._dropout_near(side, site) for side in (0, 1)]
        if stated[0][0] == stated[1][0] and self._shares_masks(site):
            stated = [(0.0, "")] * 2
        rates = layer_replay.dropout_rates(site, known[0])
        if rates or any(rate for rate, _ in stated):
            cause = dropout_cause(*(stated[at][0] or (rates or (0, 0))[at] for at in (0, 1)))
            rate, layer = max(stated)
            where = f" That is in {layer!r}." if rate else ""
            return replace(cause, cause=cause.cause + where, layer=layer if rate else None)
        if factor := layer_replay.common_factor(site):
            message = f"There B's tensor is {factor:.4g} times A's."
            return _cause("model", message, "Look for a factor that only one model applies.")
        if reordered := self._norm_order_cause(site):
            return reordered
        if terms := layer_replay.exchanged_terms(site, known):
            a, b = terms
            if a and b:
                message = f"B takes {b.description} where A takes {a.description}."
            else:
                message = f"Only {SIDES[bool(b)]} adds {(a or b or known[0][0]).description}."
            return _cause("residual", message, _SAME_RESIDUAL)
        return None

    def _inside_cause(self, site: Site) -> Cause:
        """Return the likely cause for a layer that makes something else of the same input."""
        kind = self._pairs.family(0, site.layers[0])
        if cause := zeroed_padding_cause(self._pairs, site.layers):
            return cause
        a, b = (each.given for each in site.calls)
        if a and b and sample_gap(a, b) is not None and gap(a.values, b.values) > 0.5:
            message = "Its input has the same norm in both runs, but not the same order."
            return _cause("model", message, "Compare the reshapes and transposes before it.")
        in_a, in_b = (
            ", ".join(f"{key}={x}" for key, x in self._pairs.info(*each).settings.items())
            for each in enumerate(site.layers)
        )
        message = f"A's has {in_a or 'no setting'}, and B's {in_b or 'none'}." * (in_a != in_b)
        suspects = {
            "pool": "padding",
            "conv": "padding, stride and dilation",
            "norm": "epsilon, axes, groups and variance",
            "matrix": "inputs, and how they use their weights",
        }
        return _cause("model", message, f"Compare the two layers' {suspects.get(kind, 'code')}.")

    def cause_at(self, site: Site) -> Cause:
        """Say why a site differs though those before it agree."""
        at = self.sites.index(site)
        is_inside = site.part == "output" and site.layers[0] != MODEL
        functions = layer_replay.activations(site, self.sites[:at])
        if cause := self._replayed_cause(site):
            return cause
        if self._is_attention(site):
            return self._attention_cause(site)
        if set(functions) - {None, NO_ACTIVATION}:
            return activation_cause(*functions)
        if is_inside:
            return self._inside_cause(site)
        after = f" after {self._pairs.title(self.sites[at - 1].layers)}" if at else " before it"
        return _cause("model", "", f"Compare the models' code{after}.")

    def located(self, found: Found, step: int, is_first: bool) -> Cause:
        """Return a cause with its place."""
        site, cause = found
        title = self._pairs.title(site.layers)
        place = self.where(site) if is_first and not cause.layer else f"That shows at {title}."
        message = f"{cause.cause} {place}" if cause.kind != "model" else f"{place} {cause.cause}"
        effect, layer = min(site.gap or 0.0, 2.0), cause.layer or site.layers[0]
        return replace(cause, step=step, cause=message.strip(), effect=effect, layer=layer)
