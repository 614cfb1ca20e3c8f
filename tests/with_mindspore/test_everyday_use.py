"""What training scripts and wrappers do to an optimizer after building it."""

import mindspore
import numpy as np
import pytest
from mindspore import Parameter, Tensor, nn, ops
from ms_runs import parameters, run, values

import polyopt
import polyopt_mindspore
import problems

GRADS = problems.gradients(3)


def drop_in(**settings):
    return polyopt_mindspore.Adam(parameters(), 0.01, **{"weight_decay": 0.1} | settings)


def general():
    return polyopt_mindspore.Optimizer(parameters(), polyopt.Adam(lr=0.01))


def outcome(optimizer):
    run(optimizer, GRADS)
    return np.concatenate([each.ravel() for each in values(optimizer.parameters)])


def number(value):
    return Tensor(value, mindspore.float32)


REPLACEMENTS = {
    "learning_rate": lambda _: Parameter(number(0.5), name="learning_rate"),
    "global_step": lambda _: Parameter(Tensor([5], mindspore.int32), name="global_step"),
    "weight_decay": lambda _: number(0.5),
    "eps": lambda _: number(0.5),
    "use_amsgrad": lambda _: True,
    "decay_flags": lambda old: (False,) * len(old),
    "moment1": lambda old: old.clone("fresh", init="ones"),
}


@pytest.mark.parametrize(
    ("build", "name"),
    [(drop_in, name) for name in REPLACEMENTS] + [(general, name) for name in [*REPLACEMENTS][:3]],
)
def test_replacing_what_was_read_at_construction_is_refused(build, name):
    optimizer = build()
    with pytest.raises(ValueError, match=f"read '{name}' when it was built"):
        setattr(optimizer, name, REPLACEMENTS[name](getattr(optimizer, name)))
    np.testing.assert_array_equal(outcome(optimizer), outcome(build()))


def test_assignments_that_a_step_follows_or_that_change_nothing_are_taken():
    optimizer, expected = drop_in(), polyopt_mindspore.Adam(parameters(), 0.5, weight_decay=0.1)
    optimizer.learning_rate = number(0.5)
    optimizer.weight_decay, optimizer.eps, optimizer.note = 0.1, 1e-8, "mine"
    np.testing.assert_array_equal(outcome(optimizer), outcome(expected))


@pytest.mark.parametrize("settings", [{}, {"weight_decay": 0.0, "loss_scale": 8.0}])
def test_the_lars_wrapper_cannot_apply_decay_or_a_loss_scale_a_second_time(settings):
    with pytest.raises(ValueError, match=r"use the rule polyopt\.LARS"):
        nn.LARS(drop_in(**settings))


def test_an_option_can_be_set_from_a_tensor():
    optimizer = polyopt_mindspore.Optimizer(parameters(), polyopt.Adafactor())
    optimizer.set(global_norm=number(5.0))
    assert optimizer.rule == polyopt.Adafactor(global_norm=5.0)


def moved_to(optimizer, position):
    ops.assign(optimizer.global_step, Tensor([position], mindspore.int32))


@pytest.mark.parametrize(("taken", "position"), [(0, 100), (3, 0), (3, 50)])
@pytest.mark.parametrize("rule", [polyopt.Adam(), polyopt.NAdam(), polyopt.ScheduleFreeAdamW()])
def test_moving_global_step_moves_the_schedule_and_not_the_step_counts(rule, taken, position):
    lrs = [0.01 + 0.001 * step for step in range(110)]
    moved, expected = (
        polyopt_mindspore.Optimizer(parameters(), rule, learning_rate=each)
        for each in (lrs, lrs[:taken] + lrs[position:])
    )
    run(moved, GRADS[:taken])
    run(expected, GRADS[:taken])
    moved_to(moved, position)
    np.testing.assert_array_equal(outcome(moved), outcome(expected))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Momentum", {"momentum": 0.9}),
        ("AdamWeightDecay", {"beta2": 0.9375}),  # exact in the native class's float32
        ("RMSProp", {"momentum": 0.9, "centered": True}),
    ],
)
def test_winding_global_step_back_keeps_the_state(name, settings):
    def course(module):
        optimizer = getattr(module, name)(parameters(), 0.01, **settings)
        run(optimizer, GRADS)
        moved_to(optimizer, 0)
        if module is polyopt_mindspore:  # New memory makes the next step check its state anew.
            optimizer.parameters[0].set_data(Tensor(values(optimizer.parameters)[0]))
        return outcome(optimizer)

    np.testing.assert_allclose(course(polyopt_mindspore), course(nn), rtol=1e-5, atol=1e-6)
