"""What training scripts and wrappers do to an optimizer between steps."""

import numpy as np
import paddle
import pytest
from paddle.regularizer import L1Decay, L2Decay
from paddle_runs import (
    GRADS,
    START,
    assert_follows,
    assert_identical,
    new_process,
    parameters,
    run,
    values,
    wave,
)

import polyopt
import polyopt_paddle
from polyopt_paddle import Optimizer

BETAS = (0.75, 0.9375)
BUILDERS = {
    "drop-in": lambda params: polyopt_paddle.AdamW(0.02, *BETAS, parameters=params),
    "Optimizer": lambda params: Optimizer(params, polyopt.AdamW(lr=0.02, betas=BETAS)),
}


def native(params):
    return paddle.optimizer.AdamW(0.02, *BETAS, parameters=params)


def edited_midway(build, edit):
    with new_process():
        params = parameters()
        params[3].regularizer = L2Decay(0.1)
        first = {"params": params[:2], "weight_decay": 0.5, "name": "backbone"}
        optimizer = build([first, {"params": params[2:]}])
        run(optimizer, params, GRADS[:3])
        edit(optimizer._param_groups, params)
        return run(optimizer, params, GRADS[3:6])


EDITS = {
    "an option": lambda groups, _: groups[0].update(weight_decay=2.0),
    "an inherited option": lambda groups, _: groups[1].update(weight_decay=2.0),
    "a group removed": lambda groups, _: groups.pop(0),
    "the groups reversed": lambda groups, _: groups.reverse(),
    "a group replaced": lambda groups, _: groups.append(groups.pop() | {"weight_decay": 2.0}),
    "a regularizer": lambda _, params: setattr(params[3].regularizer, "_coeff", 2.0),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_edits_reach_the_step_as_they_do_the_native_one(build, edit):
    assert_follows(edited_midway(build, edit), edited_midway(native, edit))


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_what_was_set_for_a_group_stays_with_it(build):
    params = parameters()
    optimizer = build([{"params": params[:2]}, {"params": params[2:]}])
    optimizer.set(lr=0.5, eps=0.25, group=0)
    optimizer._param_groups = [dict(group) for group in reversed(optimizer._param_groups)]
    assert [(rule.lr, rule.eps) for _, rule in optimizer.groups] == [(0.02, 1e-8), (0.5, 0.25)]


def test_a_refused_group_leaves_what_was_set():
    params = parameters()
    optimizer = Optimizer(params[:2], polyopt.Adam())
    optimizer.set(eps=paddle.to_tensor(0.25))
    with pytest.raises(ValueError, match="eps must be"):
        optimizer._add_param_group({"params": params[2:], "eps": -1.0})
    assert optimizer.rule == polyopt.Adam(eps=0.25)


def test_a_groups_constant_lr_can_be_edited_and_set_in_turn():
    optimizer = Optimizer([{"params": parameters(), "lr": 0.5}], polyopt.SGD())
    (group,) = optimizer._param_groups
    group["lr"] = lr = 0.25
    assert optimizer.rule.lr == lr
    optimizer.set(lr=0.125)
    assert (optimizer.rule.lr, group["lr"]) == (0.125, 0.125)
    group["lr"] = lr
    assert optimizer.rule.lr == lr


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda group: group.update(rule=polyopt.Lamb()), "cannot have its 'rule' replaced"),
        (lambda group: group.pop("eps"), "cannot have its 'eps' replaced or removed"),
        (lambda group: group.update(eps=-1.0), "eps must be"),
        (lambda group: group.update(beta1=0.5), "no option 'beta1'"),
    ],
)
def test_an_edit_that_cannot_be_followed_is_refused(edit, message):
    params = parameters()
    optimizer = Optimizer([{"params": params, "eps": 1e-6}], polyopt.AdamW())
    edit(optimizer._param_groups[0])
    with pytest.raises((TypeError, ValueError), match=message):
        run(optimizer, params, GRADS[:1])
    assert_identical(values(params), START)


@pytest.mark.parametrize("name", ["Momentum", "Adam", "NAdam", "RAdam", "RMSProp"])
def test_with_l1_decay_only_weights_that_round_to_either_side_of_zero_part(name):
    def course(module):
        with new_process():
            params = parameters()
            beta2 = {"beta2": float(np.float32(0.999))} if name.endswith("Adam") else {}
            optimizer = getattr(module, name)(
                wave(), parameters=params, weight_decay=L1Decay(0.05), **beta2
            )
            steps = [run(optimizer, params, [grads]) for grads in GRADS]
        return np.array([np.concatenate([each.ravel() for each in step]) for step in steps])

    found, expected = course(polyopt_paddle), course(paddle.optimizer)
    flips = np.sign(found) != np.sign(expected)
    # A weight is compared up to and including the step at which its signs first differ.
    compared = flips.cumsum(0) - flips == 0
    assert flips.any(0).mean() < 0.02
    assert abs(found - expected)[compared].max() < 1e-5 * abs(expected[-1] - expected[0]).max()


def test_a_static_program_refuses_the_state_of_another_algorithm(tmp_path):
    def program(rule):
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.utils.unique_name.guard(), paddle.static.program_guard(main, startup):
            loss = paddle.nn.Linear(4, 1)(paddle.static.data("x", [2, 4])).mean()
            polyopt_paddle.Optimizer(None, rule).minimize(loss)
        paddle.static.Executor().run(startup)
        return main

    paddle.enable_static()
    try:
        with paddle.static.scope_guard(paddle.static.Scope()):
            paddle.static.save(program(polyopt.Adam()), str(tmp_path / "run"))
            paddle.static.load(program(polyopt.Adam()), str(tmp_path / "run"))
            with pytest.raises(AssertionError, match="Lamb_step"):
                paddle.static.load(program(polyopt.Lamb()), str(tmp_path / "run"))
    finally:
        paddle.disable_static()
