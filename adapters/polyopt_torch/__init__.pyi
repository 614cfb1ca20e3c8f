# Written by adapters/write_stubs.py, from torch 2.13.0.
from collections.abc import Iterable
from math import inf
from typing import Any, Literal, TypedDict

from torch import Tensor
from torch.distributed import ProcessGroup
from typing_extensions import Unpack

from polyopt_torch import drop_ins, transformers
from polyopt_torch import private as private
from polyopt_torch.hooks import step_in_backward
from polyopt_torch.model import muon_groups
from polyopt_torch.muon import MuonWithAdamW
from polyopt_torch.optimizer import Optimizer
from polyopt_torch.recorder import record
from polyopt_torch.rule_classes import optimizer_class
from polyopt_torch.transfer import export, restore, resume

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
    "Muon",
    "MuonWithAdamW",
    "NAdam",
    "NorMuon",
    "Optimizer",
    "Prodigy",
    "ProximalAdagrad",
    "RAdam",
    "RMSprop",
    "Rprop",
    "ScheduleFreeAdamW",
    "ScheduleFreeSGD",
    "Shampoo",
    "SparseAdam",
    "export",
    "muon_groups",
    "optimizer_class",
    "record",
    "restore",
    "resume",
    "step_in_backward",
    "transformers",
]

class _Keywords(TypedDict, total=False):
    max_grad_norm: float | None
    master_weights: bool
    state_dtype: Literal["float32", "bfloat16", "int8"]
    rounding: Literal["nearest", "stochastic"] | None
    seed: int
    track_update_norm: bool
    engine: Literal["auto", "fused", "triton", "foreach", "eager"]
    threads: int | None
    capturable: bool
    process_group: ProcessGroup | None
    replica_group: ProcessGroup | None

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
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor | None = 0.001,
        *,
        betas: tuple[float, float] = (0.9, 0.9999),
        eps: float = 1e-06,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        clip_exponent: float | None = 0.25,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class ASGD(drop_ins.ASGD):
    """`torch.optim.ASGD` on polyopt's engines."""
    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.01,
        lambd: float = 0.0001,
        alpha: float = 0.75,
        t0: float = 1000000.0,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class FTRL(Optimizer):
    """Follow the regularized leader."""
    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor | None = 0.001,
        *,
        lr_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1: float = 0.0,
        l2: float = 0.0,
        weight_decay: float = 0.0,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class LARS(Optimizer):
    """Momentum SGD in which each parameter's step is in proportion to its norm."""
    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor | None = 1.0,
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
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor | None = 0.003,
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
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor | None = 0.001,
        *,
        batches: int = 1,
        weight_decay: float = 0.0,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class SGD(drop_ins.SGD):
    """`torch.optim.SGD` on polyopt's engines."""
    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.001,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class SOAP(Optimizer):
    """Adam in the eigenbasis of Shampoo's statistics."""
    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor | None = 0.003,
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
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor | None = 0.001,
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
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor | None = 0.001,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-16,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = True,
        rectify: bool = True,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class Adadelta(drop_ins.Adadelta):
    """`torch.optim.Adadelta` on polyopt's engines."""
    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-06,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class Adafactor(drop_ins.Adafactor):
    """`torch.optim.Adafactor` on polyopt's engines."""
    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.01,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 0.001),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class Adagrad(drop_ins.Adagrad):
    """`torch.optim.Adagrad` on polyopt's engines."""
    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.01,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class Adam(drop_ins.Adam):
    """`torch.optim.Adam` on polyopt's engines."""
    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class AdamW(drop_ins.AdamW):
    """`torch.optim.AdamW` on polyopt's engines."""
    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class Adamax(drop_ins.Adamax):
    """`torch.optim.Adamax` on polyopt's engines."""
    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.002,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class Adan(Optimizer):
    """Adaptive Nesterov momentum, which looks ahead by the change in the gradient."""
    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor | None = 0.001,
        *,
        betas: tuple[float, float, float] = (0.98, 0.92, 0.99),
        eps: float = 1e-08,
        weight_decay: float = 0.0,
        no_prox: bool = False,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class Lamb(Optimizer):
    """Adam with each tensor's step scaled to its own norm."""
    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor | None = 0.001,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-06,
        weight_decay: float = 0.01,
        always_adapt: bool = False,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class Lion(Optimizer):
    """Lion: steps of one size, along the sign of a gradient average."""
    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor | None = 0.0001,
        *,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        cautious: bool = False,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class Muon(drop_ins.Muon):
    """`torch.optim.Muon` on polyopt's engines."""
    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float = 0.001,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-07,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class NAdam(drop_ins.NAdam):
    """`torch.optim.NAdam` on polyopt's engines."""
    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.002,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0,
        momentum_decay: float = 0.004,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class NorMuon(Optimizer):
    """Muon in which every neuron takes steps of about one size."""
    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor | None = 0.001,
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
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor | None = 1.0,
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

class ProximalAdagrad(Optimizer):
    """Adagrad with a proximal step for L1 and L2 penalties."""
    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor | None = 0.001,
        *,
        initial_accumulator_value: float = 0.1,
        l1: float = 0.0,
        l2: float = 0.0,
        weight_decay: float = 0.0,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class RAdam(drop_ins.RAdam):
    """`torch.optim.RAdam` on polyopt's engines."""
    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class RMSprop(drop_ins.RMSprop):
    """`torch.optim.RMSprop` on polyopt's engines."""
    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-08,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class Rprop(drop_ins.Rprop):
    """`torch.optim.Rprop` on polyopt's engines."""
    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.01,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-06, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...

class ScheduleFreeAdamW(Optimizer):
    """AdamW in which averaging the iterates takes the place of a decaying learning rate."""
    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor | None = 0.0025,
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
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor | None = 1.0,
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
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor | None = 1.0,
        *,
        momentum: float = 0.0,
        eps: float = 0.0001,
        weight_decay: float = 0.0,
        precondition_frequency: int = 1,
        max_precondition_dim: int = 1200,
        **keywords: Unpack[_Keywords],
    ) -> None: ...

class SparseAdam(drop_ins.SparseAdam):
    """`torch.optim.SparseAdam` on polyopt's engines."""
    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-08,
        maximize: bool = False,
        **keywords: Unpack[_DropInKeywords],
    ) -> None: ...
