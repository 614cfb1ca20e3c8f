"""`polyopt_paddle`: its `Optimizer` and its drop-ins, in dynamic and static graphs."""

import copy
import pickle
import re

import numpy as np
import paddle
from common import (
    ENGINES,
    HALVES,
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

import polyopt
import polyopt_paddle

_DECAY = {"weight_decay": 0.05}
DROP_INS = {
    "SGD": _DECAY,
    "Momentum": _DECAY | {"use_nesterov": True},
    "Adagrad": {"initial_accumulator_value": 0.2},
    "Adadelta": _DECAY,
    "Adam": _DECAY,
    "AdamW": {},
    "Adamax": {},
    "RMSProp": {"momentum": 0.5, "centered": True},
    "Lamb": {},
    "NAdam": {},
    "RAdam": {"beta2": 0.9},
    "ASGD": {"batch_num": 3},
    "Rprop": {},
}
EXTRAS = {
    "value": lambda: {"grad_clip": paddle.nn.ClipGradByValue(0.3)},
    "norm": lambda: {"grad_clip": paddle.nn.ClipGradByNorm(1.5)},
    "global_norm": lambda: {"grad_clip": paddle.nn.ClipGradByGlobalNorm(1.5)},
    "l1": lambda: {"weight_decay": paddle.regularizer.L1Decay(0.05)},
    "schedule": lambda: {"learning_rate": paddle.optimizer.lr.CosineAnnealingDecay(0.01, 10)},
    None: dict,
}


@plain.register
def _(value: paddle.Tensor):
    return str(value.dtype), value.numpy()


def build_model(dtype="float32"):
    model = paddle.nn.Sequential(*(paddle.nn.Linear(*x) for x in LAYERS))
    for at, param in enumerate(model.parameters()):
        param.set_value(values(param.shape, 0, at))
    return model if dtype == "float32" else model.to(dtype=dtype)


class PaddleRun(Run):
    """`name` is a rule's, or with the engine "drop-in" or "native" a class's."""

    def __init__(self, name, engine, dtype="float32", sparse="", extra=None, **options):
        with paddle.utils.unique_name.guard():  # Names must not depend on the cases before.
            self.model = build_model(dtype)
        self.sparse, self.scheduler = sparse, None
        params, options = self.model.parameters(), options | EXTRAS[extra]()
        if extra == "schedule":
            self.scheduler = options["learning_rate"]
        if engine in ("drop-in", "native"):
            home = polyopt_paddle if engine == "drop-in" else paddle.optimizer
            limit = options.pop("max_grad_norm", None)
            if options.pop("groups", False):
                params = [{"params": params[:3]}, {"params": params[3:], "learning_rate": 0.5}]
            options = {"learning_rate": 0.01} | DROP_INS[name] | options
            self.optimizer, self.rate = getattr(home, name)(parameters=params, **options), 0.01
            if limit:
                self.optimizer.max_grad_norm = limit
        else:
            groups = grouped(name, params)
            groups[0] |= {"sparse": "lazy"} if sparse == "lazy" else {}
            self.optimizer = polyopt_paddle.Optimizer(
                groups, rule_of(name), model=self.model, engine=engine, **options
            )
            self.rate = rule_of(name).lr

    def loss(self, step):
        params = self.model.parameters()
        grads = gradients([x.shape for x in params], step)
        if self.sparse:
            rows = paddle.to_tensor(rows_of(step))
            params = [paddle.nn.functional.embedding(rows, params[0], sparse=True)]
            grads = [grads[0][:4]]
        pairs = zip(params, grads, strict=True)
        return sum(
            (p.cast("float32") * paddle.to_tensor(g)).sum() for p, g in pairs if g is not None
        )

    def prepare(self, step):
        if self.scheduler is None:
            self.optimizer.set_lr(self.rate * factor(step))
        elif step:
            self.scheduler.step()
        self.optimizer.clear_grad(False)

    def step(self, step):
        self.prepare(step)
        self.loss(step).backward()
        with paddle.utils.unique_name.guard():
            self.optimizer.step()

    def shown(self):
        return self.model.state_dict(), dict(self.optimizer.state_dict())


def rule(name, engine, **options):
    yield from PaddleRun(name, engine, **options).whole(name)


def reloaded(name, engine, into=None, **options):
    run = PaddleRun(name, engine, **options)
    yield from run.steps(3)
    paddle.save(run.optimizer.state_dict(), "run.pdopt")
    kept = {key: x for key, x in options.items() if key not in ("rounding", "seed")}
    new = PaddleRun(name, into or engine, **kept)
    new.model.set_state_dict(run.model.state_dict())
    new.optimizer.set_state_dict(paddle.load("run.pdopt"))
    new.done = run.done
    yield new.shown()
    yield from new.steps(3)


def held(name, engine):
    """A state dict stays live over later steps, and filling it moves the run."""
    run = PaddleRun(name, engine)
    yield from run.steps(2)
    state = run.optimizer.state_dict()
    earlier = {key: x.numpy().copy() for key, x in state.items()}
    yield from run.steps(2)
    yield dict(state)
    for key, each in earlier.items():
        paddle.assign(paddle.to_tensor(each), state[key])
    yield from run.steps(2)


def copied(name, engine, how):
    run = PaddleRun(name, engine)
    yield from run.steps(3)
    with paddle.utils.unique_name.guard():
        run = copy.deepcopy(run) if how == "deepcopy" else pickle.loads(pickle.dumps(run))
    yield from run.steps(3)


def moved(name, engine, how, **options):
    run = PaddleRun(name, engine, **options)
    yield from run.steps(3)
    polyopt_paddle.export(run.model, run.optimizer).save("run.safetensors")
    yield checkpoint_file("run.safetensors")
    checkpoint = polyopt.load("run.safetensors")
    new = PaddleRun(name, engine, **options)
    if how == "resume":
        new.optimizer = polyopt_paddle.resume(checkpoint, new.model)
        new.scheduler = new.scheduler and new.optimizer.scheduler
    else:
        polyopt_paddle.restore(checkpoint, new.model, new.optimizer)
    new.done = run.done
    yield new.shown()
    yield from new.steps(3)


def in_backward(name, engine, **options):
    run = PaddleRun(name, engine, **options)
    for step in range(4):
        run.prepare(step)
        with polyopt_paddle.step_in_backward(run.optimizer):
            run.loss(step).backward()
    yield run.shown()


def to_static(name, engine, **options):
    run = PaddleRun(name, engine, **options)

    def train(batch):
        run.model[0](batch).square().mean().backward()
        run.optimizer.step()

    train = paddle.jit.to_static(train, full_graph=False)
    for step in range(3):
        run.prepare(step)
        train(paddle.to_tensor(values((2, 64), step)))
    yield run.shown()


def static(name, extra=None, **options):
    paddle.enable_static()
    try:
        main, startup, scope = (
            paddle.static.Program(),
            paddle.static.Program(),
            paddle.static.Scope(),
        )
        with (
            paddle.static.scope_guard(scope),
            paddle.static.program_guard(main, startup),
            paddle.utils.unique_name.guard(),
        ):
            params, loss, shapes = [], 0.0, ((4, 4), (4,), (5, 3), (3,))
            for at, shape in enumerate(shapes):
                first = paddle.nn.initializer.Assign(values(shape, 0, at))
                params.append(paddle.create_parameter(shape, "float32", default_initializer=first))
                loss += (params[-1] * paddle.static.data(f"g{at}", shape)).sum()
            groups = [x | {"transposed": True} for x in grouped(name, params)]
            options |= EXTRAS[extra]()
            optimizer = polyopt_paddle.Optimizer(groups, rule_of(name), **options)
            optimizer.minimize(loss)
            executor = paddle.static.Executor()
            executor.run(startup)
            for step in range(4):
                feed = {f"g{at}": x for at, x in enumerate(gradients(shapes, step, gaps=False))}
                yield executor.run(main, feed=feed, fetch_list=[loss]), optimizer.grad_norm
                if extra == "schedule":
                    options["learning_rate"].step()
            if name.startswith("ScheduleFree"):
                optimizer.eval()
            state = main.state_dict("all", scope)
            # Paddle numbers parameters across the whole process, so their names vary.
            numbers = {param.name: f"{at}" for at, param in enumerate(params)}
            pattern = "|".join(map(re.escape, sorted(numbers, key=len, reverse=True)))
            keys = {re.sub(pattern, lambda found: numbers[found[0]], key): key for key in state}
            yield {name: np.array(state[keys[name]]) for name in sorted(keys)}
    finally:
        paddle.disable_static()


CASES = Cases()
add_rules(CASES, rule, RULES)
for name in DROP_INS:
    CASES.add(rule, name, "drop-in")
    CASES.add(reloaded, name, "drop-in")
    CASES.add(reloaded, name, "native", into="drop-in")
    CASES.add(moved, name, "drop-in", "restore")
    CASES.add(moved, name, "native", "resume")
    CASES.add(rule, name, "drop-in", sparse="dense", long=name not in ("Adam", "SGD", "Adagrad"))
    for dtype in HALVES:
        CASES.add(rule, name, "drop-in", dtype=dtype, long=name != "AdamW")
for name in RULES:
    CASES.add(reloaded, name, "fused")
    CASES.add(moved, name, "fused", "resume", long=name not in KINDS)
    CASES.add(moved, name, "foreach", "restore", long=name not in KINDS)
    CASES.add(static, name, long=name not in (*KINDS, "NAdam", "SGD"))
for name in ("AdamW", "Lamb"):
    CASES.add(static, name, max_grad_norm=1.5)
for extra in ("global_norm", "schedule"):
    CASES.add(static, "AdamW", extra=extra)
for extra in filter(None, EXTRAS):
    CASES.add(rule, "Adam", "drop-in", extra=extra)
    CASES.add(moved, "Adam", "drop-in", "resume", extra=extra)
    if extra != "l1":
        CASES.add(rule, "AdamW", "fused", extra=extra)
for engine in (*ENGINES, "drop-in"):
    CASES.add(in_backward, "AdamW", engine)
    CASES.add(held, "AdamW", engine)
    CASES.add(rule, "AdamW", engine, max_grad_norm=1.5)
    CASES.add(rule, "AdamW", engine, sparse="dense")
    CASES.add(reloaded, "AdamW", engine, extra="schedule")
for engine in ENGINES:
    CASES.add(rule, "AdamW", engine, sparse="lazy")
    for options in (
        {"dtype": "bfloat16", "rounding": "stochastic", "seed": 7},
        {"dtype": "float16", "master_weights": True},
        {"state_dtype": "int8"},
    ):
        CASES.add(reloaded, "AdamW", engine, **options)
        CASES.add(moved, "AdamW", engine, "resume", long=engine != "fused", **options)
for engine in ("fused", "drop-in"):
    CASES.add(to_static, "AdamW", engine, max_grad_norm=1.5)
    for how in ("deepcopy", "pickle"):
        CASES.add(copied, "AdamW", engine, how)
CASES.add(rule, "AdamW", "drop-in", groups=True)
CASES.add(rule, "Adam", "drop-in", sparse="dense", lazy_mode=True)
CASES.add(reloaded, "AdamW", "drop-in", dtype="float16", multi_precision=True)
