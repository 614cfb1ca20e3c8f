"""Muon."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from polyopt.options import Count, Finite, NonNegative
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.rules._shared import norm


@dataclass(frozen=True, kw_only=True)
class Muon(Rule):
    """Muon: momentum, made nearly orthogonal by a Newton-Schulz iteration.

        m = momentum * m + (1 - momentum) * g
        X = momentum * m + (1 - momentum) * g           (without `nesterov`: X = m)
        X = X / max(||X||, eps)
        X = a * X + (b * A + c * A^2) X,  A = X X^T     (ns_steps times; a, b, c = ns_coefficients)
        p = p * (1 - lr * weight_decay) - lr * s * X

    s is sqrt(max(1, rows / columns)), or 0.2 * sqrt(max(rows, columns)) if `adjust_lr_fn` is
    "match_rms_adamw". A parameter with more than two axes is seen as the matrix (out, -1), as suits
    a convolution. With `stacked`, its last two axes are separate matrices, as suits experts;
    Jordan's code does that for three axes. A parameter with fewer than two is refused.
    `inputs_first` says that the matrices are stored as (in, out), and swaps rows and columns in s.

    The defaults are torch's. Jordan's code has lr=0.02 and no weight decay, and is meant for hidden
    layers only. "match_rms_adamw" is Liu et al.'s scale, with which AdamW's learning rates carry
    over.

    `ns_dtype="float32"` iterates in the parameter's working precision, so float64 parameters keep
    float64. "bfloat16" rounds each intermediate matrix to that type, as the authors do. That
    changes a step by a percent or two, and saves time only where the library multiplies in it.

    Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024,
    https://kellerjordan.github.io/posts/muon/.
    Liu et al., "Muon is Scalable for LLM Training", arXiv:2502.16982.
    """

    lr: NonNegative = 1e-3
    weight_decay: NonNegative = 0.1
    momentum: NonNegative = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[Finite, Finite, Finite] = (3.4445, -4.775, 2.0315)
    eps: NonNegative = 1e-7
    ns_steps: Count = 5
    adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None
    ns_dtype: Literal["float32", "bfloat16"] = "float32"
    stacked: bool = False
    inputs_first: bool = False

    def init(self, xp: Namespace, param: Array) -> State:
        if param.ndim < 2:
            raise ValueError(
                f"Muon needs parameters with at least two axes, but one has shape "
                f"{tuple(param.shape)}. Put biases and gains in a group with a rule of their own, "
                "such as {'params': [...], 'rule': polyopt.AdamW()}."
            )
        return {"gradient_average": xp.zeros_like(param)}

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        average = state["gradient_average"]
        average = average + (1 - self.momentum) * (grad - average)
        direction = average + (1 - self.momentum) * (grad - average) if self.nesterov else average

        shape = tuple(param.shape)
        if self.stacked and len(shape) > 2:
            rows, columns = shape[-2:]
            matrix = self._normalize(xp, direction, axis=(-2, -1), keepdims=True)
        else:
            rows, columns = shape[0], math.prod(shape[1:])
            matrix = xp.reshape(self._normalize(xp, direction), (rows, columns))
        if rows > columns:  # The result is the same either way, and X X^T is smaller.
            matrix = xp.matrix_transpose(self._orthogonalize(xp, xp.matrix_transpose(matrix)))
        else:
            matrix = self._orthogonalize(xp, matrix)

        if self.adjust_lr_fn == "match_rms_adamw":
            scale = 0.2 * math.sqrt(max(rows, columns))
        else:
            scale = math.sqrt(max(1, columns / rows if self.inputs_first else rows / columns))
        if self.weight_decay:
            param = param * (1 - self.lr * self.weight_decay)
        change = xp.reshape(xp.astype(matrix, param.dtype), shape)
        return param - (self.lr * scale) * change, {"gradient_average": average}

    def _inert_options(self) -> Iterable[str]:
        return ("inputs_first",) if self.adjust_lr_fn == "match_rms_adamw" else ()

    def _is_narrow(self, xp: Namespace) -> bool:
        """A bfloat16 kernel accumulates in float32 and rounds a product with its addend once.

        The standard has no such function, so elsewhere only the results are rounded.
        """
        return self.ns_dtype == "bfloat16" and hasattr(xp, "addmm")

    def _rounded(self, xp: Namespace, x: Array) -> Array:
        return xp.astype(xp.astype(x, xp.bfloat16), x.dtype) if self.ns_dtype == "bfloat16" else x

    def _normalize(self, xp: Namespace, x: Array, **over: Any) -> Array:
        if self._is_narrow(xp):
            x = xp.astype(x, xp.bfloat16)
            return x / xp.maximum(xp.linalg.vector_norm(x, **over), self.eps)
        if self.ns_dtype == "bfloat16":
            x = self._rounded(xp, xp.astype(x, xp.float32))
        length = xp.maximum(norm(xp, x, **over), self.eps)
        return self._rounded(xp, x / self._rounded(xp, length))

    def _orthogonalize(self, xp: Namespace, x: Array) -> Array:
        a, b, c = self.ns_coefficients
        for _ in range(self.ns_steps):
            gram = x @ xp.matrix_transpose(x)
            if self._is_narrow(xp) and x.ndim == 2:
                x = xp.addmm(x, xp.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
            else:
                gram = self._rounded(xp, gram)
                polynomial = self._rounded(xp, b * gram + c * (gram @ gram))
                x = self._rounded(xp, a * x + polynomial @ x)
        return x
