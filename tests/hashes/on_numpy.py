"""`polyopt.Optimizer` on NumPy arrays."""

import copy
import pickle

import numpy as np
from common import (
    COMPACT,
    ENGINES,
    KINDS,
    RULES,
    Cases,
    Run,
    add_rules,
    factor,
    gradients,
    grouped,
    rule_of,
    values,
)

import polyopt

SHAPES = ((64, 64), (64,), (60, 70), (6, 4, 3), (), (3, 5), (3, 5), (3,))


class ArrayRun(Run):
    def __init__(self, name, engine, dtype="float32", **options):
        self.params = [np.array(values(x, 0, at), dtype) for at, x in enumerate(SHAPES)]
        self.params[2] = self.params[2].copy(order="F")
        self.params[6] = self.params[6].repeat(2, axis=1)[:, ::2]
        groups = grouped(name, self.params)
        self.params = [x for group in groups for x in group["params"]]
        self.optimizer = polyopt.Optimizer(groups, rule_of(name), engine=engine, **options)
        self.rate = rule_of(name).lr

    def step(self, step):
        self.optimizer.set(lr=self.rate * factor(step))
        grads = zip(gradients([x.shape for x in self.params], step), self.params, strict=True)
        self.optimizer.step([g if g is None else g.astype(p.dtype) for g, p in grads])

    def shown(self):
        return self.params, self.optimizer.state, self.optimizer.steps


def rule(name, engine, **options):
    yield from ArrayRun(name, engine, **options).whole(name)


def copied(name, engine, how, **options):
    run = ArrayRun(name, engine, **options)
    yield from run.steps(3)
    run = copy.deepcopy(run) if how == "deepcopy" else pickle.loads(pickle.dumps(run))
    yield from run.steps(3)


def changed(engine):
    run = ArrayRun("AdamW", engine)
    yield from run.steps(2)
    run.optimizer.set(weight_decay=0.3, betas=(0.5, 0.6), group=1)
    run.optimizer.max_grad_norm = 2.0
    yield from run.steps(2)


def defaults():
    yield [polyopt.create(name) for name in RULES]


CASES = Cases()
CASES.add(defaults)
add_rules(CASES, rule, RULES, masters=False)
for engine in ENGINES:
    CASES.add(changed, engine)
    for how in ("deepcopy", "pickle"):
        for name in KINDS:
            CASES.add(copied, name, engine, how, long=engine != "fused" and name != "AdamW")
        CASES.add(copied, "AdamW", engine, how, state_dtype="int8")
    for name in RULES:
        CASES.add(rule, name, engine, dtype="float16", long=True)
        for form in COMPACT:
            CASES.add(rule, name, engine, state_dtype=form, long=True)
for name in ("FTRL", "SAG", "RMSprop", "AdEMAMix", "Adam"):  # These are refused.
    CASES.add(rule, name, "fused", state_dtype="int8")
CASES.add(rule, "Lamb", "fused", threads=2)
