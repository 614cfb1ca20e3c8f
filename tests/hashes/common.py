"""What the sides share: the hash, the seeded data, the rules and the list of cases."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import polyopt

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
ENGINES = ("fused", "foreach", "eager")
HALVES = ("bfloat16", "float16")
COMPACT = ("bfloat16", "int8")
ROUNDINGS = {
    "default": {},
    "stochastic": {"rounding": "stochastic", "seed": 7},
    "nearest": {"rounding": "nearest"},
    "masters": {"master_weights": True},
}
# Three Linear layers as (in, out). State is compact from 4,096 elements, which the first two
# have; the second's rows are not whole blocks of int8. The last bias sometimes has no gradient.
LAYERS = ((64, 64), (70, 60), (5, 3))

_DECAY = {"weight_decay": 0.05}
# Every rule, with options that reach its branches within a few steps.
RULES = {
    "ADOPT": _DECAY,
    "ASGD": _DECAY | {"t0": 2.0},
    "FTRL": {"l1": 0.01, "l2": 0.1},
    "LARS": _DECAY,
    "MARS": _DECAY,
    "SAG": {"batches": 3},
    "SGD": _DECAY | {"momentum": 0.9, "dampening": 0.1},
    "SOAP": {"precondition_frequency": 2},
    "AdEMAMix": {"beta3_warmup": 4, "alpha_warmup": 4},
    "AdaBelief": {"betas": (0.8, 0.9)},
    "Adadelta": _DECAY,
    "Adafactor": _DECAY,
    "Adagrad": {"lr_decay": 0.1},
    "Adam": _DECAY | {"amsgrad": True},
    "AdamW": {},
    "Adamax": {},
    "Adan": _DECAY,
    "Lamb": {},
    "Lion": _DECAY,
    "Muon": {},
    "NAdam": {},
    "NorMuon": {},
    "Prodigy": {"d0": 1e-3},
    "ProximalAdagrad": {"l1": 0.01, "l2": 0.1},
    "RAdam": {"betas": (0.8, 0.9)},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Rprop": {},
    "ScheduleFreeAdamW": {"warmup_steps": 2},
    "ScheduleFreeSGD": _DECAY,
    "Shampoo": {"momentum": 0.5, "precondition_frequency": 2},
}
# One rule of each kind: elementwise, with sums, factored, with products, with shared state, and
# with two sets of weights.
KINDS = ("AdamW", "Lamb", "Adafactor", "Muon", "Prodigy", "ScheduleFreeAdamW")
STEPS = 7  # RAdam and AdaBelief rectify from the sixth.


def rule_of(name):
    return getattr(polyopt, name)(**RULES[name])


def grouped(name, params):
    """Return two groups with different options. Muon takes only the matrices."""
    matrices, others = ([x for x in params if (x.ndim == 2) == wanted] for wanted in (True, False))
    if "Muon" in name:
        return [{"params": matrices}, {"params": others, "rule": polyopt.AdamW()}]
    return [{"params": params[:3]}, {"params": params[3:], "weight_decay": 0.02}]


def values(shape, *seed):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(0.5)


def gradients(shapes, step, gaps=True):
    """Return one step's gradients. They share a part, so that Prodigy's estimate grows."""
    grads = [values(x, 1, at) + values(x, 2, at, step) for at, x in enumerate(shapes)]
    return [*grads[:-1], None] if gaps and step % 3 == 0 else grads


def rows_of(step):
    """Return the rows that a sparse gradient has. One of them comes twice."""
    return np.array([step, 9, 20 + 2 * step, 9], np.int64)


def factor(step):
    return 1 / (1 + 0.25 * step)


class Cases(dict):
    """Generator functions by name. What a case yields is hashed at once, in order."""

    def __init__(self):
        self.long = set()

    def add(self, function, *arguments, long=False, **options):
        words = [function.__name__, *map(str, arguments), *(f"{k}={x}" for k, x in options.items())]
        name = "/".join(words)
        if long and name not in self:
            self.long.add(name)
        elif not long:
            self.long.discard(name)
        self[name] = functools.partial(function, *arguments, **options)


@functools.singledispatch
def plain(value):
    """Return a value in simpler terms. Each side registers its framework's tensors."""
    if isinstance(value, polyopt.Rule):
        return type(value).__name__, repr(value)
    if dataclasses.is_dataclass(value):
        return {x.name: getattr(value, x.name) for x in dataclasses.fields(value)}
    if hasattr(value, "__array__"):
        return np.asarray(value)
    raise SystemExit(f"A case yielded a {type(value)}, which has no hash.")


def feed(digest, value):
    """Hash a value with its types, its shapes and the order of its keys."""
    if isinstance(value, np.ndarray | np.generic):
        digest.update(f"{value.dtype}{value.shape}".encode() + value.tobytes())
    elif isinstance(value, bytes):
        digest.update(f"bytes {len(value)}".encode() + value)
    elif value is None or isinstance(value, str | int | float):
        digest.update(f"{value!r};".encode())
    elif isinstance(value, Mapping):
        feed(digest, ["mapping", *value.items()])
    elif isinstance(value, list | tuple):
        digest.update(f"{'list' if isinstance(value, list) else 'tuple'} {len(value)}".encode())
        for each in value:
            feed(digest, each)
    else:
        feed(digest, plain(value))


def checkpoint_file(path):
    """Return polyopt's own file as it is, or parsed if it has sentences about omissions."""
    data = Path(path).read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    metadata = header.pop("__metadata__")
    description = json.loads(metadata["polyopt"])
    if "omissions" not in description:
        return data
    description["omissions"] = [x["kind"] for x in description["omissions"]]
    return header, description, metadata["polyopt_checksums"].split()[1:], data[end:]


class Run:
    """A model with its optimizer. A side says how to step and to show them."""

    done = 0

    def steps(self, count):
        for step in range(self.done, self.done + count):
            self.step(step)
            self.done = step + 1
            yield getattr(self.optimizer, "engines", None), getattr(self.optimizer, "grad_norm", 0)
        yield self.shown()

    def whole(self, name):
        """Train, and for a rule with two sets of weights, also swap them and go on."""
        yield from self.steps(STEPS)
        if name.startswith("ScheduleFree"):
            self.optimizer.eval()
            yield self.shown()
            self.optimizer.train()
            yield from self.steps(1)


def add_rules(cases, function, quick, masters=True):
    """Add the cases that all sides have. `function` takes a rule's name, an engine and options."""
    for engine in ENGINES:
        slow = engine == "eager"
        for name in RULES:
            cases.add(function, name, engine, long=name not in quick)
        for name in KINDS:
            long = name not in ("AdamW", "Lamb")
            cases.add(function, name, engine, max_grad_norm=1.5, long=long)
            cases.add(function, name, engine, dtype="float64", long=name != "AdamW")
            for dtype in HALVES if masters else ("float16",):
                for form, options in ROUNDINGS.items():
                    long = name != "AdamW" or form == "default"
                    if masters or form != "masters":
                        cases.add(function, name, engine, dtype=dtype, long=long, **options)
            for form in COMPACT:
                long = name != "AdamW" and (name, form, slow) != ("Lamb", "int8", False)
                cases.add(function, name, engine, state_dtype=form, long=long)
        everything = {"dtype": "float16", "state_dtype": "int8", "max_grad_norm": 1.5}
        cases.add(function, "Lion", engine, **everything)
