"""What native classes get wrong on the CPU, and polyopt leaves out.

Each key names the conformance test that fails once the framework mends the bug.
"""

from typing import NamedTuple

from polyopt.dialects.catalogue import CLASSES


class Bug(NamedTuple):
    """A fault of some classes of one framework. With no class named, all of them have it."""

    classes: tuple[str, ...]
    fault: str
    remedy: str = ""  # what polyopt does, unless it simply computes the right thing


_WARNS = "`export` warns about such a run."

NATIVE_BUGS: dict[str, dict[str, Bug]] = {
    "torch": {
        "fused_strides": Bug(
            ("Adam",),
            "With `fused=True` it pairs the wrong elements when a parameter's strides differ from "
            "its gradient's.",
        ),
        "fused_versions": Bug(
            ("Adam",), "With `fused=True` it does not advance the parameters' version counters."
        ),
        "muon_momentum": Bug(
            ("Muon",),
            "With `nesterov=False` it normalizes the momentum of a bfloat16 parameter in place.",
        ),
        "sharded_adafactor": Bug(("Adafactor",), "It raises under FSDP2."),
        "rounded_on_loading": Bug(
            ("NAdam", "transformers.Adafactor"),
            "Loading rounds float32 state to a half-precision parameter's type.",
        ),
    },
    "paddle": {
        "rescale_grad": Bug(("Momentum",), "It ignores `rescale_grad`.", _WARNS),
        "tensor_betas": Bug(
            ("Adam", "AdamW"),
            "Betas given as tensors start their powers at 0.9 and 0.999, whatever their values.",
        ),
        "sparse_correction": Bug(
            ("Adam",), "With a sparse gradient, bias correction is one step ahead."
        ),
        "mixed_types": Bug(("Adam",), "A mix of float32 and float64 parameters raises."),
        "frozen_schedule": Bug(
            ("NAdam",), "In float32 the momentum schedule freezes after about 2,500 steps."
        ),
        "skipped_step": Bug(
            ("Adamax",), "A step skipped for overflow still advances the power of beta1."
        ),
        "bfloat16_masters": Bug(
            ("SGD", "Rprop"), "The master weights of bfloat16 parameters are never updated."
        ),
        "group_multiplier": Bug(("Rprop",), "It ignores a group's `learning_rate`."),
        "lone_scalar": Bug(("Rprop",), "A lone 0-d parameter raises."),
        "no_grad_set": Bug((), "In dynamic mode `minimize` ignores `no_grad_set`."),
        "sparse_clipping": Bug((), "`ClipGradByValue` fails on a sparse gradient."),
    },
    "mindspore": {
        "nesterov": Bug(("Momentum",), "`use_nesterov=True` gives plain momentum.", _WARNS),
        "two_epsilons": Bug(
            ("RMSProp",),
            "Unless `centered=True`, most elements get epsilon outside the square root, and the "
            "last few get it inside.",
            "Epsilon is inside, as documented. " + _WARNS,
        ),
        "negative_l1": Bug(
            ("FTRL",), "With `l1 > 0` it takes the sign of a negative linear term for +1.", _WARNS
        ),
        "nesterov_with_amsgrad": Bug(("Adam",), "`use_amsgrad=True` turns `use_nesterov` off."),
        "loss_scale": Bug(("AdaFactor",), "It ignores `loss_scale`.", _WARNS),
        "group_decay": Bug(("AdaFactor",), "It ignores a group's `weight_decay`."),
        "half_state": Bug(
            ("AdaFactor",),
            "Its state for a float16 parameter is float16, which underflows for small gradients.",
            "`Optimizer` keeps float32 state. The drop-in keeps the native type.",
        ),
        "centralization": Bug(
            ("AdamWeightDecay", "AdaFactor", "Adam"),
            "It ignores `grad_centralization` (`Adam` only with `use_offload=True`).",
        ),
        "update_slots": Bug(
            ("Adagrad",), "It ignores `update_slots=False`.", "The drop-in refuses that value."
        ),
        "repeated_rows": Bug(
            ("LazyAdam",),
            'A row repeated in a sparse gradient is summed only after `target = "CPU"`.',
        ),
        "amsgrad": Bug(("experimental.Adam",), "It ignores `amsgrad=True`.", _WARNS),
        "unsaved_scalars": Bug(
            ("experimental.NAdam", "experimental.ASGD"),
            "Its checkpoint lacks the scalar state, so a run resumes wrongly.",
            "Such a file is refused; `export` reads the live state.",
        ),
    },
}

# Classes whose step raises on the CPU.
NO_KERNEL = frozenset({"mindspore.Lamb"})

# Each class that has bugs, such as "mindspore.RMSProp", with a sentence for each.
BUGS: dict[str, list[str]] = {
    name: faults
    for name, native in CLASSES.items()
    if (
        faults := [
            bug.fault
            for bug in NATIVE_BUGS[native.framework].values()
            if native.dialect.name in bug.classes or not bug.classes
        ]
    )
}
