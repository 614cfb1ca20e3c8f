# Written by adapters/write_stubs.py, from paddle 3.3.1.
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import inf
from typing import Any, Literal, TypedDict

from paddle import Tensor
from paddle.nn import Layer
from paddle.nn.clip import GradientClipBase
from paddle.optimizer.lr import LRScheduler
from paddle.regularizer import WeightDecayRegularizer
from typing_extensions import Unpack

from polyopt_paddle import drop_ins
from polyopt_paddle.hooks import step_in_backward
from polyopt_paddle.model import muon_groups
from polyopt_paddle.muon import MuonWithAdamW
from polyopt_paddle.optimizer import Optimizer
from polyopt_paddle.recorder import record
from polyopt_paddle.rule_classes import optimizer_class
from polyopt_paddle.transfer import export, restore, resume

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
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Adan",
    "Lamb",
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
    "Shampoo",
    "export",
    "muon_groups",
    "optimizer_class",
    "record",
    "restore",
    "resume",
    "step_in_backward",
]

class _Keywords(TypedDict, total=False):
    model: Layer | None
    grad_clip: Any
    max_grad_norm: float | None
    master_weights: bool
    state_dtype: Literal["float32", "bfloat16", "int8"]
    rounding: Literal["nearest", "stochastic"] | None
    seed: int
    track_update_norm: bool
    engine: Literal["auto", "fused", "triton", "foreach", "eager"]
    threads: int | None
    process_group: Any
    replica_group: Any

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
        learning_rate: float | LRScheduler | None = 0.001,
        parameters: Iterable[Tensor] | Iterable[Mapping[str, Any]] | None = None,
        *,
        betas: tuple[float, float] = (0.9, 0.9999),
        eps: float = 1e-06,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        clip_exponent: float | None = 0.25,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        multi_precision: bool = False,
        name: str | None = None,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class ASGD(drop_ins.ASGD):
    """`paddle.optimizer.ASGD` on polyopt's engines, with the same arguments and state dict."""
    def __init__(
        self,
        learning_rate: float | Tensor | LRScheduler = 0.001,
        batch_num: int = 1,
        parameters: Sequence[Tensor] | Sequence[dict[str, Any]] | None = None,
        weight_decay: float | WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        multi_precision: bool = False,
        name: str | None = None,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class FTRL(Optimizer):
    """Follow the regularized leader."""
    def __init__(
        self,
        learning_rate: float | LRScheduler | None = 0.001,
        parameters: Iterable[Tensor] | Iterable[Mapping[str, Any]] | None = None,
        *,
        lr_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1: float = 0.0,
        l2: float = 0.0,
        weight_decay: float = 0.0,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        multi_precision: bool = False,
        name: str | None = None,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class LARS(Optimizer):
    """Momentum SGD in which each parameter's step is in proportion to its norm."""
    def __init__(
        self,
        learning_rate: float | LRScheduler | None = 1.0,
        parameters: Iterable[Tensor] | Iterable[Mapping[str, Any]] | None = None,
        *,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        trust_coefficient: float = 0.001,
        nesterov: bool = False,
        eps: float = 0.0,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        multi_precision: bool = False,
        name: str | None = None,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class MARS(Optimizer):
    """AdamW on a gradient whose variance is reduced by its change since the last step."""
    def __init__(
        self,
        learning_rate: float | LRScheduler | None = 0.003,
        parameters: Iterable[Tensor] | Iterable[Mapping[str, Any]] | None = None,
        *,
        betas: tuple[float, float] = (0.95, 0.99),
        eps: float = 1e-08,
        weight_decay: float = 0.0,
        gamma: float = 0.025,
        optimize_1d: bool = False,
        betas_1d: tuple[float, float] = (0.9, 0.95),
        lr_1d_factor: float = 1.0,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        multi_precision: bool = False,
        name: str | None = None,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class SAG(Optimizer):
    """Stochastic average gradient: descends along the mean of the last `batches` gradients."""
    def __init__(
        self,
        learning_rate: float | LRScheduler | None = 0.001,
        parameters: Iterable[Tensor] | Iterable[Mapping[str, Any]] | None = None,
        *,
        batches: int = 1,
        weight_decay: float = 0.0,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        multi_precision: bool = False,
        name: str | None = None,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class SGD(drop_ins.SGD):
    """`paddle.optimizer.SGD` on polyopt's engines, with the same arguments and state dict."""
    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        parameters: Sequence[Tensor] | Sequence[dict[str, Any]] | None = None,
        weight_decay: float | WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        multi_precision: bool = False,
        name: str | None = None,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class SOAP(Optimizer):
    """Adam in the eigenbasis of Shampoo's statistics."""
    def __init__(
        self,
        learning_rate: float | LRScheduler | None = 0.003,
        parameters: Iterable[Tensor] | Iterable[Mapping[str, Any]] | None = None,
        *,
        betas: tuple[float, float] = (0.95, 0.95),
        shampoo_beta: float | None = None,
        eps: float = 1e-08,
        weight_decay: float = 0.01,
        precondition_frequency: int = 10,
        max_precondition_dim: int = 10000,
        precondition_1d: bool = False,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        multi_precision: bool = False,
        name: str | None = None,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class AdEMAMix(Optimizer):
    """AdamW with a second, much slower gradient average."""
    def __init__(
        self,
        learning_rate: float | LRScheduler | None = 0.001,
        parameters: Iterable[Tensor] | Iterable[Mapping[str, Any]] | None = None,
        *,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 2.0,
        beta3_warmup: int | None = None,
        alpha_warmup: int | None = None,
        eps: float = 1e-08,
        weight_decay: float = 0.0,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        multi_precision: bool = False,
        name: str | None = None,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class AdaBelief(Optimizer):
    """Adam with the gradient's spread about its average in place of its square."""
    def __init__(
        self,
        learning_rate: float | LRScheduler | None = 0.001,
        parameters: Iterable[Tensor] | Iterable[Mapping[str, Any]] | None = None,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-16,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = True,
        rectify: bool = True,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        multi_precision: bool = False,
        name: str | None = None,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class Adadelta(drop_ins.Adadelta):
    """`paddle.optimizer.Adadelta` on polyopt's engines, with the same arguments and state dict."""
    def __init__(
        self,
        learning_rate: float | Tensor | LRScheduler = 0.001,
        epsilon: float = 1e-06,
        rho: float = 0.95,
        parameters: Sequence[Tensor] | Sequence[dict[str, Any]] | None = None,
        weight_decay: float | WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class Adafactor(Optimizer):
    """Adam-like steps from factored second moments, which take almost no memory."""
    def __init__(
        self,
        learning_rate: float | LRScheduler | None = 0.01,
        parameters: Iterable[Tensor] | Iterable[Mapping[str, Any]] | None = None,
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
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        multi_precision: bool = False,
        name: str | None = None,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class Adagrad(drop_ins.Adagrad):
    """`paddle.optimizer.Adagrad` on polyopt's engines, with the same arguments and state dict."""
    def __init__(
        self,
        learning_rate: float | Tensor,
        epsilon: float = 1e-06,
        parameters: Sequence[Tensor] | Sequence[dict[str, Any]] | None = None,
        weight_decay: float | WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
        initial_accumulator_value: float = 0.0,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class Adam(drop_ins.Adam):
    """`paddle.optimizer.Adam` on polyopt's engines, with the same arguments and state dict."""
    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        beta1: float | Tensor = 0.9,
        beta2: float | Tensor = 0.999,
        epsilon: float | Tensor = 1e-08,
        parameters: Sequence[Tensor] | Sequence[dict[str, Any]] | None = None,
        weight_decay: float | WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        lazy_mode: bool = False,
        multi_precision: bool = False,
        use_multi_tensor: bool = False,
        amsgrad: bool = False,
        name: str | None = None,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class AdamW(drop_ins.AdamW):
    """`paddle.optimizer.AdamW` on polyopt's engines, with the same arguments and state dict."""
    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        beta1: float | Tensor = 0.9,
        beta2: float | Tensor = 0.999,
        epsilon: float | Tensor = 1e-08,
        parameters: Sequence[Tensor] | Sequence[dict[str, Any]] | None = None,
        weight_decay: float | Tensor = 0.01,
        use_lowprecision_moment: bool = False,
        lr_ratio: Callable[[Tensor], float] | None = None,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        grad_clip: GradientClipBase | None = None,
        lazy_mode: bool = False,
        multi_precision: bool = False,
        amsgrad: bool = False,
        name: str | None = None,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class Adamax(drop_ins.Adamax):
    """`paddle.optimizer.Adamax` on polyopt's engines, with the same arguments and state dict."""
    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        beta1: float | Tensor = 0.9,
        beta2: float | Tensor = 0.999,
        epsilon: float | Tensor = 1e-08,
        parameters: Sequence[Tensor] | Sequence[dict[str, Any]] | None = None,
        weight_decay: float | WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class Adan(Optimizer):
    """Adaptive Nesterov momentum, which looks ahead by the change in the gradient."""
    def __init__(
        self,
        learning_rate: float | LRScheduler | None = 0.001,
        parameters: Iterable[Tensor] | Iterable[Mapping[str, Any]] | None = None,
        *,
        betas: tuple[float, float, float] = (0.98, 0.92, 0.99),
        eps: float = 1e-08,
        weight_decay: float = 0.0,
        no_prox: bool = False,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        multi_precision: bool = False,
        name: str | None = None,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class Lamb(drop_ins.Lamb):
    """`paddle.optimizer.Lamb` on polyopt's engines, with the same arguments and state dict."""
    def __init__(
        self,
        learning_rate: float | Tensor = 0.001,
        lamb_weight_decay: float = 0.01,
        beta1: float | Tensor = 0.9,
        beta2: float | Tensor = 0.999,
        epsilon: float | Tensor = 1e-06,
        parameters: Sequence[Tensor] | Sequence[dict[str, Any]] | None = None,
        grad_clip: GradientClipBase | None = None,
        exclude_from_weight_decay_fn: Callable[[Tensor], bool] | None = None,
        multi_precision: bool = False,
        always_adapt: bool = False,
        name: str | None = None,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class Lion(Optimizer):
    """Lion: steps of one size, along the sign of a gradient average."""
    def __init__(
        self,
        learning_rate: float | LRScheduler | None = 0.0001,
        parameters: Iterable[Tensor] | Iterable[Mapping[str, Any]] | None = None,
        *,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        cautious: bool = False,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        multi_precision: bool = False,
        name: str | None = None,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class Momentum(drop_ins.Momentum):
    """`paddle.optimizer.Momentum` on polyopt's engines, with the same arguments and state dict."""
    def __init__(
        self,
        learning_rate: float | Tensor | LRScheduler = 0.001,
        momentum: float = 0.9,
        parameters: Sequence[Tensor] | Sequence[dict[str, Any]] | None = None,
        use_nesterov: bool = False,
        weight_decay: float | WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        multi_precision: bool = False,
        rescale_grad: float = 1.0,
        use_multi_tensor: bool = False,
        name: str | None = None,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class Muon(Optimizer):
    """Muon: momentum, made nearly orthogonal by a Newton-Schulz iteration."""
    def __init__(
        self,
        learning_rate: float | LRScheduler | None = 0.001,
        parameters: Iterable[Tensor] | Iterable[Mapping[str, Any]] | None = None,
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
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        multi_precision: bool = False,
        name: str | None = None,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class NAdam(drop_ins.NAdam):
    """`paddle.optimizer.NAdam` on polyopt's engines, with the same arguments and state dict."""
    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.002,
        beta1: float | Tensor = 0.9,
        beta2: float | Tensor = 0.999,
        epsilon: float = 1e-08,
        momentum_decay: float = 0.004,
        parameters: Sequence[Tensor] | Sequence[dict[str, Any]] | None = None,
        weight_decay: float | Tensor | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class NorMuon(Optimizer):
    """Muon in which every neuron takes steps of about one size."""
    def __init__(
        self,
        learning_rate: float | LRScheduler | None = 0.001,
        parameters: Iterable[Tensor] | Iterable[Mapping[str, Any]] | None = None,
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
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        multi_precision: bool = False,
        name: str | None = None,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class Prodigy(Optimizer):
    """Adam scaled by d, a growing estimate of the distance to the solution."""
    def __init__(
        self,
        learning_rate: float | LRScheduler | None = 1.0,
        parameters: Iterable[Tensor] | Iterable[Mapping[str, Any]] | None = None,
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
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        multi_precision: bool = False,
        name: str | None = None,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class ProximalAdagrad(Optimizer):
    """Adagrad with a proximal step for L1 and L2 penalties."""
    def __init__(
        self,
        learning_rate: float | LRScheduler | None = 0.001,
        parameters: Iterable[Tensor] | Iterable[Mapping[str, Any]] | None = None,
        *,
        initial_accumulator_value: float = 0.1,
        l1: float = 0.0,
        l2: float = 0.0,
        weight_decay: float = 0.0,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        multi_precision: bool = False,
        name: str | None = None,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class RAdam(drop_ins.RAdam):
    """`paddle.optimizer.RAdam` on polyopt's engines, with the same arguments and state dict."""
    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        beta1: float | Tensor = 0.9,
        beta2: float | Tensor = 0.999,
        epsilon: float = 1e-08,
        parameters: Sequence[Tensor] | Sequence[dict[str, Any]] | None = None,
        weight_decay: float | Tensor | WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class RMSProp(drop_ins.RMSProp):
    """`paddle.optimizer.RMSProp` on polyopt's engines, with the same arguments and state dict."""
    def __init__(
        self,
        learning_rate: float | LRScheduler,
        rho: float = 0.95,
        epsilon: float = 1e-06,
        momentum: float = 0.0,
        centered: bool = False,
        parameters: Sequence[Tensor] | Sequence[dict[str, Any]] | None = None,
        weight_decay: float | WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class RMSprop(Optimizer):
    """RMSprop: each element's step is divided by the root mean square of its recent gradients."""
    def __init__(
        self,
        learning_rate: float | LRScheduler | None = 0.01,
        parameters: Iterable[Tensor] | Iterable[Mapping[str, Any]] | None = None,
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
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        multi_precision: bool = False,
        name: str | None = None,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class Rprop(drop_ins.Rprop):
    """`paddle.optimizer.Rprop` on polyopt's engines, with the same arguments and state dict."""
    def __init__(
        self,
        learning_rate: float | Tensor | LRScheduler = 0.001,
        learning_rate_range: tuple[float, float] = (1e-05, 50),
        parameters: Sequence[Tensor] | Sequence[dict[str, Any]] | None = None,
        etas: tuple[float, float] = (0.5, 1.2),
        grad_clip: GradientClipBase | None = None,
        multi_precision: bool = False,
        name: str | None = None,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class ScheduleFreeAdamW(Optimizer):
    """AdamW in which averaging the iterates takes the place of a decaying learning rate."""
    def __init__(
        self,
        learning_rate: float | LRScheduler | None = 0.0025,
        parameters: Iterable[Tensor] | Iterable[Mapping[str, Any]] | None = None,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0.0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        multi_precision: bool = False,
        name: str | None = None,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class ScheduleFreeSGD(Optimizer):
    """SGD in which averaging the iterates takes the place of a decaying learning rate."""
    def __init__(
        self,
        learning_rate: float | LRScheduler | None = 1.0,
        parameters: Iterable[Tensor] | Iterable[Mapping[str, Any]] | None = None,
        *,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        multi_precision: bool = False,
        name: str | None = None,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class Shampoo(Optimizer):
    """Shampoo: Adagrad with a full matrix for each axis."""
    def __init__(
        self,
        learning_rate: float | LRScheduler | None = 1.0,
        parameters: Iterable[Tensor] | Iterable[Mapping[str, Any]] | None = None,
        *,
        momentum: float = 0.0,
        eps: float = 0.0001,
        weight_decay: float = 0.0,
        precondition_frequency: int = 1,
        max_precondition_dim: int = 1200,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        multi_precision: bool = False,
        name: str | None = None,
        **keywords: Unpack[_Keywords],
    ) -> None: ...
