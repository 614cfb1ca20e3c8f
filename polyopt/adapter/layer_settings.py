"""Read a live layer's settings, under names and conventions that no framework changes."""

import re
from typing import Any

import numpy as np

from polyopt.adapter.live import LiveModel
from polyopt.checkpoint.layer_kinds import ERF_GELU, SIGMOID_GELU, TANH_GELU
from polyopt.checkpoint.layer_samples import Settings
from polyopt.checkpoint.weights import unwrapped

_EPSILONS = ("eps", "epsilon", "variance_epsilon")
_AS_WRITTEN = ["padding", "pad_mode", "padding_mode", "ceil_mode", "count_include_pad", "exclusive"]
_AS_WRITTEN += ["approximate", "negative_slope"]
_DROPOUTS = ("dropout", "dropout_p", "dropout_prob", "attention_dropout", "drop_prob")
_BASES = ("rope_theta", "rope_base", "rotary_base")
# These are Hugging Face's classes, whose names its ports keep.
_GELUS = {
    "GELUActivation": ERF_GELU,
    "QuickGELUActivation": SIGMOID_GELU,
    **dict.fromkeys(("NewGELUActivation", "FastGELUActivation", "GELUTanh"), TANH_GELU),
}


def named_layers(model: LiveModel) -> dict[str, Any]:
    """Return the layers inside a model, under the names that its checkpoint would give them."""
    layers = dict(model.layers())
    names = unwrapped((f"{name}.x" for name in layers), model.framework.naming.wrappers)
    found = {names[f"{name}.x"].removesuffix("x").rstrip("."): x for name, x in layers.items()}
    return {name: each for name, each in found.items() if name}


def attributes(layer: Any) -> dict[str, Any]:
    """Return a layer's own attributes. One framework writes `_epsilon` for another's `epsilon`."""
    return {name.lstrip("_"): value for name, value in vars(layer).items()}


def _first_number(own: dict[str, Any], names: tuple[str, ...]) -> float | None:
    return next((float(own[x]) for x in names if type(own.get(x)) in (int, float)), None)


def fixed_settings(layer: Any) -> dict[str, Any]:
    """Return the settings that act alike in training and in evaluation."""
    own = attributes(layer)
    epsilon = _first_number(own, _EPSILONS)
    found = {name: repr(own[name])[:40] for name in _AS_WRITTEN if name in own}
    return found if epsilon is None else found | {"epsilon": epsilon}


def batch_norm_settings(
    momentum: float | None, uses_batch: bool, *, weighs_old: bool, unbiased: bool
) -> Settings:
    """Describe a norm with running statistics.

    Args:
        momentum: The weight of the new batch, as in torch. None stands for a cumulative average.
        uses_batch: Whether it now normalizes by the batch's statistics, and updates its own.
        weighs_old: Whether the class's own `momentum` argument is the weight of the old value.
        unbiased: Whether it divides by n - 1 for the running variance.
    """
    return {
        "momentum": None if momentum is None else round(momentum, 9),
        "batch_statistics": uses_batch,
        "momentum_weighs_old": weighs_old,
        "unbiased_variance": unbiased,
    }


def _rotary_base(model: LiveModel, layer: Any, own: dict[str, Any]) -> float | None:
    """The frequencies are what the layer computes with, so they count before any attribute."""
    tensor = getattr(layer, "inv_freq", None)
    if model.is_tensor(tensor):
        frequencies = model.backend.borrow(tensor)
        usable = frequencies.dtype == np.float32 and frequencies.ndim == 1 < frequencies.size
        if usable and (np.diff(frequencies) < 0).all() and frequencies[1] > 0:
            return float(frequencies[0] / frequencies[1]) ** frequencies.size
    is_rotary = re.search("rotary|rope", type(layer).__name__.lower())
    return _first_number(own, (*_BASES, "base", "theta") if is_rotary else _BASES)


def training_settings(model: LiveModel, layer: Any) -> Settings:
    """Return the settings that all frameworks keep alike. An adapter adds the others."""
    kind, own, found = type(layer).__name__, attributes(layer), fixed_settings(layer)
    rate = _first_number(own, ("p", *_DROPOUTS) if "drop" in kind.lower() else _DROPOUTS)
    if rate is not None:
        found["dropout"] = rate if layer.training else 0.0
    if kind in _GELUS:
        found["activation"] = _GELUS[kind]
    elif kind == "GELU" and "approximate" in own:
        found["activation"] = TANH_GELU if own["approximate"] in (True, "tanh") else ERF_GELU
    if base := _rotary_base(model, layer, own):
        found["rotary_base"] = float(f"{base:.3g}")
    return found
