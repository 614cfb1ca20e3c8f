# Written by adapters/write_stubs.py, from mindspore 2.10.0.
from collections.abc import Iterable, Mapping, Sequence
from math import inf
from typing import Any, Literal, TypedDict

from mindspore import Parameter, Tensor
from mindspore.nn import Cell
from mindspore.nn.learning_rate_schedule import LearningRateSchedule
from typing_extensions import Unpack

from polyopt_mindspore import drop_ins
from polyopt_mindspore.model import muon_groups
from polyopt_mindspore.muon import MuonWithAdamW
from polyopt_mindspore.optimizer import Optimizer
from polyopt_mindspore.recorder import record
from polyopt_mindspore.rule_classes import optimizer_class
from polyopt_mindspore.schedules import ScheduledRate
from polyopt_mindspore.transfer import export, restore, resume

__all__ = [
    "ADOPT",
    "ASGD",
    "FTRL",
    "LARS",
    "MARS",
    "SAG",
    "SGD",
    "SOAP",
    "AdEMAMix",
    "AdaBelief",
    "AdaFactor",
    "AdaMax",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWeightDecay",
    "Adamax",
    "Adan",
    "Lamb",
    "LazyAdam",
    "Lion",
    "Momentum",
    "Muon",
    "MuonWithAdamW",
    "NAdam",
    "NorMuon",
    "Optimizer",
    "Prodigy",
    "ProximalAdagrad",
    "RAdam",
    "RMSProp",
    "RMSprop",
    "Rprop",
    "ScheduleFreeAdamW",
    "ScheduleFreeSGD",
    "ScheduledRate",
    "Shampoo",
    "export",
    "muon_groups",
    "optimizer_class",
    "record",
    "restore",
    "resume",
]

class _Keywords(TypedDict, total=False):
    loss_scale: float
    max_grad_norm: float | None
    master_weights: bool
    state_dtype: Literal["float32", "bfloat16", "int8"]
    rounding: Literal["nearest", "stochastic"] | None
    seed: int
    track_update_norm: bool
    engine: Literal["auto", "fused", "triton", "foreach", "eager"]
    threads: int | None

class _DropInKeywords(TypedDict, total=False):
    state_dtype: Literal["float32", "bfloat16", "int8"] | None
    rounding: Literal["nearest", "stochastic"] | None
    seed: int
    master_weights: bool
    max_grad_norm: float | None
    track_update_norm: bool

class ADOPT(Optimizer):
    """Adam that divides by the earlier gradients' size alone, and averages afterwards."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule | None = 0.001,
        *,
        betas: tuple[float, float] = (0.9, 0.9999),
        eps: float = 1e-06,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        clip_exponent: float | None = 0.25,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class ASGD(drop_ins.ASGD):
    """`mindspore.nn.ASGD` on polyopt's engines, with its arguments and checkpoint."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule = 0.1,
        lambd: float = 0.0001,
        alpha: float = 0.75,
        t0: float = 1000000.0,
        weight_decay: float | Cell = 0.0,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class FTRL(drop_ins.FTRL):
    """`mindspore.nn.FTRL` on polyopt's engines, with its arguments and checkpoint."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        initial_accum: float = 0.1,
        learning_rate: float = 0.001,
        lr_power: float = -0.5,
        l1: float = 0.0,
        l2: float = 0.0,
        use_locking: bool = False,
        loss_scale: float = 1.0,
        weight_decay: float | Cell = 0.0,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class LARS(Optimizer):
    """Momentum SGD in which each parameter's step is in proportion to its norm."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule | None = 1.0,
        *,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        trust_coefficient: float = 0.001,
        nesterov: bool = False,
        eps: float = 0.0,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class MARS(Optimizer):
    """AdamW on a gradient whose variance is reduced by its change since the last step."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule | None = 0.003,
        *,
        betas: tuple[float, float] = (0.95, 0.99),
        eps: float = 1e-08,
        weight_decay: float = 0.0,
        gamma: float = 0.025,
        optimize_1d: bool = False,
        betas_1d: tuple[float, float] = (0.9, 0.95),
        lr_1d_factor: float = 1.0,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class SAG(Optimizer):
    """Stochastic average gradient: descends along the mean of the last `batches` gradients."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule | None = 0.001,
        *,
        batches: int = 1,
        weight_decay: float = 0.0,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class SGD(drop_ins.SGD):
    """`mindspore.nn.SGD` on polyopt's engines, with its arguments and checkpoint."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule = 0.1,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        loss_scale: float = 1.0,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class SOAP(Optimizer):
    """Adam in the eigenbasis of Shampoo's statistics."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule | None = 0.003,
        *,
        betas: tuple[float, float] = (0.95, 0.95),
        shampoo_beta: float | None = None,
        eps: float = 1e-08,
        weight_decay: float = 0.01,
        precondition_frequency: int = 10,
        max_precondition_dim: int = 10000,
        precondition_1d: bool = False,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class AdEMAMix(Optimizer):
    """AdamW with a second, much slower gradient average."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule | None = 0.001,
        *,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 2.0,
        beta3_warmup: int | None = None,
        alpha_warmup: int | None = None,
        eps: float = 1e-08,
        weight_decay: float = 0.0,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class AdaBelief(Optimizer):
    """Adam with the gradient's spread about its average in place of its square."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule | None = 0.001,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-16,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = True,
        rectify: bool = True,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class AdaFactor(drop_ins.AdaFactor):
    """`mindspore.nn.AdaFactor` on polyopt's engines, with its arguments and checkpoint."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule | None = None,
        eps: Sequence[float] = (1e-30, 0.001),
        clip_threshold: float = 1.0,
        decay_rate: float = 0.8,
        beta1: float | None = 0.9,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        compression: bool = False,
        loss_scale: float = 1.0,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class AdaMax(drop_ins.AdaMax):
    """`mindspore.nn.AdaMax` on polyopt's engines, with its arguments and checkpoint."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-08,
        weight_decay: float | Cell = 0.0,
        loss_scale: float = 1.0,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class Adadelta(drop_ins.Adadelta):
    """`mindspore.nn.Adadelta` on polyopt's engines, with its arguments and checkpoint."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule = 1.0,
        rho: float = 0.9,
        epsilon: float = 1e-06,
        loss_scale: float = 1.0,
        weight_decay: float | Cell = 0.0,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class Adafactor(Optimizer):
    """Adam-like steps from factored second moments, which take almost no memory."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule | None = 0.01,
        *,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 0.001),
        d: float = 1.0,
        weight_decay: float = 0.0,
        maximize: bool = False,
        beta1: float | None = None,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        eps_added_to_squares: bool = False,
        scale_weight_decay: bool = False,
        global_norm: float = 1.0,
        keep_rms: bool = False,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class Adagrad(drop_ins.Adagrad):
    """`mindspore.nn.Adagrad` on polyopt's engines, with its arguments and checkpoint."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        accum: float = 0.1,
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule = 0.001,
        update_slots: bool = True,
        loss_scale: float = 1.0,
        weight_decay: float | Cell = 0.0,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class Adam(drop_ins.Adam):
    """`mindspore.nn.Adam` on polyopt's engines, with its arguments and checkpoint."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-08,
        use_locking: bool = False,
        use_nesterov: bool = False,
        weight_decay: float | Cell = 0.0,
        loss_scale: float = 1.0,
        use_amsgrad: bool = False,
        *,
        state_dtype: Literal["float32", "bfloat16", "int8"] | None = None,
        rounding: Literal["nearest", "stochastic"] | None = None,
        seed: int = 0,
        master_weights: bool = False,
        max_grad_norm: float | None = None,
        track_update_norm: bool = False,
        **kwargs: bool,
    ) -> None: ...

class AdamW(Optimizer):
    """Adam with decoupled weight decay."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule | None = 0.001,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        maximize: bool = False,
        decoupled_weight_decay: bool = True,
        bias_correction: bool = True,
        eps_before_correction: bool = False,
        nesterov: bool = False,
        post_decay: float = 0.0,
        cautious: bool = False,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class AdamWeightDecay(drop_ins.AdamWeightDecay):
    """`mindspore.nn.AdamWeightDecay` on polyopt's engines, with its arguments and checkpoint."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-06,
        weight_decay: float | Cell = 0.0,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class Adamax(Optimizer):
    """Adam with the infinity norm."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule | None = 0.002,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0.0,
        maximize: bool = False,
        eps_added_to: Literal["gradient", "norm", "divisor"] = "gradient",
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class Adan(Optimizer):
    """Adaptive Nesterov momentum, which looks ahead by the change in the gradient."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule | None = 0.001,
        *,
        betas: tuple[float, float, float] = (0.98, 0.92, 0.99),
        eps: float = 1e-08,
        weight_decay: float = 0.0,
        no_prox: bool = False,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class Lamb(drop_ins.Lamb):
    """`mindspore.nn.Lamb` on polyopt's engines, with its arguments and checkpoint."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-06,
        weight_decay: float | Cell = 0.0,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class LazyAdam(drop_ins.LazyAdam):
    """`mindspore.nn.LazyAdam` on polyopt's engines, with its arguments and checkpoint."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-08,
        use_locking: bool = False,
        use_nesterov: bool = False,
        weight_decay: float = 0.0,
        loss_scale: float = 1.0,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class Lion(Optimizer):
    """Lion: steps of one size, along the sign of a gradient average."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule | None = 0.0001,
        *,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        cautious: bool = False,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class Momentum(drop_ins.Momentum):
    """`mindspore.nn.Momentum` on polyopt's engines, with its arguments and checkpoint."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule,
        momentum: float,
        weight_decay: float | Cell = 0.0,
        loss_scale: float = 1.0,
        use_nesterov: bool = False,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class Muon(Optimizer):
    """Muon: momentum, made nearly orthogonal by a Newton-Schulz iteration."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule | None = 0.001,
        *,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] | tuple[tuple[float, float, float], ...] = (
            3.4445,
            -4.775,
            2.0315,
        ),
        eps: float = 1e-07,
        ns_steps: int = 5,
        adjust_lr_fn: Literal["original", "match_rms_adamw", "rms_to_rms", "constant"]
        | None = None,
        ns_dtype: Literal["float32", "bfloat16"] = "float32",
        stacked: bool = False,
        inputs_first: bool = False,
        output_split: int | tuple[int, ...] = 1,
        output_interleave: int = 1,
        input_split: int = 1,
        scale_by_last_part: bool = False,
        extra_scale: float = 1.0,
        cautious_decay: bool = False,
        eps_added_to_norm: bool = False,
        bias_correction: bool = False,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class NAdam(Optimizer):
    """Adam with Nesterov momentum on a schedule."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule | None = 0.002,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0.0,
        momentum_decay: float = 0.004,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class NorMuon(Optimizer):
    """Muon in which every neuron takes steps of about one size."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule | None = 0.001,
        *,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] | tuple[tuple[float, float, float], ...] = (
            3.4445,
            -4.775,
            2.0315,
        ),
        eps: float = 1e-07,
        ns_steps: int = 5,
        adjust_lr_fn: Literal["original", "match_rms_adamw", "rms_to_rms", "constant"]
        | None = None,
        ns_dtype: Literal["float32", "bfloat16"] = "float32",
        stacked: bool = False,
        inputs_first: bool = False,
        output_split: int | tuple[int, ...] = 1,
        output_interleave: int = 1,
        input_split: int = 1,
        scale_by_last_part: bool = False,
        extra_scale: float = 1.0,
        cautious_decay: bool = False,
        eps_added_to_norm: bool = False,
        bias_correction: bool = False,
        beta2: float = 0.95,
        neuron_eps: float = 1e-10,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class Prodigy(Optimizer):
    """Adam scaled by d, a growing estimate of the distance to the solution."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule | None = 1.0,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-08,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = True,
        bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-06,
        d_coef: float = 1.0,
        growth_rate: float = inf,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class ProximalAdagrad(drop_ins.ProximalAdagrad):
    """`mindspore.nn.ProximalAdagrad` on polyopt's engines, with its arguments and checkpoint."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        accum: float = 0.1,
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule = 0.001,
        l1: float = 0.0,
        l2: float = 0.0,
        use_locking: bool = False,
        loss_scale: float = 1.0,
        weight_decay: float | Cell = 0.0,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class RAdam(Optimizer):
    """Adam with a built-in warm-up, which rectifies the variance of its step size."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule | None = 0.001,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class RMSProp(drop_ins.RMSProp):
    """`mindspore.nn.RMSProp` on polyopt's engines, with its arguments and checkpoint."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule = 0.1,
        decay: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-10,
        use_locking: bool = False,
        centered: bool = False,
        loss_scale: float = 1.0,
        weight_decay: float | Cell = 0.0,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class RMSprop(Optimizer):
    """RMSprop: each element's step is divided by the root mean square of its recent gradients."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule | None = 0.01,
        *,
        alpha: float = 0.99,
        eps: float = 1e-08,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        maximize: bool = False,
        eps_inside_root: bool = False,
        lr_in_momentum: bool = False,
        initial_accumulator_value: float = 0.0,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class Rprop(drop_ins.Rprop):
    """`mindspore.nn.Rprop` on polyopt's engines, with its arguments and checkpoint."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule = 0.1,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-06, 50.0),
        weight_decay: float | Cell = 0.0,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class ScheduleFreeAdamW(Optimizer):
    """AdamW in which averaging the iterates takes the place of a decaying learning rate."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule | None = 0.0025,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0.0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class ScheduleFreeSGD(Optimizer):
    """SGD in which averaging the iterates takes the place of a decaying learning rate."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule | None = 1.0,
        *,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class Shampoo(Optimizer):
    """Shampoo: Adagrad with a full matrix for each axis."""
    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Mapping[str, Any]],
        learning_rate: float | Tensor | Iterable[float] | LearningRateSchedule | None = 1.0,
        *,
        momentum: float = 0.0,
        eps: float = 0.0001,
        weight_decay: float = 0.0,
        precondition_frequency: int = 1,
        max_precondition_dim: int = 1200,
        **keywords: Unpack[_Keywords],
    ) -> None: ...
