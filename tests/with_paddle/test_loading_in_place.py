"""State that Paddle's loaders, wrappers and scripts fill, replace or free behind a step's back."""

import gc
import warnings
import weakref

import numpy as np
import paddle
import pytest
from paddle_runs import (
    GRADS,
    Net,
    assert_follows,
    assert_identical,
    assert_same_state,
    new_process,
    parameters,
    run,
    since,
    tensors_of,
    through_file,
    train,
    values,
    without_kernels,
)

import polyopt
import polyopt_paddle
from polyopt_paddle import Optimizer

flex = since("3.2", "flex checkpoints")
DROP_INS = ["Momentum", "Adagrad", "Adadelta", "Adam", "AdamW", "Adamax", "RMSProp", "Lamb"]
DROP_INS += ["NAdam", "RAdam", "ASGD", "Rprop"]


def create_state(optimizer, params):
    with new_process():
        optimizer._create_accumulators(paddle.static.default_main_program().global_block(), params)


def built(make, dtype="float32"):
    with new_process():
        model = Net()
    model.to(dtype=dtype)
    return model, make(model)


def steps(model, optimizer, numbers):
    """Train on given gradients, since half precision has few kernels on the CPU."""
    grads = [Net.first_weights(model, seed) for seed in numbers]
    return run(optimizer, model.parameters(), grads)


def through_flex(folder, saving, loading):
    """Make the calls of PaddleFormers' Trainer."""
    (model, optimizer), (other, resumed) = saving, loading
    saved = optimizer.sharded_state_dict(model.sharded_state_dict())
    paddle.distributed.save_state_dict(saved, str(folder))
    create_state(resumed, other.parameters())
    paddle.distributed.load_state_dict(
        resumed.sharded_state_dict(other.sharded_state_dict()), str(folder)
    )
    other.set_state_dict(model.state_dict())


def adamw(library, **more):
    return lambda model: library.AdamW(0.01, parameters=model.parameters(), **more)


def following(rule, **more):
    return lambda model: Optimizer(model.parameters(), rule, model=model, **more)


FLEX = {
    "AdamW": (adamw(polyopt_paddle), "float32"),
    "AdamW with masters": (adamw(polyopt_paddle, multi_precision=True), "bfloat16"),
    "Momentum": (lambda x: polyopt_paddle.Momentum(0.01, parameters=x.parameters()), "float32"),
    "the rule AdamW": (following(polyopt.AdamW()), "float32"),
    "Adafactor": (following(polyopt.Adafactor()), "float32"),
    "Prodigy": (following(polyopt.Prodigy()), "float32"),
    "schedule-free": (following(polyopt.ScheduleFreeAdamW()), "float32"),
    "rounded": (following(polyopt.SGD(momentum=0.9), rounding="stochastic"), "bfloat16"),
}


@flex
@pytest.mark.parametrize("stepped", [0, 2], ids=["new", "in the middle of another run"])
@pytest.mark.parametrize("case", FLEX)
def test_a_run_goes_on_from_a_flex_checkpoint(tmp_path, case, stepped):
    first, second = built(*FLEX[case]), built(*FLEX[case])
    steps(*first, range(1, 6))
    steps(*second, range(20, 20 + stepped))
    through_flex(tmp_path, first, second)
    assert_identical(steps(*second, range(6, 9)), steps(*first, range(6, 9)))
    assert_identical(tensors_of(second[1].state_dict()), tensors_of(first[1].state_dict()))


@flex
def test_a_flex_checkpoint_keeps_the_evaluation_mode(tmp_path):
    first, second = built(*FLEX["schedule-free"]), built(*FLEX["schedule-free"])
    steps(*first, range(1, 6))
    first[1].eval()
    through_flex(tmp_path, first, second)
    for _, optimizer in first, second:
        optimizer.train()
    assert_identical(steps(*second, range(6, 9)), steps(*first, range(6, 9)))


@flex
@pytest.mark.parametrize("order", [1, -1], ids=["from the native class", "to it"])
def test_a_flex_checkpoint_is_the_native_one(tmp_path, order):
    first, second = (built(adamw(each)) for each in (paddle.optimizer, polyopt_paddle)[::order])
    with new_process():
        start = steps(*first, range(1, 6))
    through_flex(tmp_path, first, second)
    assert_follows(steps(*second, range(6, 9)), steps(*first, range(6, 9)), start, 1e-4)
    assert_same_state(second[1].state_dict(), first[1].state_dict(), 5e-5)


@flex
def test_a_flex_checkpoint_with_masters_goes_on_stochastically_without_them(tmp_path):
    """This rule has the same keys with masters and without, so Paddle's loader takes it."""
    rule = polyopt.ScheduleFreeAdamW(lr=1e-4)
    first = built(following(rule, master_weights=True), "bfloat16")
    steps(*first, range(1, 4))
    found = []
    for more in {}, {"rounding": "stochastic"}, {"rounding": "nearest"}:
        second = built(following(rule, **more), "bfloat16")
        through_flex(tmp_path / str(len(found)), first, second)
        found.append(steps(*second, range(4, 12)))
    assert_identical(found[0], found[1])
    assert not np.array_equal(found[0][0], found[2][0])


@since("3.3", "a loader that raises for a missing key")
def test_a_flex_checkpoint_with_masters_and_other_keys_is_refused_without_them(tmp_path):
    first = built(following(polyopt.AdamW(), master_weights=True), "bfloat16")
    steps(*first, range(1, 4))
    with pytest.raises(KeyError, match="polyopt_0"):
        through_flex(tmp_path, first, built(following(polyopt.AdamW()), "bfloat16"))


def filled(state, folder, saved):
    """Paddle's loader takes no nested dictionary, so master weights go among the other tensors."""
    source, target = ({**each, **each.get("master_weights", {})} for each in (saved, state))
    for each in source, target:
        each.pop("master_weights", None)
    paddle.distributed.save_state_dict(source, str(folder))
    paddle.distributed.load_state_dict(target, str(folder))
    return state


def unpadded(state):
    """Return a state dict as version 0.1.0 wrote it."""
    text = state["polyopt"].numpy().tobytes().rstrip()
    return state | {"polyopt": paddle.to_tensor(np.frombuffer(text, np.uint8))}


IN_PLACE = {
    "AdamW": (following(polyopt.AdamW()), "float32"),
    "masters": (following(polyopt.AdamW(), master_weights=True), "bfloat16"),
    "Prodigy": FLEX["Prodigy"],
    "schedule-free": FLEX["schedule-free"],
    "rounded": FLEX["rounded"],
}


@flex
@pytest.mark.parametrize("then_set", [False, True], ids=["alone", "with set_state_dict"])
@pytest.mark.parametrize("case", IN_PLACE)
def test_optimizer_follows_a_state_dict_that_is_filled_in_place(tmp_path, case, then_set):
    first, second = built(*IN_PLACE[case]), built(*IN_PLACE[case])
    steps(*first, range(1, 13))
    first[1].eval()
    second[0].set_state_dict(first[0].state_dict())
    state = filled(second[1].state_dict(), tmp_path, first[1].state_dict())
    if then_set:
        second[1].set_state_dict(state)
    for _, optimizer in first, second:
        optimizer.train()
    assert_identical(steps(*second, range(13, 16)), steps(*first, range(13, 16)))
    assert_identical(tensors_of(second[1].state_dict()), tensors_of(first[1].state_dict()))


@flex
@pytest.mark.parametrize("then_set", [False, True], ids=["alone", "with set_state_dict"])
def test_an_entry_without_padding_loads_over_a_longer_one_and_keeps_its_form(tmp_path, then_set):
    first = built(following(polyopt.AdamW(), rounding="nearest"), "bfloat16")
    second = built(following(polyopt.AdamW()), "bfloat16")
    steps(*first, range(1, 4))
    second[0].set_state_dict(first[0].state_dict())
    state = filled(second[1].state_dict(), tmp_path, unpadded(first[1].state_dict()))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* to nearest", polyopt.MigrationWarning)
        if then_set:
            second[1].set_state_dict(state)
        assert_identical(steps(*second, range(4, 8)), steps(*first, range(4, 8)))


@flex
@pytest.mark.parametrize("rule", [polyopt.AdamW(), polyopt.SGD(momentum=0.9)], ids=["AdamW", "SGD"])
def test_a_load_in_place_that_missed_the_keys_of_master_weights_is_refused(tmp_path, rule):
    first = built(following(rule, master_weights=True), "bfloat16")
    model, optimizer = built(following(rule), "bfloat16")
    steps(*first, range(1, 4))
    before = values(model.parameters())
    state, saved = optimizer.state_dict(), first[1].state_dict()
    filled({key: state[key] for key in state.keys() & saved.keys()}, tmp_path, saved)
    for go_on in (
        lambda: optimizer.apply_gradients([(x, x.detach()) for x in model.parameters()]),
        lambda: steps(model, optimizer, [4]),
        lambda: optimizer.set_state_dict(state),
    ):
        with pytest.raises(polyopt.CheckpointError, match="state was not filled"):
            go_on()
    assert_identical(values(model.parameters()), before)


HELD = {
    "AdamW": adamw(polyopt_paddle),
    "ASGD": lambda x: polyopt_paddle.ASGD(0.01, batch_num=3, parameters=x.parameters()),
    "NAdam": lambda x: polyopt_paddle.NAdam(0.01, parameters=x.parameters()),
    "Prodigy": FLEX["Prodigy"][0],
    "schedule-free": FLEX["schedule-free"][0],
    "operator": lambda x: without_kernels(adamw(polyopt_paddle)(x)),
    "foreach": following(polyopt.RAdam(), engine="foreach"),
    "dampened": following(polyopt.SGD(lr=0.1, momentum=0.9, dampening=0.5)),
}


@pytest.mark.parametrize("taken", [0, 3], ids=["before the first step", "at the saved step"])
@pytest.mark.parametrize("case", HELD)
def test_a_state_dict_stays_live_over_later_steps(case, taken):
    first, second = built(HELD[case]), built(HELD[case])
    create_state(second[1], [] if isinstance(second[1], Optimizer) else second[0].parameters())
    steps(*second, range(1, 1 + taken))
    held = second[1].state_dict()
    steps(*second, range(1 + taken, 7))
    steps(*first, range(1, 4))
    exposed, saved = tensors_of(held), through_file(first[1].state_dict())
    twin = built(HELD[case])
    steps(*twin, range(1, 7))
    assert_identical(exposed, tensors_of(twin[1].state_dict()))

    for key in held:
        held[key].set_value(saved[key])
    del held
    second[0].set_state_dict(first[0].state_dict())
    assert_identical(steps(*second, range(7, 10)), steps(*first, range(7, 10)))


def test_later_steps_let_go_of_a_state_dict_that_the_script_has_dropped():
    model, optimizer = built(following(polyopt.AdamW()))
    state = optimizer.state_dict()
    steps(model, optimizer, [1])
    copies = [weakref.ref(x) for key, x in state.items() if "moment" not in key]
    del state
    steps(model, optimizer, [2] * 100)
    assert [each() for each in copies] == [None] * len(copies)


def drop_in(library, name):
    params, more = parameters(), {"batch_num": 3} if name == "ASGD" else {}
    return getattr(library, name)(0.01, parameters=params, **more), params


@pytest.mark.parametrize("name", DROP_INS)
def test_a_drop_in_follows_a_state_dict_that_is_filled_in_place(name):
    (optimizer, params), (resumed, others) = (drop_in(polyopt_paddle, name) for _ in "ab")
    for param, value in zip(others, run(optimizer, params, GRADS[:5]), strict=True):
        param.set_value(value)
    saved = through_file(optimizer.state_dict())
    create_state(resumed, others)
    assert resumed.state_dict().keys() == saved.keys()
    for key, tensor in resumed.state_dict().items():
        tensor.set_value(saved[key])
    assert_identical(run(resumed, others, GRADS[5:9]), run(optimizer, params, GRADS[5:9]))
    assert_identical(tensors_of(resumed.state_dict()), tensors_of(optimizer.state_dict()))


@pytest.mark.parametrize("how", ["set_value", "replaced", "set_state_dict"])
@pytest.mark.parametrize(("name", "kind"), [("Momentum", "velocity"), ("AdamW", "moment1")])
def test_state_assigned_before_the_first_step_is_kept(name, kind, how):
    results = []
    for library in polyopt_paddle, paddle.optimizer:
        optimizer, params = drop_in(library, name)
        create_state(optimizer, params)
        value = paddle.full_like(params[0], 5.0)
        if how == "set_value":
            optimizer._accumulators[kind]["p0"].set_value(value)
        elif how == "replaced":
            value.name = f"p0_{kind}_0"
            optimizer._accumulators[kind]["p0"] = value
        else:
            optimizer.set_state_dict(optimizer.state_dict() | {f"p0_{kind}_0": value})
        results.append((run(optimizer, params, GRADS[:3]), optimizer.state_dict()))
    (found, state), (expected, native) = results
    assert_follows(found, expected, limit=1e-4)
    assert_same_state(state, native, 5e-5)


def test_first_values_that_were_not_assigned_follow_weights_that_are_loaded_later():
    rule, results = polyopt.ScheduleFreeAdamW(), []
    for weights_first in True, False:
        params = parameters()
        optimizer = Optimizer(params, rule)
        if not weights_first:
            optimizer.state_dict()
        for param in params:
            param.set_value(param.numpy() + 1)
        for key, tensor in optimizer.state_dict().items():
            if "second_moment" in key:
                tensor.set_value(paddle.full_like(tensor, 4.0))
        results.append(run(optimizer, params, GRADS[:3]))
    assert_identical(*results)
    params = parameters([each + 1 for each in values(parameters())])
    unassigned = run(Optimizer(params, rule), params, GRADS[:3])
    assert not np.allclose(results[0][0], unassigned[0], atol=1e-4)


def test_powers_that_fit_no_step_are_refused_until_state_is_loaded():
    optimizer, params = drop_in(polyopt_paddle, "Adam")
    before = run(optimizer, params, GRADS[:2])
    saved = through_file(optimizer.state_dict())
    optimizer.state_dict()["p0_beta1_pow_acc_0"].set_value(np.float32([0.9**30]))
    with pytest.raises(polyopt.CheckpointError, match="pow_acc' of parameter 'p0'"):
        run(optimizer, params, GRADS[2:3])
    assert_identical(values(params), before)
    optimizer.set_state_dict(saved)
    twin, others = drop_in(polyopt_paddle, "Adam")
    assert_identical(run(optimizer, params, GRADS[2:4]), run(twin, others, GRADS[:4]))


@pytest.mark.parametrize("engine", ["auto", "foreach", "eager"])
def test_offloaded_state_is_freed_and_the_run_goes_on_from_its_copy(engine):
    """PaddleNLP's Trainer replaces each tensor so, to offload it and to bring it back."""
    sides = [parameters(dtype="float16") for _ in "ab"]
    optimizer, twin = (
        Optimizer(each, polyopt.AdamW(), master_weights=True, engine=engine) for each in sides
    )
    run(optimizer, sides[0], GRADS[:2])
    old = []
    for held in optimizer._accumulators["moment1"], optimizer._master_weights:
        for key in list(held):
            old.append(weakref.ref(held[key]))
            held[key] = held[key].clone()
    gc.collect()
    assert [each() for each in old] == [None] * 2 * len(sides[0])
    assert_identical(run(optimizer, sides[0], GRADS[2:4]), run(twin, sides[1], GRADS[:4]))
    assert_identical(tensors_of(optimizer.state_dict()), tensors_of(twin.state_dict()))


@pytest.mark.parametrize("how", ["clear", "assign"])
def test_cleared_state_is_freed_and_starts_afresh(how):
    optimizer, params = drop_in(polyopt_paddle, "AdamW")
    others = parameters(run(optimizer, params, GRADS[:2]))
    old = weakref.ref(optimizer.state_dict()["p0_moment1_0"])
    assert old() is not None
    if how == "clear":
        optimizer._accumulators.clear()
    else:
        optimizer._accumulators = {}
    gc.collect()
    assert old() is None
    fresh = polyopt_paddle.AdamW(0.01, parameters=others)
    assert_identical(run(optimizer, params, GRADS[2:4]), run(fresh, others, GRADS[2:4]))


def test_state_that_is_taken_out_must_be_put_back():
    (optimizer, params), (twin, others) = (drop_in(polyopt_paddle, "AdamW") for _ in "ab")
    before = run(optimizer, params, GRADS[:2])
    taken = optimizer._accumulators["moment1"].pop("p0")
    with pytest.raises(ValueError, match="'first_moment', which parameter 'p0'"):
        run(optimizer, params, GRADS[2:3])
    assert_identical(values(params), before)
    optimizer._accumulators["moment1"]["p0"] = taken
    assert_identical(run(optimizer, params, GRADS[2:4]), run(twin, others, GRADS[:4]))


def distributed(make):
    with new_process():
        model = Net()
    mesh = paddle.distributed.ProcessMesh([0], dim_names=["x"])
    paddle.distributed.shard_layer(model, mesh)
    return model, make(model)


@pytest.mark.parametrize(
    "when",
    ["before it is wrapped", "afterwards", pytest.param("in place", marks=flex), "never wrapped"],
)
def test_a_drop_in_saves_and_resumes_under_shard_optimizer(tmp_path, when):
    wrap = (lambda x: x) if when == "never wrapped" else paddle.distributed.shard_optimizer
    native_model, native = distributed(adamw(paddle.optimizer))
    model, optimizer = distributed(adamw(polyopt_paddle))
    native, optimizer = wrap(native), wrap(optimizer)
    with new_process():
        train(native_model, native, range(3))
    train(model, optimizer, range(3))
    saved = {key: tensor.clone() for key, tensor in optimizer.state_dict().items()}
    assert_identical(tensors_of(saved), tensors_of(native.state_dict()))

    other, resumed = distributed(adamw(polyopt_paddle))
    if when == "before it is wrapped":
        resumed.set_state_dict(saved)
    resumed = wrap(resumed)
    if when == "in place":
        paddle.distributed.save_state_dict(saved, str(tmp_path))
        paddle.distributed.load_state_dict(resumed.state_dict(), str(tmp_path))
    elif when != "before it is wrapped":
        resumed.set_state_dict(saved)
    other.set_state_dict(model.state_dict())
    assert_identical(train(other, resumed, range(3, 6)), train(native_model, native, range(3, 6)))
    assert_identical(tensors_of(resumed.state_dict()), tensors_of(native.state_dict()))


def test_shard_optimizer_goes_on_from_the_steps_that_a_drop_in_took_itself():
    (model, optimizer), (other, twin) = (built(adamw(polyopt_paddle)) for _ in "ab")
    start = train(model, optimizer, range(3))
    wrapped = paddle.distributed.shard_optimizer(optimizer)
    found = train(model, wrapped, range(3, 6))
    assert_follows(found, train(other, twin, range(6)), start, 1e-4)
    assert_same_state(optimizer.state_dict(), twin.state_dict(), 5e-5)
    assert {x.step for x in polyopt_paddle.export(model, optimizer).state.values()} == {6}


def test_what_shard_optimizer_would_pass_over_is_refused():
    _, optimizer = built(adamw(polyopt_paddle))
    optimizer.max_grad_norm = 1.0
    with pytest.raises(RuntimeError, match="max_grad_norm"):
        paddle.distributed.shard_optimizer(optimizer)
    optimizer.max_grad_norm = None
    wrapped = paddle.distributed.shard_optimizer(optimizer)
    with pytest.raises(RuntimeError, match="max_grad_norm"):
        wrapped.max_grad_norm = 1.0
    with pytest.raises(RuntimeError, match=r"set\(\)"):
        wrapped.set(eps=1.0)


def test_optimizer_refuses_distributed_parameters_that_need_state():
    with pytest.raises(ValueError, match=r"distributed tensor, .* use a drop-in"):
        distributed(following(polyopt.Lion()))


def test_an_early_state_dict_leaves_no_trace_in_the_recorded_orientation():
    model = paddle.nn.Linear(4, 3)
    optimizer = polyopt_paddle.Optimizer(model.parameters(), polyopt.Adam())
    optimizer.state_dict()
    model.to(dtype="bfloat16")
    assert b'"transposed"' in optimizer.state_dict()["polyopt"].numpy().tobytes()
