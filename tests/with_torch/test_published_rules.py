"""The rules that come from papers, against packages that others wrote."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import array_api_strict
import numpy as np
import pytest

import polyopt
from polyopt.compiler.trace import trace
from polyopt.rule import options_of, with_options
from polyopt.rules.adabelief import AdaBelief
from polyopt.rules.adan import Adan
from polyopt.rules.ademamix import AdEMAMix
from polyopt.rules.lars import LARS
from polyopt.rules.lion import Lion
from polyopt.rules.muon import Muon
from polyopt.rules.schedule_free import ScheduleFreeAdamW
from polyopt.state import Spec, state_layout
from polyopt.update import Update

torch = pytest.importorskip("torch")
lion_pytorch = pytest.importorskip("lion_pytorch")
pytorch_optimizer = pytest.importorskip("pytorch_optimizer")
schedulefree = pytest.importorskip("schedulefree")

STEPS = 100
# Each shape with the size of its gradients. The small ones are where epsilon decides.
MATRICES = [((6, 6), 1.0), ((5, 9), 0.1), ((37, 3), 3.0), ((4, 7), 1e-8)]
TENSORS = [*MATRICES, ((11,), 1.0), ((3, 2, 2, 2), 1e-4)]


def lion(params, rule):
    return lion_pytorch.Lion(params, **options_of(rule))


def muon(params, rule):
    options = options_of(rule)
    del options["ns_dtype"]
    return torch.optim.Muon(params, **options)


def schedule_free(params, rule):
    optimizer = schedulefree.AdamWScheduleFree(params, **options_of(rule))
    optimizer.train()
    return optimizer


def ademamix(params, rule):
    options = options_of(rule)
    alpha_warmup, beta3_warmup = options.pop("alpha_warmup"), options.pop("beta3_warmup")
    cls = pytorch_optimizer.AdEMAMix
    optimizer = cls(params, **options, t_alpha_beta3=beta3_warmup, weight_decouple=True)
    # The package has one length for both warm-ups.
    optimizer.schedule_alpha = lambda _, step, alpha: cls.schedule_alpha(alpha_warmup, step, alpha)
    return optimizer


def adan(params, rule):
    options = options_of(rule)
    return pytorch_optimizer.Adan(params, weight_decouple=options.pop("no_prox"), **options)


def adabelief(params, rule):
    options = options_of(rule)
    decouple = options.pop("decoupled_weight_decay")
    return pytorch_optimizer.AdaBelief(params, weight_decouple=decouple, **options)


def lars(params, rule):
    return pytorch_optimizer.LARS(params, **options_of(rule))


class Reference(NamedTuple):
    build: Callable
    state: Callable  # the package's state and group as our state


def renamed(**keys):
    return lambda state, group: {ours: state[theirs] for ours, theirs in keys.items()}


REFERENCES = {
    Lion: Reference(lion, renamed(gradient_average="exp_avg")),
    Muon: Reference(muon, renamed(gradient_average="momentum_buffer")),
    ScheduleFreeAdamW: Reference(
        schedule_free,
        lambda state, group: {
            "base_iterate": state["z"],
            "second_moment": state["exp_avg_sq"],
            "largest_rate": group["lr_max"],
            "weight_sum": group["weight_sum"],
        },
    ),
    AdEMAMix: Reference(
        ademamix,
        renamed(fast_average="exp_avg", slow_average="exp_avg_slow", second_moment="exp_avg_sq"),
    ),
    Adan: Reference(
        adan,
        lambda state, group: {
            "gradient_average": state["exp_avg"],
            "change_average": state["exp_avg_diff"],
            "lookahead_moment": state["exp_avg_sq"],
            "previous_gradient": -state["previous_grad"],
        },
    ),
    AdaBelief: Reference(
        adabelief, renamed(gradient_average="exp_avg", gradient_spread="exp_avg_var")
    ),
    LARS: Reference(lars, renamed(scaled_gradient_trace="momentum_buffer")),
}

RULES = [
    Lion(),
    Lion(lr=1e-2, betas=(0.8, 0.95), weight_decay=0.3),
    Muon(),
    Muon(lr=0.02, weight_decay=0, momentum=0.8, nesterov=False, adjust_lr_fn="match_rms_adamw"),
    Muon(lr=0.02, ns_coefficients=(2, -1.5, 0.5), ns_steps=7, eps=1e-3, adjust_lr_fn="original"),
    ScheduleFreeAdamW(),
    ScheduleFreeAdamW(lr=0.02, betas=(0.8, 0.95), eps=1e-4, weight_decay=0.2, warmup_steps=30),
    ScheduleFreeAdamW(r=0.5, weight_lr_power=1.0),
    AdEMAMix(),
    AdEMAMix(betas=(0.8, 0.95, 0.99), alpha=6, eps=1e-4, weight_decay=0.2),
    AdEMAMix(beta3_warmup=60, alpha_warmup=30),
    Adan(),
    Adan(lr=0.02, betas=(0.9, 0.8, 0.95), eps=1e-4, weight_decay=0.3),
    Adan(lr=0.02, weight_decay=0.3, no_prox=True),
    AdaBelief(),
    AdaBelief(betas=(0.8, 0.9), eps=1e-8, weight_decay=0.2),
    AdaBelief(betas=(0.8, 0.6)),  # never long enough to be rectified
    AdaBelief(eps=1e-8, weight_decay=0.2, decoupled_weight_decay=False, rectify=False),
    LARS(),
    LARS(lr=0.5, momentum=0.8, weight_decay=0.1, trust_coefficient=0.02, nesterov=True),
]


def label(rule):
    defaults = options_of(type(rule)())
    return "-".join([rule.name, *(k for k, v in options_of(rule).items() if v != defaults[k])])


every_rule = pytest.mark.parametrize("rule", RULES, ids=label)
both_engines = pytest.mark.parametrize("engine", ["fused", "eager"])


def tensors_for(rule):
    # Muon refuses vectors, and the reference for LARS exempts them.
    return MATRICES if isinstance(rule, Muon | LARS) else TENSORS


def weights(tensors, dtype=np.float64):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(dtype) for shape, _ in tensors]


def course(rule, tensors, steps=STEPS, dtype=np.float64):
    """Yield each step's rate, which rises and falls, and its gradients."""
    random = np.random.default_rng(1)
    for step in range(steps):
        grads = [(size * random.normal(0.3, 1, shape)).astype(dtype) for shape, size in tensors]
        yield rule.lr * (1 + 0.8 * math.sin(step / 7)), grads


def error(found, expected, origin=0.0):
    """Return the distance between two arrays, as a share of the second's from `origin`."""
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected - origin)


class Pair:
    """Our optimizer and the reference, from the same weights."""

    def __init__(self, rule, engine, start, wrap=np.array):
        self.start = start
        self.params = [wrap(each) for each in start]
        self.ours = polyopt.Optimizer(self.params, rule, engine=engine)
        self.tensors = [torch.tensor(each) for each in start]
        self.reference = REFERENCES[type(rule)]
        self.theirs = self.reference.build(self.tensors, rule)
        self.wrap = wrap

    def run(self, steps):
        for lr, grads in steps:
            self.ours.set(lr=lr)
            self.ours.step([self.wrap(grad) for grad in grads])
            self.theirs.param_groups[0]["lr"] = lr
            for tensor, grad in zip(self.tensors, grads, strict=True):
                tensor.grad = torch.tensor(grad)
            self.theirs.step()

    def assert_close(self, tolerance=1e-11, state_tolerance=1e-11):
        for at, tensor in enumerate(self.tensors):
            assert error(np.from_dlpack(self.params[at]), tensor, self.start[at]) < tolerance, at
            expected = self.reference.state(self.theirs.state[tensor], self.theirs.param_groups[0])
            assert self.ours.state[at].keys() == expected.keys()
            for key, value in self.ours.state[at].items():
                found = value if isinstance(value, float) else np.from_dlpack(value)
                assert error(found, expected[key]) < state_tolerance, (at, key)


@pytest.fixture
def unrounded_torch(monkeypatch):
    """Keep torch's Muon in float64, since bfloat16 would hide a small mistake."""
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)


@every_rule
@pytest.mark.usefixtures("unrounded_torch")
@pytest.mark.parametrize(
    ("engine", "wrap"),
    [
        ("fused", np.array),
        ("eager", np.array),
        ("eager", partial(array_api_strict.asarray, copy=True)),
    ],
    ids=["fused", "eager", "strict"],
)
def test_follows_the_reference(rule, engine, wrap):
    tensors = tensors_for(rule)
    pair = Pair(rule, engine, weights(tensors), wrap)
    pair.run(course(rule, tensors))
    pair.assert_close()


@every_rule
@both_engines
def test_a_rate_of_zero_moves_nothing(rule, engine):
    tensors = tensors_for(rule)
    params = weights(tensors, np.float32)
    optimizer = polyopt.Optimizer(params, rule, engine=engine)
    for step, (lr, grads) in enumerate(course(rule, tensors, 10, np.float32)):
        before = [param.copy() for param in params]
        stopped = step in (0, 8)
        optimizer.set(lr=0.0 if stopped else lr)
        optimizer.step(grads)
        assert all(map(np.array_equal, params, before)) == stopped
    assert all(np.isfinite(param).all() for param in params)


@every_rule
def test_rate_and_step_leave_the_program_alone(rule):
    param = Spec((5, 9), "float32")
    layout = state_layout(rule, param)
    programs = set()
    for step, lr, scalar in [(1, 0.0, 0.0), (2, 1.0, 0.0), (40, 0.5, 2.0), (10**6, 1e-3, 0.5)]:
        scalars = tuple((name, scalar) for name in layout.scalars)
        update = Update(with_options(rule, {"lr": lr}), step, scalars)
        programs.add(trace(update, param, "float32", layout.arrays).program)
    assert len(programs) == 1


@pytest.mark.parametrize("rule", [rule for rule in RULES if not isinstance(rule, Muon)], ids=label)
def test_both_engines_follow_the_reference_in_float32(rule):
    tensors = [(shape, 1.0) for shape, _ in tensors_for(rule)]
    for engine in ("fused", "eager"):
        # From small weights, whose own rounding stays far below the distance moved.
        pair = Pair(rule, engine, [each / 100 for each in weights(tensors, np.float32)])
        pair.run(course(rule, tensors, dtype=np.float32))
        pair.assert_close(2e-5, 2e-5)


class TestMuon:
    @pytest.mark.parametrize("nesterov", [True, False])
    def test_bfloat16_follows_torch(self, nesterov):
        tensors = [((16, 16), 1.0), ((8, 24), 0.1), ((40, 12), 3.0), ((4, 7), 1e-8)]
        rule = Muon(lr=0.02, nesterov=nesterov, ns_dtype="bfloat16")
        pair = Pair(rule, "eager", weights(tensors, np.float32))
        errors = []
        for step in course(rule, tensors, dtype=np.float32):
            for each in (*pair.params, *pair.tensors):
                each[...] = 0  # so that the parameter shows this step alone
            pair.run([step])
            errors.append(list(map(error, pair.params, pair.tensors)))
        # Most steps round exactly alike. In the others the order of a sum has tipped one rounding,
        # which the iteration spreads. Without the rounding, every step is about 1e-2 away.
        assert np.all(np.median(errors, axis=0) < 1e-6)
        pair.start = [0.0] * len(tensors)
        pair.assert_close(0.05, 1e-6)

    @both_engines
    def test_more_axes_are_flattened(self, engine):
        tensors = [((4, 3, 2, 2), 1.0), ((9, 2, 2), 1.0)]
        kernels = weights(tensors)
        matrices = [each.reshape(len(each), -1).copy() for each in kernels]
        first = polyopt.Optimizer(kernels, Muon(), engine=engine)
        second = polyopt.Optimizer(matrices, Muon(), engine=engine)
        for _, grads in course(Muon(), tensors, 5):
            first.step(grads)
            second.step([each.reshape(len(each), -1) for each in grads])
        for kernel, matrix in zip(kernels, matrices, strict=True):
            np.testing.assert_array_equal(kernel.reshape(matrix.shape), matrix)

    @pytest.mark.parametrize("shape", [(), (3,)])
    def test_fewer_axes_are_refused(self, shape):
        with pytest.raises(ValueError, match=r"at least two axes.*AdamW"):
            polyopt.Optimizer([np.ones(shape)], Muon()).step([np.ones(shape)])

    def test_defaults_are_torchs(self):
        defaults = torch.optim.Muon([torch.ones(2, 2)]).defaults
        assert options_of(Muon()) == defaults | {"ns_dtype": "float32"}


class TestScheduleFree:
    @both_engines
    def test_eval_and_train(self, engine):
        rule = ScheduleFreeAdamW(lr=0.02, weight_decay=0.1, warmup_steps=5)
        pair = Pair(rule, engine, weights(TENSORS))
        steps = list(course(rule, TENSORS))
        for part in (steps[:40], steps[40:]):
            pair.run(part)
            trained = pair.params[0].copy()
            pair.ours.eval()
            pair.theirs.eval()
            assert error(pair.params[0], trained, pair.start[0]) > 0.01
            pair.assert_close()
            pair.ours.train()
            pair.theirs.train()
            pair.assert_close()

    def test_starts_from_weights_loaded_after_init(self):
        rule, loaded, grad = ScheduleFreeAdamW(), np.full(3, 5.0), np.ones(3)
        param, state = rule.update(np, loaded, grad, rule.init(np, np.zeros(3)), 1)
        np.testing.assert_allclose([param, state["base_iterate"]], 5 - rule.lr, rtol=1e-10)

    def test_beta1_of_zero_is_refused(self):
        with pytest.raises(ValueError, match="betas"):
            ScheduleFreeAdamW(betas=(0.0, 0.999))


def test_ademamix_warms_up_from_a_beta1_of_zero():
    rule = AdEMAMix(betas=(0.0, 0.999, 0.5), beta3_warmup=2)
    optimizer = polyopt.Optimizer([np.zeros(1)], rule)
    optimizer.step([np.ones(1)])
    # Halfway to a half-life of one step, beta3 is 0.25.
    np.testing.assert_allclose(optimizer.state[0]["slow_average"], 0.75)


class TestLARS:
    @both_engines
    def test_zero_norms(self, engine):
        rule = LARS(lr=0.1)
        pair = Pair(rule, engine, [np.zeros((3, 4)), np.ones((3, 4))])
        pair.run([(0.1, [np.ones((3, 4)), np.zeros((3, 4))]), (0.1, [np.ones((3, 4))] * 2)])
        pair.assert_close()

    @both_engines
    def test_vectors_are_scaled_too(self, engine):
        param = np.array([3.0, 4.0])
        polyopt.Optimizer([param], LARS(trust_coefficient=0.1), engine=engine).step([param * 7])
        np.testing.assert_allclose(param, [2.7, 3.6])
