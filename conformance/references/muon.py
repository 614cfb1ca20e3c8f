"""Muon and NorMuon from three packages, each run on the separate (out, in) matrices of a tensor."""

import contextlib
import functools
import sys
from unittest import mock

import numpy as np
import pytorch_optimizer
import torch

import polyopt
from conformance.cases import muon_source
from conformance.references import timm


def _outputs(rule, count):
    """Return the numbers of each part's outputs."""
    split = rule.output_split
    sizes = np.array(split if isinstance(split, tuple) else [1] * split)
    run = np.repeat(range(len(sizes)), sizes * count // (sizes.sum() * rule.output_interleave))
    return [np.flatnonzero(np.tile(run, rule.output_interleave) == at) for at in range(len(sizes))]


def places(rule, shape):
    """Return each separate matrix, as the places of its elements in the flattened tensor."""
    whole = np.arange(np.prod(shape)).reshape(-1, *shape[-2:])
    whole = whole if rule.stacked else whole.reshape(1, shape[0], -1)
    return [
        torch.from_numpy(part.copy())
        for matrix in (whole.swapaxes(1, 2) if rule.inputs_first else whole)
        for rows in _outputs(rule, len(matrix))
        for part in np.split(matrix[rows], rule.input_split, axis=1)
    ]


def package_optimizer(rule, params):
    """Return the package's optimizer, for matrices. Cautious decay is left to the caller."""
    names = "lr", "momentum", "nesterov", "ns_steps"
    options = {name: getattr(rule, name) for name in names}
    options["weight_decay"] = 0.0 if rule.cautious_decay else rule.weight_decay
    if isinstance(rule, polyopt.NorMuon):
        options |= {"beta2": rule.beta2, "eps": rule.neuron_eps, "ns_coeffs": rule.table}
        options["foreach"] = False
        options["use_adjusted_lr"] = rule.adjust_lr_fn == "match_rms_adamw"
        return pytorch_optimizer.NorMuon([{"params": params, "use_muon": True}], **options)
    options |= {"eps": rule.eps, "adjust_lr_fn": rule.adjust_lr_fn}
    if muon_source(rule) == "torch.optim":
        return torch.optim.Muon(params, ns_coefficients=rule.ns_coefficients, **options)
    options["adjust_lr_fn"] = None if rule.adjust_lr_fn == "constant" else rule.adjust_lr_fn
    return timm.optimizer_class("muon", "Muon")(params, ns_coefficients=rule.table, **options)


@contextlib.contextmanager
def iterating_in(dtype):
    """Keep the packages from iterating in bfloat16, which would hide a small mistake."""
    functions = {
        timm.optimizer_class("muon", "Muon"): "zeropower_via_newtonschulz",
        pytorch_optimizer.NorMuon: "zero_power_via_newton_schulz_5",
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone))
        for cls, name in functions.items():
            module = sys.modules[cls.__module__]
            wide = functools.partial(getattr(module, name), dtype=dtype)
            stack.enter_context(mock.patch.object(module, name, wide))
        yield


class ByMatrix(torch.optim.Optimizer):
    """Copies each separate matrix out of its tensor, has the package step it, and copies back."""

    def __init__(self, rule, params):
        super().__init__(params, {"lr": rule.lr})
        self._rule = rule
        self._parts = [(x, at, x.detach().take(at)) for x in params for at in places(rule, x.shape)]
        self._inner = package_optimizer(rule, [matrix for *_, matrix in self._parts])

    @torch.no_grad()
    def step(self):
        lr = self._inner.param_groups[0]["lr"] = self.param_groups[0]["lr"]
        for param, at, matrix in self._parts:
            matrix.copy_(param.take(at)).grad = param.grad.take(at)
        self._inner.step()
        for param, at, matrix in self._parts:
            old = param.take(at)
            if self._rule.scale_by_last_part:  # The case has "match_rms_adamw", and no decay.
                last = places(self._rule, param.shape)[-1]
                matrix = old.lerp(matrix, (max(last.shape) / max(at.shape)) ** 0.5)
            if self._rule.cautious_decay:  # as in the paper, and in Microsoft's dion
                matrix -= lr * self._rule.weight_decay * old * ((old - matrix) * old >= 0)
            param.put_(at, matrix)
        for param in self.param_groups[0]["params"]:
            own = [self._inner.state[matrix] for x, _, matrix in self._parts if x is param]
            for key, shape in self._state_shapes(param).items():
                whole = self.state[param][key] = param.new_empty(shape)
                for at, state in zip(places(self._rule, shape), own, strict=True):
                    whole.put_(at, state[key])

    def _state_shapes(self, param):
        rule, shapes = self._rule, {"momentum_buffer": param.shape}
        if isinstance(rule, polyopt.NorMuon):
            shape = list(param.shape if rule.stacked else param.flatten(1).shape)
            shape[-2 if rule.inputs_first else -1] = rule.input_split
            shapes["second_momentum_buffer"] = shape
        return shapes
