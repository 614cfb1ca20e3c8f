"""Where a rule can run: each backend with its engines and types."""

from importlib.metadata import entry_points
from typing import NamedTuple

from conformance.problem import HALF_TYPES

DTYPES = ("float32", "float64", *HALF_TYPES)
# JAX's arrays are immutable, so there the suite calls the rule itself. optax is its adapter.
_ENGINES = {
    "numpy": ("fused", "foreach", "eager"),
    "strict": ("foreach", "eager"),
    "jax": ("pure",),
    "optax": ("jit",),
    "torch": ("fused", "foreach", "eager"),
    "paddle": ("fused", "foreach", "eager"),
    "mindspore": ("fused", "foreach", "eager", "graph"),
    "cupy": ("fused", "foreach", "eager"),
}
_ADDED = sorted({each.name for each in entry_points(group="polyopt.drivers")} - _ENGINES.keys())
ENGINES = _ENGINES | dict.fromkeys(_ADDED, ("fused", "foreach", "eager", "graph"))


class Target(NamedTuple):
    backend: str
    engine: str
    dtype: str

    def __str__(self):
        return "-".join(self)

    def obstacle(self, device):
        """Say why nothing can run here, if that is so."""
        kind = device.partition(":")[0].lower()
        if self.backend == "cupy" and kind != "cuda":
            return "it needs a GPU, and `--device cuda`"
        if self.backend in ("numpy", "strict") and kind != "cpu":
            return "it runs on the CPU only"
        if self.backend == "strict" and self.dtype in HALF_TYPES:
            return "the array API standard has no half precision"
        if self.engine == "pure" and self.dtype in HALF_TYPES:
            return "a rule sees half precision as float32, and only an optimizer converts it"
        if self.engine == "fused" and kind not in ("cpu", "cuda", "gpu"):
            return f"there is no fused engine for {kind}"
        if (*self, kind) == ("mindspore", "graph", "bfloat16", "cpu"):
            return "a graph on the CPU cannot assign to bfloat16"
        return ""


def targets(backends):
    return [Target(b, engine, dtype) for b in backends for engine in ENGINES[b] for dtype in DTYPES]
