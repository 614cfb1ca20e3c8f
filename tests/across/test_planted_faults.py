"""Wrong rules and wrong dialects, planted one at a time. The checks must catch each."""

import dataclasses
import itertools
from dataclasses import replace

import pytest

import polyopt
from polyopt.frameworks.catalogue import CLASSES
from polyopt.frameworks.constructor import Constructor
from polyopt.frameworks.torch.optimizers import DIALECTS
from polyopt.model.entries import Count, Stored
from polyopt.rules import BUILT_IN
from polyopt.testing import assert_equivalent, check_rule
from polyopt.testing.trajectories import (
    TOLERANCE,
    Problem,
    first_difference,
    from_constructor,
    from_rule,
    run_trajectory,
)

DTYPES = ("float32", "float64", "bfloat16", "float16")
MATRICES = [(12, 7), (8, 8)]
NEAR = [
    (polyopt.AdamW(weight_decay=0), polyopt.AdamW(weight_decay=0.1)),
    (polyopt.AdamW(), polyopt.AdamW(weight_decay=0.0101)),
    (polyopt.Adam(weight_decay=0.01), polyopt.AdamW()),
    (polyopt.Adam(), polyopt.Adam(eps=1e-7)),
    (polyopt.Adam(), polyopt.Adam(eps_before_correction=True)),
    (polyopt.Adam(), polyopt.Adam(amsgrad=True)),
    (polyopt.Adam(), polyopt.Adam(lr=1.001e-3)),
    (polyopt.SGD(momentum=0.9), polyopt.SGD(momentum=0.9, nesterov=True)),
    (polyopt.SGD(lr=0.01), polyopt.ASGD(lambd=1e-6)),
    (polyopt.ASGD(t0=100), polyopt.ASGD(t0=200)),
    (polyopt.Rprop(), polyopt.Rprop(step_sizes=(1e-6, 40))),
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.slow(keep=4)
def test_every_pair_of_rules_is_told_apart(dtype):
    rules = [cls(lr=1e-3) for cls in BUILT_IN if cls is not polyopt.SAG] + [polyopt.SAG(batches=2)]
    for pair in [*itertools.combinations(rules, 2), *NEAR]:
        with pytest.raises(AssertionError, match=r"first differ|cannot tell|different rules"):
            assert_equivalent(*pair, dtype=dtype, shapes=MATRICES, steps=4)


@pytest.mark.parametrize("dtype", DTYPES)
def test_equal_updates_still_pass(dtype):
    assert_equivalent(polyopt.Adam(), polyopt.AdamW(weight_decay=0), dtype=dtype, steps=10)
    assert_equivalent(polyopt.SGD(lr=0.1), polyopt.SAG(lr=0.1), dtype=dtype, steps=10)


def test_a_native_class_passes_in_bfloat16_unless_its_update_changes_there():
    assert_equivalent("torch.AdamW", polyopt.AdamW(), dtype="bfloat16")
    with pytest.raises(AssertionError, match="first differ"):
        assert_equivalent("torch.Adafactor", polyopt.Adafactor(), dtype="bfloat16")


def test_a_lr_that_rounding_would_hide_is_refused():
    with pytest.raises(AssertionError, match="cannot tell"):
        assert_equivalent(polyopt.SGD(lr=1e-6), polyopt.SGD(lr=1.001e-6))


def test_so_is_an_option_of_ones_own_rule_that_the_problem_does_not_show():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Own(polyopt.AdamW):
        pass

    with pytest.raises(AssertionError, match="differ in weight_decay"):
        assert_equivalent(Own(weight_decay=1e-5), Own(weight_decay=0))


def with_two_sets(to_eval, to_train):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class TwoSets(polyopt.Rule):
        lr: float = 0.01

        def init(self, xp, param):
            return {"gap": xp.zeros_like(param)}

        def update(self, xp, param, grad, state, step):
            return param - self.lr * grad, {"gap": state["gap"] + self.lr * grad}

        def to_eval(self, xp, param, state):
            return to_eval(param, state["gap"])

        def to_train(self, xp, param, state):
            return to_train(param, state["gap"])

    return TwoSets()


@pytest.mark.parametrize(
    "to_train", [lambda p, gap: p, lambda p, gap: p + gap, lambda p, gap: p - 0.999 * gap]
)
def test_weights_that_train_does_not_restore_are_caught(to_train):
    check_rule(with_two_sets(lambda p, gap: p + gap, lambda p, gap: p - gap), frameworks=())
    with pytest.raises(AssertionError, match=r"eval\(\) and train\(\).*must undo"):
        check_rule(with_two_sets(lambda p, gap: p + gap, to_train), frameworks=())


def with_entries(*entries):
    return lambda dialect: replace(dialect, entries=(Count("step"), *entries))


def with_fixed(**options):
    return lambda dialect: replace(dialect, fixed=options)


def with_arguments(**arguments):
    return lambda dialect: replace(dialect, arguments=dict(dialect.arguments) | arguments)


WRONG_DIALECTS = {
    "exchanged moments": (
        "Adam",
        with_entries(Stored("exp_avg", "second_moment"), Stored("exp_avg_sq", "first_moment")),
    ),
    "exchanged averages": (
        "Adadelta",
        with_entries(Stored("square_avg", "delta_average"), Stored("acc_delta", "square_average")),
    ),
    "a state left out": ("Adamax", with_entries(Stored("exp_avg", "first_moment"))),
    "epsilon's place": ("Adam", with_fixed(eps_before_correction=True)),
    "no bias correction": ("AdamW", with_fixed(bias_correction=False)),
    "epsilon in the root": ("RMSprop", with_fixed(eps_inside_root=True)),
    "the rate in the momentum": ("RMSprop", with_fixed(lr_in_momentum=True)),
    "exchanged arguments": ("RMSprop", with_arguments(alpha="momentum", momentum="alpha")),
    "a wrong default": ("Adagrad", lambda x: replace(x, defaults={**x.defaults, "eps": 1e-8})),
    "another rule": ("RAdam", lambda dialect: replace(dialect, rule=polyopt.Adam)),
}


@pytest.mark.parametrize(("name", "spoil"), WRONG_DIALECTS.values(), ids=WRONG_DIALECTS)
def test_a_wrong_dialect_is_caught(name, spoil, monkeypatch):
    """This is the comparison that `assert_equivalent` makes, in a process that has the fault."""
    native, problem = CLASSES[f"torch.{name}"], Problem(steps=8)
    given = {"momentum": 0.5} if name == "RMSprop" else {}

    def difference():
        rule = native._replace(dialect=DIALECTS[name]).rule(given)
        try:
            found = run_trajectory(
                "torch", from_constructor(Constructor(native.path, [{}], given)), problem
            )
        except polyopt.CheckpointError as refusal:
            return str(refusal)
        return first_difference(
            found, run_trajectory("numpy", from_rule(rule), problem), problem, TOLERANCE
        )

    assert difference() is None
    monkeypatch.setitem(DIALECTS, name, spoil(DIALECTS[name]))
    assert difference() is not None
