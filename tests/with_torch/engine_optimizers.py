"""The optimizers that are tried under the sharding engines. Each is made from groups."""

import dataclasses
import functools

import torch

import polyopt
import polyopt_torch
import problems


@dataclasses.dataclass(frozen=True, kw_only=True)
class FromTheWhole(polyopt.Rule):
    """Its update is elementwise, but its first state is not, and its scalar follows the shape."""

    lr: float = 0.1

    def init(self, xp, param):
        size = xp.ones_like(param) * xp.sqrt(xp.mean(param * param))
        return {"size": size, "factor": 1.0 + param.ndim}

    def update(self, xp, param, grad, state, step):
        new = param - self.lr * state["factor"] * state["size"] * grad
        return new, state | {"factor": state["factor"] * 0.9}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ByLargestRows(polyopt.Rule):
    """Its shared state sums terms that no piece could compute."""

    lr: float = 0.02

    def init_shared(self):
        return {"total": 0.0}

    def shared_terms(self, xp, param, grad, state, step):
        return {"largest": xp.max(xp.abs(grad), axis=-1)}

    def update_shared(self, shared, sums, step):
        return {"total": shared["total"] + sums["largest"]}

    def update(self, xp, param, grad, state, step):
        return param - 50 * self.lr / (1 + state["total"]) * grad, state


torch.serialization.add_safe_globals([ByLargestRows])  # ZeroRedundancyOptimizer saves the rule.


def general(rule, **settings):
    """Like a trainer, keep vectors in a group of their own."""
    return lambda groups: polyopt_torch.Optimizer(groups, rule, **settings)


def chosen(cls, **keywords):
    """ZeroRedundancyOptimizer takes the class and the keywords apart again."""
    return functools.partial(cls, **keywords)


def muon(**settings):
    def make(groups):
        matrices, vectors = groups
        groups = [vectors | {"rule": polyopt.AdamW(lr=0.01)}, matrices]
        return polyopt_torch.Optimizer(groups, polyopt.Muon(lr=0.02), **settings)

    return make


def split_normuon(groups):
    """The third and fourth matrices have 128 outputs."""
    matrices, vectors = groups
    params = list(matrices["params"])
    groups = [
        vectors | {"rule": polyopt.AdamW(lr=0.01)},
        matrices | {"params": params[:2] + params[4:]},
        matrices | {"params": params[2:4], "output_split": (2, 1, 1), "output_interleave": 2},
    ]
    return polyopt_torch.Optimizer(groups, polyopt.NorMuon(lr=0.02))


def clipped_drop_in(groups):
    optimizer = polyopt_torch.SGD(groups, lr=0.1, momentum=0.9)
    optimizer.max_grad_norm = 0.05
    return optimizer


class Chain(torch.optim.Optimizer):
    """Shows several optimizers as one, as scripts do with Muon and AdamW."""

    def __init__(self, *optimizers):
        self.optimizers = optimizers
        super().__init__([group for each in optimizers for group in each.param_groups], {})

    def step(self):
        for each in self.optimizers:
            each.step()

    def eval(self):
        for each in self.optimizers:
            each.eval()


def chain(**settings):
    def make(groups):
        first = polyopt_torch.Optimizer(groups[:1], polyopt.Muon(lr=0.02), **settings)
        return Chain(first, OPTIMIZERS["schedule-free"](groups[1:]))

    return make


ADAMW = polyopt.AdamW(lr=0.01, eps=1e-4)
OPTIMIZERS = {
    "AdamW drop-in": lambda groups: polyopt_torch.AdamW(groups, lr=0.01),
    "clipped drop-in": clipped_drop_in,
    "Adafactor drop-in": lambda groups: polyopt_torch.Adafactor(groups, lr=0.05),
    "int8 drop-in": chosen(polyopt_torch.AdamW, lr=0.01, eps=1e-4, state_dtype="int8", seed=3),
    "masters drop-in": chosen(
        polyopt_torch.SGD, lr=0.1, momentum=0.9, master_weights=True, max_grad_norm=0.05
    ),
    "Lamb class": chosen(polyopt_torch.Lamb, lr=0.02, betas=(0.8, 0.9), max_grad_norm=0.05),
    "Muon": muon(),
    "clipped Muon": muon(max_grad_norm=0.05),
    "int8 Muon": muon(state_dtype="int8"),
    "MuonWithAdamW": lambda groups: polyopt_torch.MuonWithAdamW(groups, lr=0.01),
    "split NorMuon": split_normuon,
    "Lamb": general(polyopt.Lamb(lr=0.02)),
    "cautious": general(polyopt.AdamW(lr=0.01, cautious=True)),
    "MARS": general(polyopt.MARS(lr=0.01)),
    "Prodigy": general(polyopt.Prodigy(d0=1e-3)),
    "clipped Prodigy": general(polyopt.Prodigy(d0=1e-3), max_grad_norm=0.05),
    "SOAP": general(polyopt.SOAP(lr=0.01, precondition_frequency=2)),
    "Shampoo": general(polyopt.Shampoo(lr=0.1, eps=0.1)),
    "schedule-free": general(polyopt.ScheduleFreeAdamW(lr=0.01)),
    "int8": general(ADAMW, state_dtype="int8"),
    "int8 foreach": general(ADAMW, state_dtype="int8", engine="foreach"),
    "bfloat16 state": general(ADAMW, state_dtype="bfloat16"),
    "bfloat16 state foreach": general(ADAMW, state_dtype="bfloat16", engine="foreach"),
    "bfloat16 state eager": general(ADAMW, state_dtype="bfloat16", engine="eager"),
    "Lamb foreach": general(polyopt.Lamb(lr=0.02), engine="foreach"),
    "rows": general(problems.RowNormalized()),
    "from the whole": general(FromTheWhole()),
    "largest rows": general(ByLargestRows()),
}
