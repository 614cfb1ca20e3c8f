"""`polyopt_mindspore`: its `Optimizer` and its drop-ins, outside and inside graphs."""

import contextlib

import mindspore
import numpy as np
from common import (
    ENGINES,
    KINDS,
    LAYERS,
    RULES,
    Cases,
    Run,
    add_rules,
    checkpoint_file,
    factor,
    gradients,
    grouped,
    plain,
    rows_of,
    rule_of,
    values,
)
from mindspore import Tensor, nn

import polyopt
import polyopt_mindspore

with contextlib.suppress(SystemError):  # Under NumPy 2, the first operation raises.
    Tensor([1.0]) * 2.0

_DECAY = {"weight_decay": 0.05}
DROP_INS = {
    "SGD": _DECAY | {"momentum": 0.9, "dampening": 0.1},
    "Momentum": {"momentum": 0.9, "loss_scale": 3.0},
    "Adagrad": _DECAY,
    "Adadelta": {},
    "Adam": _DECAY,
    "LazyAdam": {"use_nesterov": True},
    "AdamWeightDecay": _DECAY,
    "AdaMax": {},
    "RMSProp": {"momentum": 0.5, "centered": True},
    "Lamb": _DECAY,
    "AdaFactor": {"relative_step": False},
    "FTRL": {"l2": 0.1, "learning_rate": 0.01},
    "ASGD": {"t0": 2.0},
    "Rprop": {},
    "ProximalAdagrad": {"l1": 0.01},
}
RATES = [0.01 * factor(step) for step in range(12)]


@plain.register
def _(value: Tensor):
    wide = value.astype(mindspore.float32) if value.dtype == mindspore.bfloat16 else value
    return str(value.dtype), wide.asnumpy()


def tensor(array, dtype):
    return Tensor(array).astype(dtype)


def build_model(dtype="float32"):
    layers = [nn.Dense(*x, weight_init="zeros", bias_init="zeros") for x in LAYERS]
    model = nn.SequentialCell(layers)
    for at, param in enumerate(model.trainable_params()):
        param.set_data(Tensor(values(param.shape, 0, at)))
        if dtype != "float32":
            param.set_dtype(getattr(mindspore, dtype))
    return model


class MindSporeRun(Run):
    """`name` is a rule's, or with the engine "drop-in" or "native" a class's."""

    def __init__(self, name, engine, dtype="float32", sparse="", graph=False, **options):
        self.model, self.sparse = build_model(dtype), sparse
        params = self.model.trainable_params()
        self.gaps = not graph and engine not in ("drop-in", "native")
        if engine in ("drop-in", "native"):
            home = polyopt_mindspore if engine == "drop-in" else nn
            limit = options.pop("max_grad_norm", None)
            if options.pop("groups", False):
                params = [{"params": params[:3]}, {"params": params[3:], "lr": 0.1} | _DECAY]
            options = {"learning_rate": RATES} | DROP_INS[name] | options
            self.optimizer = getattr(home, name)(params, **options)
            if limit:
                self.optimizer.max_grad_norm = limit
        else:
            groups = grouped(name, params)
            groups[0] |= {"sparse": "lazy"} if sparse == "lazy" else {}
            groups[0] |= {"grad_centralization": True} if options.pop("centralize", 0) else {}
            groups[1] |= {"lr": None} if "rule" in groups[1] else {}
            rates = [rule_of(name).lr * factor(step) for step in range(12)]
            if options.pop("schedule", False):
                rates = nn.CosineDecayLR(0.0, 0.01, decay_steps=10)
            self.optimizer = polyopt_mindspore.Optimizer(
                groups, rule_of(name), learning_rate=rates, engine=engine, **options
            )
        self.compiled = compiled(self.optimizer) if graph else None

    def step(self, step):
        params = self.optimizer.parameters
        arrays = gradients([x.shape for x in params], step, self.gaps)
        grads = [
            g if g is None else tensor(g, p.dtype) for p, g in zip(params, arrays, strict=True)
        ]
        if self.sparse:
            rows = Tensor(rows_of(step).astype(np.int32))
            grads[0] = mindspore.RowTensor(rows, Tensor(arrays[0][:4]), params[0].shape)
        (self.compiled or self.optimizer)(tuple(grads))

    def shown(self):
        return self.model.parameters_dict(), self.optimizer.state_dict()


def compiled(optimizer):
    class Step(nn.Cell):
        def __init__(self):
            super().__init__(auto_prefix=False)
            self.optimizer = optimizer

        @mindspore.jit
        def construct(self, grads):
            return self.optimizer(grads)

    cell = Step()
    return lambda grads: cell(mindspore.mutable(grads))


def rule(name, engine, **options):
    yield from MindSporeRun(name, engine, **options).whole(name)


def graph(name, engine, **options):
    """Steps inside a graph, then one outside it, then more inside."""
    run = MindSporeRun(name, engine, graph=True, **options)
    yield from run.steps(3)
    inside, run.compiled = run.compiled, None
    yield from run.steps(1)
    run.compiled = inside
    yield from run.steps(2)


def reloaded(name, engine, into=None, how="load_state_dict", **options):
    run = MindSporeRun(name, engine, **options)
    yield from run.steps(3)
    mindspore.save_checkpoint(run.optimizer, "run.ckpt")
    kept = {key: x for key, x in options.items() if key not in ("rounding", "seed")}
    new = MindSporeRun(name, into or engine, **kept)
    saved = mindspore.load_checkpoint("run.ckpt")
    if how == "load_state_dict":
        new.optimizer.load_state_dict(saved)
    else:
        mindspore.load_param_into_net(new.optimizer, saved, strict_load=True)
    new.done = run.done
    yield new.shown()
    yield from new.steps(3)


def moved(name, engine, how, **options):
    run = MindSporeRun(name, engine, **options)
    yield from run.steps(3)
    polyopt_mindspore.export(run.model, run.optimizer).save("run.safetensors")
    yield checkpoint_file("run.safetensors")
    checkpoint = polyopt.load("run.safetensors")
    new = MindSporeRun(name, engine, **options)
    if how == "resume":
        new.optimizer = polyopt_mindspore.resume(checkpoint, new.model)
    else:
        polyopt_mindspore.restore(checkpoint, new.model, new.optimizer)
    new.done = run.done
    yield new.shown()
    yield from new.steps(3)


def changed(engine, **options):
    run = MindSporeRun("AdamW", engine, **options)
    yield from run.steps(2)
    run.optimizer.set(weight_decay=0.3, betas=(0.5, 0.6), group=1)
    yield from run.steps(2)


CASES = Cases()
add_rules(CASES, rule, (*KINDS, "NAdam", "SGD", "Rprop"))
# MindSpore's single operations are slow, and rounding stochastically takes hundreds of them.
CASES.long |= {
    name
    for name in CASES
    if ("/eager/" in name and ("dtype" in name or "Lamb" in name))
    or ("/foreach/" in name and ("Lion" in name or "Lamb" in name or "=float16/round" in name))
}
CASES.add(rule, "SOAP", "foreach")
for name in DROP_INS:
    CASES.add(rule, name, "drop-in")
    CASES.add(reloaded, name, "drop-in")
    CASES.add(moved, name, "drop-in", "restore")
    CASES.add(graph, name, "drop-in", long=name not in ("Adam", "Momentum", "SGD", "Rprop"))
    CASES.add(rule, name, "drop-in", dtype="float16", long=name != "Adam")
    if name != "Lamb":  # It has no CPU kernel.
        long = name not in ("Adam", "SGD")
        CASES.add(reloaded, name, "native", into="drop-in", how="into_net", long=long)
        CASES.add(moved, name, "native", "resume", long=long)
for name in RULES:
    long = name not in KINDS
    CASES.add(rule, name, "fused")
    CASES.add(reloaded, name, "fused", long=long)
    CASES.add(reloaded, name, "fused", how="into_net", long=long)
    CASES.add(moved, name, "fused", "resume", long=long)
    CASES.add(moved, name, "foreach", "restore", long=name != "AdamW")
    CASES.add(graph, name, "auto", long=name not in ("Lion", "NAdam", "Muon", "Prodigy"))
for name, engine in (("AdamW", "auto"), ("Lamb", "auto"), ("AdamWeightDecay", "drop-in")):
    CASES.add(graph, name, engine, max_grad_norm=1.5)
CASES.add(graph, "AdamW", "auto", dtype="float16")
CASES.add(changed, "auto", graph=True)
for engine in ENGINES:
    CASES.add(changed, engine)
    CASES.add(rule, "AdamW", engine, loss_scale=3.0, max_grad_norm=1.5, centralize=True)
    for sparse in ("dense", "lazy"):
        CASES.add(rule, "AdamW", engine, sparse=sparse)
    for options in (
        {"dtype": "bfloat16", "rounding": "stochastic", "seed": 7},
        {"dtype": "float16", "master_weights": True},
        {"state_dtype": "int8"},
    ):
        CASES.add(reloaded, "AdamW", engine, long=engine != "fused", **options)
        CASES.add(moved, "AdamW", engine, "resume", long=engine != "fused", **options)
CASES.add(moved, "AdamW", "fused", "resume", schedule=True)
CASES.add(rule, "Adam", "drop-in", groups=True, max_grad_norm=1.5)
CASES.add(rule, "LazyAdam", "drop-in", sparse="dense")
