"""Muon and NorMuon."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from polyopt.model.arrays import Shape
from polyopt.options import Beta, Count, Finite, NonNegative, Positive, PositiveCount
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.rules._matrices import Split
from polyopt.rules._newton_schulz import Table, iterate, iterate_in_bfloat16, normalized
from polyopt.rules._shared import moving_average, norm

Coefficients: TypeAlias = tuple[Finite, Finite, Finite]
_EACH_MATRIX: dict[str, Any] = {"axis": (-2, -1), "keepdims": True}


@dataclass(frozen=True, kw_only=True)
class Muon(Rule):
    """Muon: momentum, made nearly orthogonal by a Newton-Schulz iteration.

    Choose it for the hidden matrices of a model that you pretrain. It often needs fewer steps than
    `AdamW` and keeps half the state, but each step multiplies matrices. Embeddings, the output
    layer, biases and gains need AdamW, and each adapter's `muon_groups` sorts them out. Start from
    Jordan's `lr=0.02, weight_decay=0`, or set `adjust_lr_fn="match_rms_adamw"` and keep AdamW's
    learning rate and decay. The defaults are torch's.

        m = momentum * m + (1 - momentum) * g
        X = momentum * m + (1 - momentum) * g           (without `nesterov`: X = m)
        X = X / max(||X||, eps)                         (`eps_added_to_norm`: X / (||X|| + eps))
        X = a * X + (b * A + c * A^2) X,  A = X X^T     (ns_steps times; a, b, c = ns_coefficients)
        p = p * (1 - lr * weight_decay) - lr * extra_scale * s * X

    `adjust_lr_fn` chooses s from the matrix's outputs and inputs:

        None, "original"     sqrt(max(1, outputs / inputs))
        "match_rms_adamw"    0.2 * sqrt(max(outputs, inputs))
        "rms_to_rms"         sqrt(outputs / inputs)
        "constant"           1

    A parameter with more than two axes is seen as the matrix (out, -1), as suits a convolution. One
    with fewer than two, or one that a split does not divide, is refused with a `ValueError`.

    Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024,
    https://kellerjordan.github.io/posts/muon/.
    Liu et al., "Muon is Scalable for LLM Training", arXiv:2502.16982.
    Chen et al., "Cautious Weight Decay", arXiv:2510.12402.

    Args:
        lr: The learning rate.
        weight_decay: Decoupled weight decay: the weights shrink by lr * weight_decay a step.
        momentum: The decay rate of the gradient's average m.
        nesterov: Whether to use Nesterov momentum.
        ns_coefficients: The iteration's (a, b, c), or a table with a row for each of the
            `ns_steps`.
        eps: A floor on the norm that X is divided by.
        ns_steps: The number of Newton-Schulz iterations.
        adjust_lr_fn: Chooses the scale s, as in the table above.
        ns_dtype: "float32" iterates in the parameter's working precision, so float64 stays float64.
            On a matrix that is far from square, it gets the same X from fewer products by iterating
            on A. "bfloat16" rounds each intermediate matrix, as the authors do. That changes a step
            by a percent or two, and saves time only where the library multiplies in it.
        stacked: Whether the last two axes are separate matrices, as in a stack of experts. Jordan's
            code does that for three axes.
        inputs_first: Whether the matrices are stored as (in, out).
        output_split: Divides each matrix's outputs into parts, each with its own norm, iteration
            and scale. It is a number of equal parts, such as 2 for gate and up or the number of
            heads, or the parts' proportions, such as (4, 1, 1) for grouped queries.
        output_interleave: The outputs are this many runs, each with an equal share of every part.
        input_split: Divides the inputs into this many equal parts too.
        scale_by_last_part: Whether all parts take the last part's scale.
        extra_scale: Multiplies the step, but not the weight decay.
        cautious_decay: Whether to decay only the elements where p and X do not differ in sign.
        eps_added_to_norm: Whether `eps` is added to the norm, and is no floor.
        bias_correction: Whether X takes m / (1 - momentum^t), as in optax. With `nesterov`, it
            takes m / (1 - momentum^(t+1)) and g / (1 - momentum^t).

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range, the table of `ns_coefficients` does not have
            `ns_steps` rows, or `bias_correction` is set with a momentum of 1 or more.

    Examples:
        >>> import numpy as np, polyopt
        >>> weights = np.zeros((2, 2))
        >>> polyopt.Optimizer([weights], polyopt.Muon(lr=0.1)).step([np.diag([10.0, 1.0])])
        >>> weights.diagonal().round(2).tolist()  # Both directions move alike.
        [-0.07, -0.07]
    """

    lr: NonNegative = 1e-3
    weight_decay: NonNegative = 0.1
    momentum: NonNegative = 0.95
    nesterov: bool = True
    ns_coefficients: Coefficients | tuple[Coefficients, ...] = (3.4445, -4.775, 2.0315)
    eps: NonNegative = 1e-7
    ns_steps: Count = 5
    adjust_lr_fn: Literal["original", "match_rms_adamw", "rms_to_rms", "constant"] | None = None
    ns_dtype: Literal["float32", "bfloat16"] = "float32"
    stacked: bool = False
    inputs_first: bool = False
    output_split: PositiveCount | tuple[PositiveCount, ...] = 1
    output_interleave: PositiveCount = 1
    input_split: PositiveCount = 1
    scale_by_last_part: bool = False
    extra_scale: NonNegative = 1.0
    cautious_decay: bool = False
    eps_added_to_norm: bool = False
    bias_correction: bool = False

    def _check_options(self) -> None:
        if (rows := len(self.table)) != self.ns_steps:
            raise ValueError(
                f"{self.name}: ns_coefficients must have a row for each of the {self.ns_steps} "
                f"ns_steps, but has {rows}. Pass ns_steps={rows}, or repeat or drop rows."
            )
        if self.output_split == ():
            raise ValueError(f"{self.name}: output_split is empty. Pass 1 to keep a matrix whole.")
        if self.bias_correction and self.momentum >= 1:
            raise ValueError(
                f"{self.name}: bias_correction needs a momentum below 1, not {self.momentum}."
            )

    @property
    def table(self) -> Table:
        """The coefficients of each iteration."""
        given: Any = self.ns_coefficients
        return [given] * self.ns_steps if given and type(given[0]) is not tuple else list(given)

    @property
    def split(self) -> Split:
        """How each matrix is divided."""
        return Split(self.output_split, self.output_interleave, self.input_split)

    def _for_trial_on(self, shape: Shape) -> Rule:
        if len(shape) < 2 or self._split_fits(self._seen(shape)):
            return self
        return replace(self, output_split=1, output_interleave=1, input_split=1)

    def _seen(self, shape: Shape) -> Shape:
        return shape if self.stacked else (shape[0], math.prod(shape[1:]))

    def _split_fits(self, seen: Shape) -> bool:
        outputs, inputs = self._outputs_first(seen)[-2:]
        misfits = outputs % self.split.fewest_rows or inputs % self.input_split
        return not (self.split.divides and misfits)

    def _matrix_shape(self, shape: Shape) -> Shape:
        """Return the shape of the matrix or stack that a parameter is seen as."""
        if len(shape) < 2:
            raise ValueError(
                f"{self.name} needs parameters with at least two axes, but one has shape {shape}. "
                "Put biases and gains in a group with a rule of their own, such as "
                "{'params': [...], 'rule': polyopt.AdamW()}."
            )
        if not self._split_fits(seen := self._seen(shape)):
            outputs, inputs = self._outputs_first(seen)[-2:]
            raise ValueError(
                f"{self.name}'s output_split, output_interleave and input_split need a multiple of "
                f"{self.split.fewest_rows} outputs and of {self.input_split} inputs, but a "
                f"parameter of shape {shape} has {outputs} and {inputs}. Give it a group of its "
                "own, and inputs_first=True if it is stored as (in, out)."
            )
        return seen

    def _outputs_first(self, shape: Shape) -> Shape:
        return (*shape[:-2], shape[-1], shape[-2]) if self.inputs_first else shape

    def init(self, xp: Namespace, param: Array) -> State:
        self._matrix_shape(tuple(param.shape))
        return {"gradient_average": xp.zeros_like(param)}

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        average = state["gradient_average"]
        average = average + (1 - self.momentum) * (grad - average)
        shape = self._matrix_shape(tuple(param.shape))
        parts = self._orthogonalized(xp, self._direction(average, grad, step), shape)
        parts, more = self._adapted(xp, [xp.astype(x, param.dtype) for x in parts], state)

        # The last part's scale goes with the learning rate, which saves a pass over it.
        *others, scale = [self._scale(*each.shape[-2:]) for each in parts]
        if not self.scale_by_last_part:
            parts[:-1] = [x * (own / scale) for x, own in zip(parts, others, strict=False)]
        change = xp.reshape(self._joined(xp, parts, shape), tuple(param.shape))
        if self.weight_decay:
            decayed = param * (1 - self.lr * self.weight_decay)
            spared = self.cautious_decay
            param = xp.where(xp.sign(change) * param < 0, param, decayed) if spared else decayed
        step_size = self.lr * (scale * self.extra_scale)
        return param - step_size * change, {"gradient_average": average} | more

    def _direction(self, average: Array, grad: Array, step: int) -> Array:
        if self.bias_correction:
            average = average / (1 - self.momentum ** (step + 1 if self.nesterov else step))
            grad = grad / (1 - self.momentum**step)
        return average + (1 - self.momentum) * (grad - average) if self.nesterov else average

    def _parts(self, xp: Namespace, x: Array) -> list[Array]:
        """Divide a matrix or a stack. Parts are (out, in), and a whole stays as it is stored."""
        if not self.split.divides:
            return [x]
        return self.split.parts(xp, xp.matrix_transpose(x) if self.inputs_first else x)

    def _joined(self, xp: Namespace, parts: Sequence[Array], shape: Shape) -> Array:
        if not self.split.divides:
            return parts[0]
        x = self.split.joined(xp, parts, self._outputs_first(shape))
        return xp.matrix_transpose(x) if self.inputs_first else x

    @property
    def _parts_are_transposed(self) -> bool:
        return self.inputs_first and not self.split.divides

    def _orthogonalized(self, xp: Namespace, x: Array, shape: Shape) -> list[Array]:
        in_bfloat16 = self.ns_dtype == "bfloat16"
        how = self.eps, self.eps_added_to_norm, in_bfloat16
        if len(shape) == 2 and not self.split.divides:  # Before a reshape, the norm can be fused.
            parts = [xp.reshape(normalized(xp, x, *how), shape)]
        else:
            parts = self._parts(xp, xp.reshape(x, shape))
            parts = [normalized(xp, each, *how, **_EACH_MATRIX) for each in parts]
        return [(iterate_in_bfloat16 if in_bfloat16 else iterate)(xp, x, self.table) for x in parts]

    def _adapted(
        self, xp: Namespace, parts: list[Array], state: State
    ) -> tuple[list[Array], State]:
        """Return what a variant makes of the orthogonalized parts, and its own new state."""
        return parts, {}

    def _scale(self, rows: int, columns: int) -> float:
        ratio = columns / rows if self._parts_are_transposed else rows / columns
        match self.adjust_lr_fn:
            case "match_rms_adamw":
                return 0.2 * math.sqrt(max(rows, columns))
            case "rms_to_rms":
                return math.sqrt(ratio)
            case "constant":
                return 1.0
        return math.sqrt(max(1, ratio))

    def _inert_options(self) -> Iterable[str]:
        if self.adjust_lr_fn in ("match_rms_adamw", "constant") and not self.split.divides:
            yield "inputs_first"
        if self.output_split == 1:
            yield "output_interleave"
        if isinstance(self.output_split, int):
            yield "scale_by_last_part"
        if not self.weight_decay:
            yield "cautious_decay"


@dataclass(frozen=True, kw_only=True)
class NorMuon(Muon):
    """Muon in which every neuron takes steps of about one size.

    Choose it where you would choose `Muon`, and with the same learning rate. The paper reports
    fewer steps in pretraining, and it keeps only one more number for each neuron. Given Muon's
    orthogonalized X:

        v = beta2 * v + (1 - beta2) * mean(X^2)         (one for each output, over its inputs)
        Y = X / (sqrt(v) + neuron_eps)
        X = Y * ||X|| / (||Y|| + neuron_eps)

    The rest is as in `Muon`, which says more about the options that the two share. Each part of a
    split keeps its own norm.

    This follows the authors' code, which restores X's norm; the paper scales Y to a root mean
    square of 0.2. That code has lr=0.02 and no weight decay, iterates in bfloat16, and takes a
    convolution's v over the last axis alone.

    Li et al., "NorMuon: Making Muon more efficient and scalable", arXiv:2510.05491.

    Args:
        lr: The learning rate.
        weight_decay: Decoupled weight decay: the weights shrink by lr * weight_decay a step.
        momentum: The decay rate of the gradient's average.
        nesterov: Whether to use Nesterov momentum.
        ns_coefficients: The iteration's (a, b, c), or a table with a row for each iteration.
        eps: A floor on the norm that the momentum is divided by.
        ns_steps: The number of Newton-Schulz iterations.
        adjust_lr_fn: Chooses the scale that a matrix gets from its shape.
        ns_dtype: The type in which the iteration runs.
        stacked: Whether the last two axes are separate matrices, as in a stack of experts.
        inputs_first: Whether the matrices are stored as (in, out).
        output_split: Divides the outputs into this many equal parts, or in these proportions.
        output_interleave: The outputs are this many runs, each with an equal share of every part.
        input_split: Divides the inputs into this many equal parts too.
        scale_by_last_part: Whether all parts take the last part's scale.
        extra_scale: Multiplies the step, but not the weight decay.
        cautious_decay: Whether to decay only the elements where p and X do not differ in sign.
        eps_added_to_norm: Whether `eps` is added to the norm, and is no floor.
        bias_correction: Whether to correct the momentum for starting at zero.
        beta2: The decay rate of each neuron's mean square v.
        neuron_eps: Added to the two denominators above.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range, or options conflict as they do in `Muon`.

    Examples:
        >>> import numpy as np, polyopt
        >>> weights = np.zeros((2, 1))
        >>> polyopt.Optimizer([weights], polyopt.NorMuon(lr=0.1)).step([np.array([[9.0], [1.0]])])
        >>> weights.round(2).tolist()  # Both neurons move alike.
        [[-0.07], [-0.07]]
    """

    beta2: Beta = 0.95
    neuron_eps: Positive = 1e-10

    def init(self, xp: Namespace, param: Array) -> State:
        *outputs, _ = self._outputs_first(self._matrix_shape(tuple(param.shape)))
        squares = xp.zeros(self._outputs_first((*outputs, self.input_split)), dtype=param.dtype)
        return Muon.init(self, xp, param) | {"neuron_squares": squares}

    def _adapted(
        self, xp: Namespace, parts: list[Array], state: State
    ) -> tuple[list[Array], State]:
        old, inputs = state["neuron_squares"], -2 if self._parts_are_transposed else -1
        adapted, averages = [], []
        for x, squares in zip(parts, self._parts(xp, old), strict=True):
            squares = moving_average(
                squares, xp.mean(x * x, axis=inputs, keepdims=True), self.beta2
            )
            y = x / (xp.sqrt(squares) + self.neuron_eps)
            before, after = (norm(xp, each, **_EACH_MATRIX) for each in (x, y))
            adapted.append(y * (before / (after + self.neuron_eps)))
            averages.append(squares)
        return adapted, {"neuron_squares": self._joined(xp, averages, tuple(old.shape))}

    def _inert_options(self) -> Iterable[str]:
        return (name for name in Muon._inert_options(self) if name != "inputs_first")
