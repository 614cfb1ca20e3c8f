"""The tricks that no interface of torch's supports. Suspect these first after an upgrade.

They look at the call stack and wrap torch's functions, and others use the kit's `instances_of`.
Each finds out something that would otherwise give a wrong result without an error.
"""

import functools
import sys
import traceback
from collections.abc import Container
from typing import Any, NoReturn

import torch

from polyopt import Rule
from polyopt.adapter import backward_step_error, calling_objects, check_not_clipped_late
from polyopt_torch import private

# The call stack


def reading_function() -> str:
    """Return the name of the function that is reading the property which calls this."""
    if torch.compiler.is_compiling():  # Dynamo cannot trace a look at the stack.
        return ""
    return private.get_frame(2).f_code.co_name


def refuse_replacement(optimizer: torch.optim.Optimizer, reader: str) -> None:
    """Raise if the function that reads an optimizer's groups is going to drop the optimizer."""
    if reader == private.ACCELERATE_REPLACER:
        raise ValueError(
            f"With CPU offload, Accelerate would replace this {type(optimizer).__name__} with an "
            "optimizer of DeepSpeed's that keeps only its lr and weight_decay. Set "
            '"zero_force_ds_cpu_optimizer": false in DeepSpeed\'s configuration.'
        )
    if reader == private.DEEPSPEED_REPLACER and isinstance(optimizer, torch.optim.Adagrad):
        raise ValueError(
            "DeepSpeed's ZeRO would replace this Adagrad with torch's own, which has none of "
            "polyopt's keywords. Use polyopt_torch.Optimizer(params, 'adagrad', ...) instead."
        )


def check_trainers_lr(optimizer: torch.optim.Optimizer) -> None:
    """Raise if Hugging Face's Trainer is building an optimizer without the user's learning rate.

    It gives a class of the user's choice only the user's own keywords, so the default would apply.
    """
    for _, trainer in calling_objects(("transformers.trainer",)):
        choice: Any = getattr(trainer, "optimizer_cls_and_kwargs", None) or (None, {})
        cls, keywords = choice
        if cls is not type(optimizer) or "lr" in keywords or trainer.optimizer is not None:
            continue
        asked, default = trainer.args.learning_rate, optimizer.defaults["lr"]
        # A rule that was built by hand may state its default, and the Trainer's be unused.
        if isinstance(keywords.get("rule"), Rule) and asked == type(trainer.args).learning_rate:
            continue
        if default not in (None, asked):
            raise ValueError(
                f"The Trainer has learning_rate={asked}, but does not pass it to {cls.__name__}, "
                f"which would run at its default of {default}. Add 'lr': args.learning_rate, or "
                "the one that you want, to the dictionary in optimizer_cls_and_kwargs."
            )


def calling_optimizers(optimizer: torch.optim.Optimizer) -> list[torch.optim.Optimizer]:
    """Return the wrappers that are building an optimizer. Nothing else tells it of them."""
    frames = (frame for frame, _ in traceback.walk_stack(private.get_frame()))
    owners: list[Any] = [x.f_locals.get("self") for x in frames if x.f_code.co_name == "__init__"]
    return [
        each
        for each in owners
        if issubclass(type(each), torch.optim.Optimizer)
        and each is not optimizer
        and "defaults" in vars(each)
    ]


def is_called_from(modules: Container[str]) -> bool:
    return bool(calling_objects(modules))


# Wrappers around torch's functions


@functools.cache
def without_data(cls: type[torch.Tensor]) -> type[torch.Tensor]:
    """Return a class whose `.data` raises. A write through that would leave no other trace."""

    def refuse(grad: torch.Tensor, *value: object) -> NoReturn:
        raise backward_step_error("the loop reaches for their `.data`, and would miss most")

    attributes = {"data": property(refuse, refuse), "__torch_function__": private.no_torch_function}
    return type(cls.__name__, (cls,), attributes)


@functools.cache
def _check_clipping_in(owner: Any, name: str, place: int) -> None:
    """Give a function that clips, whose argument at `place` has the parameters, a check."""
    clip = getattr(owner, name)

    @functools.wraps(clip)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        first, rest = arguments[:place], arguments[place:]
        given = rest[0] if rest else keywords.pop("parameters")
        params = [given] if isinstance(given, torch.Tensor) else list(given)
        check_not_clipped_late(params, lambda param: param.grad is not None)
        return clip(*first, params, *rest[1:], **keywords)

    setattr(owner, name, checked)


def refuse_late_clipping() -> None:
    """Make the functions that clip by norm raise once `step_in_backward` has freed the gradients.

    They pass over parameters without gradients, and have no hook. The wrappers stay for good.
    """
    _check_clipping_in(*private.SCALING_OF_CLIP_GRAD_NORM, 0)
    _check_clipping_in(torch.nn.utils, "clip_grads_with_norm_", 0)
    if library := sys.modules.get("accelerate"):
        _check_clipping_in(library.Accelerator, "clip_grad_norm_", 1)
