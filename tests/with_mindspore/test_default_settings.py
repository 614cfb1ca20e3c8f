"""Under default settings, half precision learns and nothing that a script asks for is ignored."""

import collections
import dataclasses
import gc
import warnings
import weakref

import mindspore
import numpy as np
import pytest
from mindspore import Tensor, nn, ops
from ms_runs import (
    assert_same,
    jitted,
    parameters,
    run,
    saved,
    tensors,
    through_file,
    value,
    values,
)

import polyopt
import polyopt_mindspore
import problems
from polyopt_mindspore import Optimizer, muon_groups

SHAPES = [(8, 4), (16,)]
WEIGHTS, GRADIENTS = problems.weights(SHAPES), problems.gradients(6, SHAPES)
ASSIGN = {
    "ops.assign": ops.assign,
    "set_data": lambda parameter, tensor: parameter.set_data(tensor),
}
OTHER_WAYS = {
    "assign_value": lambda parameter, tensor: parameter.assign_value(tensor),
    "indexing": lambda parameter, tensor: parameter.__setitem__(..., tensor),
}
DROP_INS = {
    "SGD": {"momentum": 0.9, "dampening": 0.5},
    "Momentum": {"learning_rate": 0.1, "momentum": 0.9},
    "Adagrad": {},
    "Adadelta": {},
    "Adam": {},
    "AdamWeightDecay": {},
    "AdaMax": {},
    "RMSProp": {"centered": True, "momentum": 0.5},
    "AdaFactor": {},
    "FTRL": {},
    "ASGD": {},
    "Rprop": {},
    "ProximalAdagrad": {},
}
ASSIGNED = {"stat": 0.0, "beta1_power": 0.9**5, "beta2_power": 0.999**5, "mean_square": 2.0}
SETTINGS = ("global_step", "learning_rate", "momentum", "afactor_step", "w0", "w1", "Parameter")


def assign_state(optimizer, assign, left_out=()):
    for key, parameter in optimizer.parameters_dict().items():
        if not key.startswith(SETTINGS + left_out):
            number = ASSIGNED.get(key.partition(".")[0], 0.25)
            assign(parameter, Tensor(np.full(parameter.shape, number, np.float32)))


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for key in expected:
        np.testing.assert_allclose(found[key], expected[key], rtol=1e-4, atol=1e-6, err_msg=key)


@pytest.mark.parametrize(
    ("name", "left_out", "how"),
    [(name, (), how) for name in DROP_INS for how in ASSIGN]
    + [("SGD", ("stat",), "ops.assign"), ("Adam", ("beta",), "set_data")]
    + [("Momentum", (), how) for how in OTHER_WAYS],
)
def test_a_drop_in_starts_from_assigned_state_as_its_class_does(name, left_out, how):
    results = []
    for library in polyopt_mindspore, nn:
        optimizer = getattr(library, name)(parameters(WEIGHTS), **DROP_INS[name])
        assign_state(optimizer, (ASSIGN | OTHER_WAYS)[how], left_out)
        run(optimizer, GRADIENTS[:3])
        results.append({k: x for k, x in saved(optimizer).items() if "$" not in k})
    assert_close(*results)


@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_a_graph_starts_from_assigned_state(name):
    ours, native = (
        getattr(each, name)(parameters(WEIGHTS), **DROP_INS[name])
        for each in (polyopt_mindspore, nn)
    )
    for optimizer, step in (ours, jitted(ours)), (native, native):
        assign_state(optimizer, ops.assign)
        run(step, GRADIENTS[:3])
    assert_close(saved(ours), saved(native))


@pytest.mark.parametrize("engine", ["auto", "foreach"])
@pytest.mark.parametrize("how", ASSIGN)
@pytest.mark.parametrize(
    "rule",
    [
        polyopt.SGD(lr=0.1, momentum=0.9, dampening=0.5),
        polyopt.Adam(lr=0.1, eps_before_correction=True),
        polyopt.Lion(),
        polyopt.Rprop(),
        polyopt.NAdam(),
        polyopt.ScheduleFreeAdamW(),
    ],
    ids=lambda rule: rule.name,
)
def test_optimizer_goes_on_from_the_assigned_state_of_another(rule, how, engine):
    first, second = (Optimizer(parameters(WEIGHTS), rule, engine=engine) for _ in "ab")
    run(first, GRADIENTS[:3])
    state = saved(first)
    # SGD's flag and Adam's beta powers tell that a run has started, even without the count.
    left_out = ("polyopt", "global_step") if rule.name in ("SGD", "Adam") else ("polyopt",)
    for key, parameter in second.parameters_dict().items():
        if key not in left_out:
            ASSIGN[how](parameter, Tensor(state[key]))
    for each in first, second:
        run(each, GRADIENTS[3:])
    found, expected = (
        {key: x for key, x in saved(each).items() if key not in ("polyopt", "global_step")}
        for each in (second, first)
    )
    assert_close(found, expected)


def test_first_values_that_were_not_assigned_follow_weights_that_are_loaded_later():
    results = []
    for start in WEIGHTS, problems.weights(SHAPES, seed=1):
        optimizer = Optimizer(params := parameters(start), polyopt.ScheduleFreeAdamW())
        for param, array in zip(params, WEIGHTS, strict=True):
            param.set_data(Tensor(array))
        ops.assign(optimizer.parameters_dict()["second_moment.w0"], ops.ones(SHAPES[0]))
        run(optimizer, GRADIENTS[:1])
        results.append(saved(optimizer))
    assert_same(*results)
    assert results[0]["second_moment.w0"].min() > 0.99


@pytest.mark.parametrize("stepped", [0, 2])
def test_state_that_the_script_replaces_is_freed(stepped, tmp_path):
    optimizer, twin = (polyopt_mindspore.Momentum(parameters(WEIGHTS), 0.1, 0.9) for _ in "ab")
    run(optimizer, GRADIENTS[:stepped])
    memory = value(optimizer.moments[0])
    optimizer.moments[0].set_data(Tensor.from_numpy(memory))
    optimizer.load_state_dict(saved(optimizer))  # It takes note of where the state lies.
    old, memory = weakref.ref(memory), None
    assert old() is not None
    optimizer.moments[0].set_data(Tensor(value(optimizer.moments[0])))
    gc.collect()
    assert old() is None
    run(optimizer, GRADIENTS[stepped:])
    run(twin, GRADIENTS)
    assert_same(saved(optimizer), saved(twin))


def half_ones():
    return parameters([np.ones(4096, np.float16)])


def small_steps(step, count=200):
    """Each is less than half the spacing of float16 numbers below 1."""
    run(step, [[np.ones(4096, np.float16)]] * count)


@pytest.mark.parametrize("engine", ["auto", "foreach", "eager"])
def test_half_precision_weights_learn(engine):
    optimizer = Optimizer(params := half_ones(), polyopt.SGD(lr=1e-4), engine=engine)
    small_steps(optimizer, 20)
    assert value(params[0]).mean(dtype=float) == pytest.approx(0.998, abs=1e-4)
    assert not any("master" in key for key in saved(optimizer))


@pytest.mark.parametrize("engine", ["auto", "foreach", "eager"])
def test_bfloat16_weights_learn(engine):
    (param,) = parameters([np.ones(4096, np.float32)])
    optimizer = Optimizer([param], polyopt.SGD(lr=1e-3), engine=engine)
    param.assign_value(ops.cast(param, mindspore.bfloat16))
    for _ in range(20):
        optimizer((ops.cast(ops.ones(4096), mindspore.bfloat16),))
    assert value(param).mean(dtype=float) == pytest.approx(0.98, abs=6e-4)


def test_a_drop_in_and_rounding_to_nearest_stall_as_the_native_class_does():
    for make in (
        lambda params: polyopt_mindspore.SGD(params, 1e-4),
        lambda params: Optimizer(params, polyopt.SGD(lr=1e-4), rounding="nearest"),
    ):
        small_steps(make(params := half_ones()))
        assert (value(params[0]) == 1).all()


@pytest.mark.parametrize("before", [0, 1], ids=["at once", "after a step outside"])
def test_jit_keeps_master_weights(before):
    optimizer = Optimizer(params := half_ones(), polyopt.SGD(lr=1e-4))
    small_steps(optimizer, before)
    start = value(params[0]).astype(float)
    small_steps(jitted(optimizer))
    (master,) = (x for key, x in saved(optimizer).items() if "master" in key)
    np.testing.assert_allclose(master, start - 0.02, atol=1e-5)
    np.testing.assert_array_equal(value(params[0]), master.astype(np.float16))


FORMS = {
    "nearest": {"rounding": "nearest"},
    "stochastic": {"rounding": "stochastic"},
    "masters": {"master_weights": True},
}
HALF_GRADIENTS = [[each.astype(np.float16) for each in grads] for grads in GRADIENTS]


class Weights(nn.Cell):
    def __init__(self):
        super().__init__()
        self.w0, self.w1 = parameters([each.astype(np.float16) for each in WEIGHTS])


def half_run(**more):
    model = Weights()
    return model, Optimizer(model.trainable_params(), polyopt.Lion(lr=1e-3), **more)


def moved(source, how, folder):
    """Return a default optimizer that has taken over a run."""
    model, optimizer = half_run()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* to nearest", polyopt.MigrationWarning)
        if how == "resume":
            return polyopt_mindspore.resume(polyopt_mindspore.export(*source), model)
        if how == "restore":
            polyopt_mindspore.restore(polyopt_mindspore.export(*source), model, optimizer)
        elif how == "load_state_dict":
            optimizer.load_state_dict(through_file(source[1], folder))
        else:
            mindspore.load_param_into_net(optimizer, through_file(source[1], folder), True)
            assert optimizer.groups  # This notices the load.
    return optimizer


LOADERS = ["load_state_dict", "load_param_into_net", "restore", "resume"]


@pytest.mark.parametrize(
    ("form", "how"),
    # That loader fills only the parameters that exist.
    [(x, how) for x in FORMS for how in LOADERS if (x, how) != ("masters", "load_param_into_net")],
)
def test_a_saved_run_keeps_its_form(form, how, tmp_path):
    source = half_run(**FORMS[form])
    run(source[1], HALF_GRADIENTS[:3])
    resumed = moved(source, how, tmp_path)
    for each in source[1], resumed:
        run(each, HALF_GRADIENTS[3:])
    assert_same(saved(resumed), saved(source[1]))


@pytest.mark.parametrize("how", LOADERS)
@pytest.mark.parametrize("form", ["nearest", "masters"])
def test_a_saved_run_keeps_its_form_in_graph_mode(form, how, tmp_path, graph_mode):
    source = half_run(**FORMS[form])
    run(source[1], HALF_GRADIENTS[:3])
    resumed = moved(source, how, tmp_path)
    for each in source[1], resumed:
        run(each, HALF_GRADIENTS[3:])
    found, expected = saved(resumed), saved(source[1])
    assert_same({**found, "polyopt": 0}, {**expected, "polyopt": 0})


def test_a_run_that_rounded_stochastically_goes_on_with_masters_in_a_graph(tmp_path):
    source = half_run()
    run(source[1], HALF_GRADIENTS[:3])
    model, expected = half_run(master_weights=True)
    polyopt_mindspore.restore(polyopt_mindspore.export(*source), model, expected)
    resumed = moved(source, "load_state_dict", tmp_path)
    run(jitted(resumed), HALF_GRADIENTS[3:])
    run(expected, HALF_GRADIENTS[3:])
    assert_close({**saved(resumed), "polyopt": 0}, {**saved(expected), "polyopt": 0})


class Ones(nn.Cell):
    def __init__(self):
        super().__init__()
        self.w0, self.w1 = parameters([np.ones(4096, np.float16)] * 2)


def slow_run(first_group=(), **more):
    model = Ones()
    groups = [{"params": [model.w0], **dict(first_group)}, {"params": [model.w1]}]
    return model, Optimizer(groups, polyopt.SGD(lr=1e-4), **more)


def means_after_small_steps(model, step, count):
    run(step, [[np.ones(4096, np.float16)] * 2] * count)
    return [value(each).mean(dtype=float) for each in (model.w0, model.w1)]


@pytest.mark.parametrize("loader", ["load_param_into_net", "load_checkpoint"])
@pytest.mark.parametrize(
    ("saving", "loading"),
    [("jit", "jit"), ("jit", "PyNative"), ("graph", "PyNative"), ("masters", "PyNative")],
)
def test_a_run_still_learns_after_a_loader_drops_its_masters(saving, loading, loader, tmp_path):
    mindspore.set_context(
        mode=mindspore.GRAPH_MODE if saving == "graph" else mindspore.PYNATIVE_MODE
    )
    try:
        model, optimizer = slow_run(master_weights=saving == "masters")
        means_after_small_steps(model, jitted(optimizer) if saving == "jit" else optimizer, 5)
        state = through_file(optimizer, tmp_path)
    finally:
        mindspore.set_context(mode=mindspore.PYNATIVE_MODE)
    model, resumed = slow_run()
    if loader == "load_checkpoint":
        mindspore.load_checkpoint(str(tmp_path / "run.ckpt"), net=resumed)
    else:
        mindspore.load_param_into_net(resumed, state)
    found = means_after_small_steps(model, jitted(resumed) if loading == "jit" else resumed, 44)
    np.testing.assert_allclose(found, 1 - 49e-4, atol=1e-4)


def test_a_run_under_jit_resumes_exactly_with_load_state_dict(tmp_path):
    source = half_run()
    run(step := jitted(source[1]), HALF_GRADIENTS[:3])
    resumed = moved(source, "load_state_dict", tmp_path)
    for each in step, jitted(resumed):
        run(each, HALF_GRADIENTS[3:])
    assert_same(saved(resumed), saved(source[1]))


def test_a_graph_takes_stochastic_rounding_beside_masters():
    model, optimizer = slow_run(master_weights=True, rounding="stochastic")
    found = means_after_small_steps(model, jitted(optimizer), 49)
    np.testing.assert_allclose(found, 1 - 49e-4, atol=1e-4)


@pytest.mark.parametrize("how", LOADERS)
def test_a_group_alone_rounds_to_nearest(how, tmp_path):
    source, (model, resumed) = (slow_run({"rounding": "nearest"}) for _ in "ab")
    means_after_small_steps(*source, 10)
    if how == "resume":
        resumed = polyopt_mindspore.resume(polyopt_mindspore.export(*source), model)
    elif how == "restore":
        polyopt_mindspore.restore(polyopt_mindspore.export(*source), model, resumed)
    elif how == "load_state_dict":
        resumed.load_state_dict(through_file(source[1], tmp_path))
    else:
        mindspore.load_param_into_net(resumed, through_file(source[1], tmp_path), True)
    found = means_after_small_steps(model, resumed, 10)
    assert found == means_after_small_steps(*source, 10) == [1, pytest.approx(0.998, abs=1e-4)]


def test_a_refused_state_dict_leaves_no_master_weights():
    (_, source), (_, optimizer) = half_run(master_weights=True), half_run()
    before = saved(optimizer)
    with pytest.raises(polyopt.CheckpointError, match="count of steps"):
        optimizer.load_state_dict(saved(source) | {"global_step": np.array([-1])})
    assert_same(saved(optimizer), before)


@pytest.mark.parametrize(
    "key",
    [
        {"max_grad_norm": 1.0},
        {"master_weights": True},
        {"multi_precision": True},
        {"rounding": "stochastic"},
        {"loss_scale": 2.0},
    ],
    ids=lambda key: next(iter(key)),
)
def test_a_key_that_would_be_ignored_is_refused(key):
    name = next(iter(key))
    with pytest.raises((ValueError, TypeError), match=name):
        Optimizer([{"params": parameters(), **key}], polyopt.AdamW())
    with pytest.raises(KeyError, match=name):
        polyopt_mindspore.Adam([{"params": parameters(), **key}])


def test_a_drop_in_refuses_a_rule_and_a_group_may_repeat_the_optimizers_argument():
    with pytest.raises(KeyError, match="rule"):
        polyopt_mindspore.Adam([{"params": parameters(), "rule": polyopt.Lion()}])
    group = {"params": half_ones(), "master_weights": True}
    assert any("master" in x for x in saved(Optimizer([group], polyopt.SGD(), master_weights=True)))


def test_sequences_that_are_no_lists():
    def results(sequence):
        lrs = [0.1, 0.2, 0.3]
        for make in (
            lambda x: polyopt_mindspore.Adam(x, sequence(lrs)),
            lambda x: polyopt_mindspore.Adam(sequence([{"params": list(x), "lr": sequence(lrs)}])),
            lambda x: Optimizer(x, polyopt.Adam(), learning_rate=sequence(lrs)),
            lambda x: Optimizer([{"params": x, "betas": sequence([0.5, 0.6])}], polyopt.Adam()),
        ):
            params = parameters(WEIGHTS)
            run(make(sequence(params)), GRADIENTS[:3])
            yield values(params)

    assert_same(list(results(collections.UserList)), list(results(list)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attributes(polyopt.Rule):
    def init(self, xp, param):
        return {}

    def update(self, xp, param, grad, state, step):
        ones = xp.ones((*param.shape[:-1], 1), dtype=param.dtype, device=param.device)
        scale = param.ndim / (2 * grad).size * (param.shape == (2, 3))
        return param - scale * grad.mT.T * ones, {}


def test_a_rule_reads_the_array_apis_attributes_on_the_eager_engine():
    grad = np.arange(6, dtype=np.float32).reshape(2, 3)
    params = parameters([np.zeros_like(grad)])
    Optimizer(params, Attributes(), engine="eager")(tensors([grad]))
    np.testing.assert_allclose(value(params[0]), -grad / 3, rtol=1e-6)


class Experts(nn.Cell):
    def __init__(self):
        super().__init__()
        (self.experts,) = parameters(problems.weights([(3, 10, 4)]), ["experts"])
        self.head = nn.Dense(10, 2, has_bias=False)


def test_muon_groups_step_each_expert_as_a_matrix():
    model, rule = Experts(), polyopt.Muon(lr=0.1, weight_decay=0.0)
    start, (grads,) = value(model.experts), problems.gradients(1, [(3, 10, 4)])[0]
    Optimizer(muon_groups(model), rule)((Tensor(grads), None))
    Optimizer(alone := parameters(list(start)), rule)(tensors(grads))
    assert problems.drift(list(value(model.experts)), values(alone), list(start)) < 1e-5


def test_muon_groups_do_not_discard_the_optimizers_rule():
    with pytest.raises(ValueError, match="SOAP, but muon_groups"):
        Optimizer(muon_groups(Experts()), polyopt.SOAP())
