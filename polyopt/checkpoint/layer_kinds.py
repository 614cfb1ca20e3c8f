"""Tell what a layer does from its class's name, and know the usual activations."""

import math
import re
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

_FAMILIES = {
    "pool": "pool",
    "conv": "conv",
    "norm": "norm",
    "matrix": "linear|dense|embedding",
    "activation": "elu|silu|swish|sigmoid|tanh|mish|activation",
}
ERF_GELU, TANH_GELU, SIGMOID_GELU = "GELU with erf", "GELU with tanh", "GELU with a sigmoid"
ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    ERF_GELU: lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    TANH_GELU: lambda x: x * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * x**3))) / 2,
    SIGMOID_GELU: lambda x: x / (1 + np.exp(-1.702 * x)),
    "SiLU": lambda x: x / (1 + np.exp(-x)),
    "ReLU": lambda x: np.maximum(x, 0),
    "ReLU6": lambda x: np.clip(x, 0, 6),
    **{f"leaky ReLU with slope {a}": lambda x, a=a: np.maximum(x, a * x) for a in (0.01, 0.1, 0.2)},
    "tanh": np.tanh,
    "a sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "a hard sigmoid with slope 1/6": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "a hard sigmoid with slope 0.2": lambda x: np.clip(x / 5 + 0.5, 0, 1),
    "hard swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
}


def family(kind: str, settings: Collection[str]) -> str:
    """Return "pool", "conv", "norm", "matrix" or "activation" for a class's name, or else ""."""
    if kind == "Conv1D" and "padding" not in settings:  # GPT-2's is a Linear.
        return "matrix"
    return next((x for x, words in _FAMILIES.items() if re.search(words, kind.lower())), "")
