"""Under default settings, half precision learns and nothing that a group asks for is ignored."""

import collections
import dataclasses
import types
import warnings

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddle import nn
from paddle_runs import (
    GRADS,
    Net,
    assert_follows,
    assert_identical,
    new_process,
    parameters,
    run,
    since,
    tensors_of,
    through_file,
)

import polyopt
import polyopt_paddle
from polyopt_paddle import Optimizer, muon_groups
from polyopt_paddle.backend import BACKEND

ONES = [np.ones(4096, np.float32)]
FORMS = {
    "nearest": {"rounding": "nearest"},
    "stochastic": {"rounding": "stochastic"},
    "masters": {"master_weights": True},
}


def mean_after_small_steps(optimizer, params):
    """Each step is less than half the spacing of half-precision numbers below 1."""
    return run(optimizer, params, [ONES] * 200)[0].astype(np.float64).mean()


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16], ids=["bfloat16", "float16"])
@pytest.mark.parametrize("engine", ["auto", "foreach", "eager"])
def test_half_precision_weights_learn(engine, dtype):
    params = parameters(ONES, dtype)
    optimizer = Optimizer(params, polyopt.SGD(lr=1e-4), engine=engine)
    assert mean_after_small_steps(optimizer, params) == pytest.approx(0.98, abs=1e-3)
    assert "master_weights" not in optimizer.state_dict()


def test_a_drop_in_and_rounding_to_nearest_stall_as_the_native_class_does():
    for make in (
        lambda params: polyopt_paddle.SGD(1e-4, parameters=params),
        lambda params: Optimizer(params, polyopt.SGD(lr=1e-4), rounding="nearest"),
    ):
        params = parameters(ONES, ml_dtypes.bfloat16)
        assert mean_after_small_steps(make(params), params) == 1


def test_a_weight_that_pipeline_stages_share_gets_masters():
    params = parameters(ONES, ml_dtypes.bfloat16)
    params[0].is_firstly_shared = False  # as PipelineLayer marks it
    optimizer = Optimizer(params, polyopt.SGD(lr=1e-4))
    assert np.unique(run(optimizer, params, [ONES] * 200)[0]).size == 1
    np.testing.assert_allclose(optimizer.state_dict()["master_weights"]["p0"], 0.98, atol=1e-5)


def half_run(cast_first=True, **more):
    with new_process():
        model = Net()
    if cast_first:
        model.to(dtype="bfloat16")
    optimizer = Optimizer(model.parameters(), polyopt.Lamb(), **more)
    model.to(dtype="bfloat16")
    return model, optimizer


def steps(model, optimizer, numbers):
    return run(optimizer, model.parameters(), [model.first_weights(seed) for seed in numbers])


@pytest.mark.parametrize("cast_first", [True, False], ids=["cast before", "cast afterwards"])
def test_the_default_has_the_bits_of_stochastic_rounding(cast_first):
    found, expected = half_run(cast_first), half_run(rounding="stochastic")
    assert_identical(steps(*found, range(1, 5)), steps(*expected, range(1, 5)))
    assert_identical(tensors_of(found[1].state_dict()), tensors_of(expected[1].state_dict()))


@pytest.mark.parametrize("how", ["set_state_dict", "restore", "resume"])
@pytest.mark.parametrize("form", FORMS)
def test_a_saved_run_keeps_its_form(form, how):
    (model, optimizer), (other, resumed) = half_run(**FORMS[form]), half_run()
    steps(model, optimizer, range(1, 4))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", polyopt.MigrationWarning)
        if how == "set_state_dict":
            other.set_state_dict(model.state_dict())
            resumed.set_state_dict(through_file(optimizer.state_dict()))
            assert any("to nearest" in str(x.message) for x in caught) == (form == "nearest")
        elif how == "restore":
            polyopt_paddle.restore(polyopt_paddle.export(model, optimizer), other, resumed)
        else:
            resumed = polyopt_paddle.resume(polyopt_paddle.export(model, optimizer), other)
    assert_identical(steps(other, resumed, range(4, 8)), steps(model, optimizer, range(4, 8)))
    found, expected = (tensors_of(each.state_dict()) for each in (resumed, optimizer))
    assert_identical(found, expected)


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({}, 0.98),
        pytest.param({"rounding": "nearest"}, 1.0, marks=since("3.3", "casts that round")),
    ],
)
def test_a_static_graph_keeps_master_weights(more, expected):
    static, scope = paddle.static, paddle.static.Scope()
    paddle.enable_static()
    try:
        main, startup = static.Program(), static.Program()
        with static.program_guard(main, startup), static.scope_guard(scope):
            ones = nn.initializer.Constant(1.0)
            weight = paddle.create_parameter([8], "float16", default_initializer=ones)
            Optimizer(None, polyopt.SGD(lr=1e-4), **more).minimize(weight.astype("float32").sum())
            executor = static.Executor()
            executor.run(startup)
            for _ in range(200):
                executor.run(main)
            found = np.array(scope.find_var(weight.name).get_tensor())
    finally:
        paddle.disable_static()
    np.testing.assert_allclose(found, expected, atol=5e-4)


def two_groups(params):
    return [{"params": params[:1], "rounding": "nearest"}, {"params": params[1:]}]


@pytest.mark.parametrize("how", ["unbroken", "set_state_dict", "restore", "resume"])
def test_a_group_alone_rounds_to_nearest(how):
    def build():
        model = nn.ParameterList(parameters(ONES * 2, ml_dtypes.bfloat16))
        return model, Optimizer(two_groups(model.parameters()), polyopt.SGD(lr=1e-4))

    (model, optimizer), (other, resumed) = build(), build()
    run(optimizer, model.parameters(), [ONES * 2] * 100)
    if how == "unbroken":
        other, resumed = model, optimizer
    elif how == "set_state_dict":
        other.set_state_dict(model.state_dict())
        resumed.set_state_dict(through_file(optimizer.state_dict()))
    elif how == "restore":
        polyopt_paddle.restore(polyopt_paddle.export(model, optimizer), other, resumed)
    else:
        resumed = polyopt_paddle.resume(polyopt_paddle.export(model, optimizer), other)
    nearest, rounded = run(resumed, other.parameters(), [ONES * 2] * 100)
    assert (nearest == 1).all()
    assert rounded.astype(np.float64).mean() == pytest.approx(0.98, abs=1e-3)


@since("3.3", "casts that round")
def test_in_a_static_graph_a_group_alone_rounds_to_nearest():
    static, scope = paddle.static, paddle.static.Scope()
    paddle.enable_static()
    try:
        main, startup = static.Program(), static.Program()
        with static.program_guard(main, startup), static.scope_guard(scope):
            ones = nn.initializer.Constant(1.0)
            params = [
                paddle.create_parameter([8], "float16", None, None, False, ones) for _ in "ab"
            ]
            loss = paddle.add_n([each.astype("float32").sum() for each in params])
            Optimizer(two_groups(params), polyopt.SGD(lr=1e-4)).minimize(loss)
            executor = static.Executor()
            executor.run(startup)
            for _ in range(200):
                executor.run(main)
            nearest, mastered = (np.array(scope.find_var(x.name).get_tensor()) for x in params)
    finally:
        paddle.disable_static()
    assert (nearest == 1).all()
    np.testing.assert_allclose(mastered, 0.98, atol=5e-4)


def test_float64_is_chosen_only_on_devices_that_have_it():
    """A CPU build has no XPU or Ascend place. An undefined one is no CPU or GPU either."""
    assert BACKEND.widest_float(paddle.ones([1])) == "float64"
    assert BACKEND.widest_float(types.SimpleNamespace(place=paddle.base.core.Place())) == "float32"


MAKERS = {
    "Optimizer": lambda groups, **more: Optimizer(groups, polyopt.AdamW(), **more),
    "drop-in": lambda groups, **more: polyopt_paddle.AdamW(parameters=groups, **more),
}
IGNORED = [{"max_grad_norm": 1.0}, {"master_weights": True}, {"multi_precision": True}]
IGNORED += [{"rounding": "stochastic"}]


@pytest.mark.parametrize(
    ("kind", "key"),
    [(kind, key) for kind in MAKERS for key in IGNORED]
    + [("drop-in", {"rule": polyopt.Lion()}), ("drop-in", {"state_dtype": "int8"})],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_a_key_that_would_be_ignored_is_refused(kind, key):
    params = parameters()
    with pytest.raises(ValueError, match=next(iter(key))):
        MAKERS[kind]([{"params": params, **key}])
    optimizer = MAKERS[kind]([{"params": params}])
    before = run(optimizer, params, GRADS[:1])
    optimizer._param_groups[0].update(key)
    with pytest.raises(ValueError, match=next(iter(key))):
        run(optimizer, params, GRADS[1:2])
    assert_identical([each.numpy() for each in params], before)


@pytest.mark.parametrize(
    ("kind", "key"), [("Optimizer", "master_weights"), ("drop-in", "multi_precision")]
)
def test_a_group_may_repeat_the_optimizers_argument_and_have_keys_of_its_own(kind, key):
    params = parameters(dtype=np.float16)
    own = {"name": "all", "lr_scale": 0.5, "initial_lr": 0.1, "max_grad_norm": None}
    optimizer = MAKERS[kind]([{"params": params, key: True, **own}], **{key: True})
    run(optimizer, params, GRADS[:1])
    assert len(optimizer.state_dict()["master_weights"]) == len(params)


@pytest.mark.parametrize(
    ("key", "value", "remedy"),
    [
        ("use_nesterov", True, "'nesterov'"),
        ("lazy_mode", True, "'sparse': 'lazy'"),
        ("lamb_weight_decay", 0.0, "'weight_decay'"),
        ("batch_num", 3, "'batches'"),
        ("learning_rate_range", (0.1, 1.0), "'step_sizes'"),
        ("use_lowprecision_moment", True, "'state_dtype'"),
        ("rescale_grad", 0.5, "Momentum"),
        ("lr_ratio", lambda param: 0.5, "'learning_rate'"),
        ("apply_decay_param_fun", lambda name: False, "'weight_decay': 0"),
        ("exclude_from_weight_decay_fn", lambda param: True, "'weight_decay': 0"),
    ],
)
def test_optimizer_refuses_an_argument_of_paddles_classes_in_a_group(key, value, remedy):
    params, rule = parameters(), polyopt.SGD(momentum=0.9)
    with pytest.raises(ValueError, match=f"{key}=.*{remedy}"):
        Optimizer([{"params": params, key: value}], rule)
    neutral = {"use_nesterov": False, "lazy_mode": False, "rescale_grad": 1.0, "lr_ratio": None}
    optimizer = Optimizer([{"params": params, **neutral}], rule)
    optimizer._param_groups[0][key] = value
    with pytest.raises(ValueError, match=f"{key}=.*{remedy}"):
        run(optimizer, params, GRADS[:1])


def test_sequences_that_are_no_lists():
    def results(sequence):
        flags = sequence([False] * len(parameters()))
        for make in (
            lambda x: polyopt_paddle.Rprop(0.01, sequence([1e-3, 0.02]), x, sequence([0.4, 1.5])),
            lambda x: polyopt_paddle.AdamW(parameters=sequence([{"params": x}])),
            lambda x: Optimizer(
                sequence([{"params": x, "betas": sequence([0.5, 0.6]), "transposed": flags}]),
                polyopt.AdamW(),
            ),
        ):
            params = parameters()
            yield from run(make(sequence(params)), params, GRADS[:3])

    assert_identical(list(results(collections.UserList)), list(results(list)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attributes(polyopt.Rule):
    def init(self, xp, param):
        return {}

    def update(self, xp, param, grad, state, step):
        ones = xp.ones((*param.shape[:-1], 1), dtype=param.dtype, device=param.device)
        scale = param.ndim / (2 * grad).size * (param.shape == (2, 3))
        return param - scale * grad.mT.T * ones, {}


@since("3.3", "a tensor's device, and shapes that equal tuples")
def test_a_rule_reads_the_array_apis_attributes_on_the_eager_engine():
    grad = np.arange(6, dtype=np.float32).reshape(2, 3)
    params = parameters([np.zeros_like(grad)])
    optimizer = Optimizer([{"params": params, "transposed": False}], Attributes(), engine="eager")
    np.testing.assert_allclose(run(optimizer, params, [[grad]])[0], -grad / 3, rtol=1e-6)


class Experts(nn.Layer):
    def __init__(self):
        super().__init__()
        self.experts = self.create_parameter([3, 4, 10])  # (experts, in, out)
        self.dense, self.head = nn.Linear(4, 10), nn.Linear(10, 2)


def test_muon_groups_step_each_expert_as_a_linear_layer():
    model, rule = Experts(), polyopt.Muon(lr=0.1, weight_decay=0.0)
    grads = np.random.default_rng(0).standard_normal((3, 4, 10), np.float32)
    start = model.experts.numpy()
    optimizer = Optimizer(muon_groups(model), rule)
    (found,) = run(optimizer, [model.experts], [[grads]])
    for at in range(3):
        params = parameters([start[at].T.copy()])
        alone = Optimizer([{"params": params, "transposed": False}], rule)
        assert_follows([found[at].T], run(alone, params, [[grads[at].T.copy()]]), [start[at].T])


def test_muon_groups_do_not_discard_the_optimizers_rule():
    with pytest.raises(ValueError, match="SOAP, but muon_groups"):
        Optimizer(muon_groups(Experts()), polyopt.SOAP())


@since("3.3", "dividing bfloat16 tensors on the CPU")
def test_a_distributed_half_precision_weight_gets_masters():
    dist = paddle.distributed
    placement = dist.ProcessMesh([0], dim_names=["x"]), [dist.Shard(0)]
    param = dist.shard_tensor(parameters(ONES, ml_dtypes.bfloat16)[0], *placement)
    grad = dist.shard_tensor(paddle.ones([4096], "bfloat16"), *placement)
    optimizer = Optimizer([param], polyopt.SGD(lr=1e-3), engine="eager")
    for _ in range(20):
        optimizer.apply_gradients([(param, grad)])
    np.testing.assert_allclose(param.astype("float32").numpy(), 0.98, atol=2e-3)
