"""`polyopt_torch`: its `Optimizer` and its drop-ins."""

import copy
import io
import pickle

import torch
from common import (
    ENGINES,
    FIXTURES,
    HALVES,
    KINDS,
    LAYERS,
    RULES,
    STEPS,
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

import polyopt
import polyopt_torch

_DECAY = {"weight_decay": 0.05}
DROP_INS = {
    "SGD": _DECAY | {"momentum": 0.9, "dampening": 0.1},
    "Adam": _DECAY | {"amsgrad": True},
    "AdamW": {},
    "Adamax": {},
    "NAdam": {},
    "RAdam": {"betas": (0.8, 0.9)},
    "Adagrad": {"lr_decay": 0.1},
    "Adadelta": _DECAY,
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Rprop": {},
    "ASGD": _DECAY | {"t0": 2.0},
    "Adafactor": _DECAY,
    "Muon": {},
    "SparseAdam": {},
    "transformers.Adafactor": {"lr": 0.01, "relative_step": False, "beta1": 0.8},
}


@plain.register
def _(value: torch.Tensor):
    data = value.detach().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy()
    return str(value.dtype), tuple(value.shape), data


def build_model(dtype="float32", seed=0):
    model = torch.nn.Sequential(*(torch.nn.Linear(*x) for x in LAYERS)).to(getattr(torch, dtype))
    model[1].weight.data = model[1].weight.data.T.contiguous().T
    for at, param in enumerate(model.parameters()):
        param.data.copy_(torch.from_numpy(values(param.shape, seed, at)))
    return model


class TorchRun(Run):
    """`name` is a rule's, or with the engine "drop-in" or "native" a class's."""

    def __init__(self, name, engine, dtype="float32", sparse="", tensor_lr=False, **options):
        self.model, self.sparse = build_model(dtype), sparse or name == "SparseAdam"
        params = list(self.model.parameters())
        groups = grouped(name, params)
        if self.sparse:
            groups = [{"params": params[:1]} | ({"sparse": "lazy"} if sparse == "lazy" else {})]
        if engine in ("drop-in", "native"):
            home = polyopt_torch if engine == "drop-in" else torch.optim
            home = home.transformers if "." in name else home
            if name in ("Muon", "Rprop"):
                groups = [{"params": x["params"]} for x in groups[: 1 if name == "Muon" else 2]]
            limit = options.pop("max_grad_norm", None)
            options = DROP_INS[name] | options | ({"lr": torch.tensor(0.01)} if tensor_lr else {})
            self.optimizer = getattr(home, name.rpartition(".")[2])(groups, **options)
            if limit:
                self.optimizer.max_grad_norm = limit
        else:
            groups = [x | {"lr": torch.tensor(0.01)} for x in groups] if tensor_lr else groups
            self.optimizer = polyopt_torch.Optimizer(
                groups, rule_of(name), engine=engine, **options
            )
        self.rates = [float(x["lr"]) for x in self.optimizer.param_groups]

    def set_rates(self, step):
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=False):
            if torch.is_tensor(group["lr"]):
                group["lr"].fill_(rate * factor(step))
            else:
                group["lr"] = rate * factor(step)

    def pairs(self, step):
        params = list(self.model.parameters())
        grads = zip(params, gradients([x.shape for x in params], step), strict=True)
        return [(p, g if g is None else torch.from_numpy(g).to(p.dtype)) for p, g in grads]

    def loss(self, step):
        return sum((p * g).sum() for p, g in self.pairs(step) if g is not None)

    def step(self, step):
        self.set_rates(step)
        for param, grad in self.pairs(step):
            param.grad = grad
        if self.sparse:
            table, rows = self.model[0].weight, torch.from_numpy(rows_of(step))
            table.grad = torch.sparse_coo_tensor(rows[None], table.grad[:4], table.shape)
        self.optimizer.step()

    def shown(self):
        live = [dict(self.optimizer.state.get(x, {})) for x in self.model.parameters()]
        return self.model.state_dict(), self.optimizer.state_dict(), live


def rule(name, engine, **options):
    yield from TorchRun(name, engine, **options).whole(name)


def reloaded(name, engine, into=None, **options):
    run = TorchRun(name, engine, **options)
    yield from run.steps(3)
    torch.save(run.optimizer.state_dict(), file := io.BytesIO())
    file.seek(0)
    # A new optimizer that is not told how to round goes on as the saved one did.
    kept = {key: x for key, x in options.items() if key not in ("rounding", "seed")}
    new = TorchRun(name, into or engine, **kept)
    new.model.load_state_dict(run.model.state_dict())
    new.optimizer.load_state_dict(torch.load(file))
    new.done = run.done
    yield new.shown()
    yield from new.steps(3)


def copied(name, engine, how, **options):
    run = TorchRun(name, engine, **options)
    yield from run.steps(3)
    run = copy.deepcopy(run) if how == "deepcopy" else pickle.loads(pickle.dumps(run))
    yield from run.steps(3)


def moved(name, engine, how, **options):
    run = TorchRun(name, engine, **options)
    yield from run.steps(3)
    polyopt_torch.export(run.model, run.optimizer).save("run.safetensors")
    yield checkpoint_file("run.safetensors")
    checkpoint = polyopt.load("run.safetensors")
    new = TorchRun(name, engine, **options)
    if how == "resume":
        new.optimizer = polyopt_torch.resume(checkpoint, new.model)
    else:
        polyopt_torch.restore(checkpoint, new.model, new.optimizer)
    new.done = run.done
    yield new.shown()
    yield from new.steps(3)


def scheduled(name, engine):
    run = TorchRun(name, engine)
    run.rates = []
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(run.optimizer, 10)
    for step in range(6):
        if step == 3:
            checkpoint = polyopt_torch.export(run.model, run.optimizer, scheduler=scheduler)
            run.model = build_model(seed=9)
            run.optimizer = polyopt_torch.resume(checkpoint, run.model)
            scheduler = run.optimizer.scheduler
        yield from run.steps(1)
        scheduler.step()


def scaled(name, engine, **options):
    run = TorchRun(name, engine, **options)
    scaler = torch.amp.GradScaler("cpu", init_scale=1000.0, growth_interval=2)
    for step in range(STEPS):
        run.set_rates(step)
        run.optimizer.zero_grad()
        scaler.scale(run.loss(step) * (torch.inf if step in (0, 3) else 1.0)).backward()
        scaler.step(run.optimizer)
        scaler.update()
        yield run.shown(), scaler.get_scale()


def in_backward(name, engine, **options):
    run = TorchRun(name, engine, **options)
    for step in range(4):
        run.set_rates(step)
        with polyopt_torch.step_in_backward(run.optimizer):
            run.loss(step).backward()
    yield run.shown(), [x.grad for x in run.model.parameters()]


def edited(name, engine):
    """The script changes options, state and groups between steps."""
    run = TorchRun(name, engine)
    yield from run.steps(2)
    run.optimizer.param_groups[0]["betas"] = (0.5, 0.6)
    run.optimizer.set(weight_decay=0.3, group=1)
    state = run.optimizer.state[run.model[0].weight]
    state["exp_avg"] = state["exp_avg"] * 2
    del run.optimizer.state[run.model[0].bias]
    run.model.append(build_model()[2])
    run.optimizer.add_param_group({"params": list(run.model[3].parameters()), "lr": 0.1})
    yield from run.steps(3)
    run.model.double()
    yield from run.steps(1)


def second_format():
    param = torch.nn.Parameter(torch.ones(64, 64, dtype=torch.bfloat16))
    optimizer = polyopt_torch.Optimizer([param], polyopt.AdamW(), state_dtype="int8")
    optimizer.load_state_dict(torch.load(FIXTURES / "state-dict-format-2.pt"))
    param.grad = torch.from_numpy(values((64, 64), 0)).bfloat16()
    optimizer.step()
    yield param, optimizer.state_dict()


CASES = Cases()
add_rules(CASES, rule, RULES)
for name in DROP_INS:
    CASES.add(rule, name, "drop-in")
    CASES.add(reloaded, name, "drop-in")
    CASES.add(copied, name, "drop-in", "pickle")
    CASES.add(moved, name, "drop-in", "restore")
    if "." not in name:
        CASES.add(reloaded, name, "native", into="drop-in")
        CASES.add(moved, name, "native", "resume", long=name not in ("AdamW", "NAdam", "SGD"))
    for dtype in HALVES:
        CASES.add(rule, name, "drop-in", dtype=dtype, long=name != "AdamW")
for name in RULES:
    CASES.add(reloaded, name, "fused")
    CASES.add(moved, name, "fused", "resume")
    CASES.add(moved, name, "foreach", "restore", long=name not in KINDS)
    for how in ("deepcopy", "pickle"):
        CASES.add(copied, name, "fused", how, long=name not in KINDS)
    for engine in ENGINES:
        long = name not in ("AdamW", "NAdam", "Prodigy", "ScheduleFreeAdamW")
        CASES.add(rule, name, engine, capturable=True, tensor_lr=True, long=long)
        CASES.add(in_backward, name, engine, long=name not in KINDS or engine != "fused")
for engine in (*ENGINES, "drop-in"):
    CASES.add(edited, "AdamW", engine)
    CASES.add(scheduled, "AdamW", engine)
    CASES.add(scaled, "AdamW", engine)
    CASES.add(scaled, "AdamW", engine, max_grad_norm=1.5)
    CASES.add(in_backward, "AdamW", engine)
    CASES.add(rule, "AdamW", engine, tensor_lr=True)
    CASES.add(rule, "AdamW", engine, max_grad_norm=1.5)
    CASES.add(reloaded, "NAdam", engine, capturable=True, tensor_lr=True)
    for name in ("AdamW", "Adagrad", "SGD"):
        CASES.add(rule, name, engine, sparse="dense")
    CASES.add(rule, "AdamW", engine, sparse="lazy")
    CASES.add(rule, "AdamW", engine, sparse="dense", max_grad_norm=1.5)
for engine in ENGINES:
    CASES.add(rule, "AdamW", engine, sparse="lazy", state_dtype="int8")
    for options in (
        {"dtype": "bfloat16", "rounding": "stochastic", "seed": 7},
        {"dtype": "bfloat16", "rounding": "nearest"},
        {"dtype": "float16", "master_weights": True},
        {"state_dtype": "bfloat16"},
        {"state_dtype": "int8"},
    ):
        CASES.add(reloaded, "AdamW", engine, **options)
        CASES.add(copied, "AdamW", engine, "pickle", **options)
        CASES.add(in_backward, "AdamW", engine, **options)
        for how in ("resume", "restore"):
            CASES.add(moved, "AdamW", engine, how, long=engine != "fused", **options)
for name in ("AdamW", "SGD"):
    CASES.add(scaled, name, "drop-in", fused=True)
for name in ("AdamW", "ASGD", "Rprop"):
    CASES.add(rule, name, "drop-in", capturable=True, tensor_lr=True)
CASES.add(second_format)
