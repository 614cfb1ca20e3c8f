"""How many operations a step has in a graph or on a device, and that they compute the rule."""

import collections
import dataclasses
import re

import mindspore
import numpy as np
import pytest
from mindspore import nn
from ms_runs import (
    RULES,
    jitted,
    one_by_one,
    parameters,
    rates,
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
from polyopt.runtime import buckets
from polyopt_mindspore import Optimizer, private

# Four with the same rows, which join as they are, and some that must be flattened.
SHAPES = [(5, 7), (7, 7), (1, 7), (2, 7), (4, 3, 2), (9,), (), (3, 16)]
STEPS = 8
LRS = rates(0.03, STEPS)
BOOKKEEPING = {"Load", "UpdateState", "Depend", "MakeTuple", "TupleGetItem", "Return", "Reshape"}

DROP_INS = [
    ("SGD", {}, "ApplyGradientDescent"),
    ("SGD", {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1}, "SGD"),
    ("SGD", {"momentum": 0.9, "nesterov": True, "loss_scale": 4.0}, "SGD"),
    ("Momentum", {"momentum": 0.9, "weight_decay": 0.1, "loss_scale": 4.0}, "ApplyMomentum"),
    ("Adagrad", {"weight_decay": 0.1}, "ApplyAdagrad"),
    ("Adadelta", {"weight_decay": 0.1}, "ApplyAdadelta"),
    ("Adam", {"beta2": 0.9}, "Adam"),
    ("Adam", {"beta2": 0.9, "use_nesterov": True, "weight_decay": 0.1}, "Adam"),
    ("Adam", {"beta2": 0.9, "use_amsgrad": True}, "ApplyAdamWithAmsgradV2"),
    ("LazyAdam", {"beta2": 0.9}, "Adam"),
    ("AdamWeightDecay", {"beta2": 0.9, "weight_decay": 0.1}, "AdamWeightDecay"),
    ("AdaMax", {"weight_decay": 0.1}, "ApplyAdaMax"),
    ("RMSProp", {"centered": True, "momentum": 0.5, "epsilon": 0.1}, "ApplyCenteredRMSProp"),
    ("FTRL", {"learning_rate": 0.3, "l2": 0.1, "weight_decay": 0.1}, "ApplyFtrl"),
    ("ProximalAdagrad", {"l1": 0.01, "l2": 0.1, "weight_decay": 0.1}, "ApplyProximalAdagrad"),
    ("AdaFactor", {"learning_rate": None, "weight_decay": 0.1}, "FusedAdaFactor"),
    ("AdaFactor", {"relative_step": False, "beta1": None}, "FusedAdaFactor"),
    ("ASGD", {"t0": 3.0, "weight_decay": 0.1}, None),
    ("Rprop", {"weight_decay": 0.1}, None),
]
# On the CPU, the operators of these have bugs.
WITH_BUGS = [
    ("Momentum", {"momentum": 0.9, "use_nesterov": True}),
    ("RMSProp", {"momentum": 0.5, "epsilon": 0.1}),
    ("FTRL", {"learning_rate": 0.3, "l1": 0.1}),
    ("Adam", {"beta2": 0.9, "use_amsgrad": True, "use_nesterov": True}),
]
BETAS = {"betas": (0.8, 0.9), "eps": 1e-3}
OPERATOR_RULES = [
    (polyopt.AdamW(weight_decay=0.3, **BETAS), "AdamWeightDecay"),
    (polyopt.AdamW(weight_decay=0.3, eps_before_correction=True, **BETAS), "AdamWeightDecay"),
    (polyopt.Adam(weight_decay=0.3, maximize=True, **BETAS), "Adam"),
    (polyopt.Adam(nesterov=True, **BETAS), "Adam"),
    (polyopt.Adam(amsgrad=True, weight_decay=0.3, **BETAS), "ApplyAdamWithAmsgradV2"),
    (polyopt.Adamax(eps_added_to="divisor", **BETAS), "ApplyAdaMax"),
    (polyopt.SGD(weight_decay=0.3), "ApplyGradientDescent"),
    (polyopt.SGD(momentum=0.9, dampening=0.5, maximize=True), "SGD"),
    (polyopt.Adadelta(maximize=True), "ApplyAdadelta"),
    (polyopt.AdamW(amsgrad=True, weight_decay=0.3, **BETAS), None),
    (polyopt.Adam(post_decay=0.1, **BETAS), None),
]


def drop_in(module, name, arguments, shapes=SHAPES):
    params = parameters(problems.weights(shapes))
    return getattr(module, name)(params, **{"learning_rate": LRS} | arguments)


def with_rule(rule, shapes=SHAPES, dtype="float32", **options):
    params = parameters(problems.weights(shapes, dtype))
    return Optimizer(params, rule, learning_rate=LRS, **options)


def gradients_for(optimizer, steps):
    return problems.gradients(steps, [each.shape for each in optimizer.parameters])


def operations(optimizer, folder):
    """Compile a step, and count the operations in the graph that MindSpore goes on to run."""
    folder = folder / str(len(list(folder.iterdir())))
    mindspore.set_context(save_graphs=1, save_graphs_path=str(folder))
    try:
        run(jitted(optimizer), gradients_for(optimizer, 1))
    finally:
        mindspore.set_context(save_graphs=0)
    (file,) = folder.rglob("*_validate_*.ir")
    names = re.findall(r"^\s*%\d+\(.*?\) = (?:PrimFunc_)?(\w+)\(", file.read_text(), re.MULTILINE)
    return collections.Counter(name for name in names if name not in BOOKKEEPING)


def script_of(optimizer):
    """Return the function that the optimizer's only graph runs."""
    (graph,) = optimizer._step_cell._graphs.values()
    return graph.update


def operators_of(optimizer):
    held = [each.cell_contents for each in script_of(optimizer).__closure__]
    return {each.name for each in held if isinstance(each, mindspore.ops.Primitive)}


def assert_follows_the_fused_engine(make, mode=one_by_one):
    fused, other = make(), make()
    start, gradients = saved(fused), gradients_for(fused, STEPS)
    run(fused, gradients)
    run(mode(other), gradients)
    expected, found, kinds = saved(fused), saved(other), collections.defaultdict(list)
    for key in expected.keys() - {"polyopt"}:
        kinds[re.sub(r"w\d+$", "", key)].append(key)
    for kind, keys in kinds.items():
        new, wanted, old = ([each[key] for key in keys] for each in (found, expected, start))
        if not all(map(np.array_equal, new, wanted)):
            assert problems.drift(new, wanted, None if kind else old) < 1e-5, kind
    return other


@pytest.mark.parametrize(("name", "arguments", "operator"), DROP_INS)
@pytest.mark.slow(keep=5)
def test_a_drop_in_has_no_more_operations_than_its_class(name, arguments, operator, tmp_path):
    mode = jitted if name == "AdaFactor" else one_by_one  # Its operator needs a graph.
    ours = assert_follows_the_fused_engine(
        lambda: drop_in(polyopt_mindspore, name, arguments), mode
    )
    assert operators_of(ours) == {operator} - {None}
    ours, native = (
        operations(drop_in(module, name, arguments, SHAPES[:4]), tmp_path)
        for module in (polyopt_mindspore, nn)
    )
    assert 4 < ours.total() <= native.total(), (ours, native)


@pytest.mark.parametrize(("name", "arguments"), WITH_BUGS)
def test_an_operator_with_a_bug_is_left_out(name, arguments):
    ours = assert_follows_the_fused_engine(lambda: drop_in(polyopt_mindspore, name, arguments))
    assert not operators_of(ours)


@pytest.mark.parametrize(("rule", "operator"), OPERATOR_RULES)
def test_a_rule_takes_the_operator_that_implements_its_update(rule, operator):
    ours = assert_follows_the_fused_engine(lambda: with_rule(rule, loss_scale=2.0))
    assert operators_of(ours) == {operator} - {None}


def test_operators_that_only_other_devices_take(monkeypatch):
    """The CPU's RMSProp is right for tensors of a few elements. It has no Lamb to run."""
    monkeypatch.setattr("polyopt_mindspore.program.device", lambda: "Ascend")
    ours = assert_follows_the_fused_engine(
        lambda: drop_in(polyopt_mindspore, *WITH_BUGS[1], [(3,), (1, 2)]), jitted
    )
    assert operators_of(ours) == {"ApplyRMSProp"}
    for module in (nn, polyopt_mindspore):
        lamb = drop_in(module, "Lamb", {})
        with pytest.raises(RuntimeError, match=r"Unsupported op \[Lamb\] on CPU"):
            run(jitted(lamb), gradients_for(lamb, 1))
    monkeypatch.setattr("polyopt_mindspore.program.device", lambda: "GPU")
    ours = assert_follows_the_fused_engine(
        lambda: drop_in(polyopt_mindspore, "Lamb", {"beta2": 0.9})
    )
    assert not operators_of(ours)


@pytest.mark.parametrize("name", ["NAdam", "Adafactor", "Muon"])
def test_it_skips_parameters_and_notices_a_load(name, tmp_path):
    first, second, fused = (
        with_rule(RULES[name], SHAPES[:2], engine=each) for each in ("foreach", "foreach", "auto")
    )
    start, gradients = values(fused.parameters), gradients_for(fused, STEPS)
    gradients[2] = [None, gradients[2][1]]
    run(fused, gradients)
    run(first, gradients[:5])
    run(second, gradients[:1])
    mindspore.load_param_into_net(second, through_file(first, tmp_path), strict_load=True)
    run(second, gradients[5:])
    assert problems.drift(values(second.parameters), values(fused.parameters), start) < 1e-5


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecaysMatrices(polyopt.Rule):
    """It is elementwise, but would notice being flattened."""

    def update(self, xp, param, grad, state, step):
        return param * (0.9 if param.ndim > 1 else 1.0) - self.lr * grad, {}


@pytest.mark.parametrize("rule", [RULES["NAdam"], DecaysMatrices()], ids=lambda rule: rule.name)
def test_joined_tensors_follow_it_in_a_graph(rule):
    assert_follows_the_fused_engine(lambda: with_rule(rule), jitted)


def test_so_do_their_master_weights():
    fused, joined = (with_rule(RULES["AdamW"], dtype="float16", master_weights=True) for _ in "ab")
    gradients = [[each.astype("float16") for each in step] for step in gradients_for(fused, STEPS)]
    start = saved(fused)
    run(fused, gradients)
    run(one_by_one(joined), gradients)
    keys = [key for key in start if "master" in key or "fp32" in key]
    assert len(keys) == len(SHAPES)
    assert (
        problems.drift(*([each[k] for k in keys] for each in (saved(joined), saved(fused), start)))
        < 1e-5
    )


@pytest.mark.parametrize(("name", "written"), [("Lion", 2), ("RAdam", 3)])
@pytest.mark.slow(keep=2)
def test_a_joined_tensor_costs_only_its_writes(name, written, tmp_path):
    few, many = (operations(with_rule(RULES[name], SHAPES[3:6] * n), tmp_path) for n in (4, 5))
    slices = {} if private.can_split("cpu") else {"Slice": 3 * written}
    assert many - few == {"Assign": 3 * written, **slices}


def test_buckets_bound_what_is_joined(monkeypatch, tmp_path):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 3 * 6 * 35 * 4)  # Three, with Lion's six arrays.

    def make():
        return with_rule(RULES["Lion"], [(5, 7)] * 7 + [(50, 7)])

    assert_follows_the_fused_engine(make)
    assert operations(make(), tmp_path)["Concat"] == 2 * 3


def test_parameters_that_the_compiler_may_shard_are_not_joined():
    optimizer = with_rule(RULES["Lion"])
    mindspore.set_auto_parallel_context(parallel_mode="semi_auto_parallel")
    try:
        run(one_by_one(optimizer), gradients_for(optimizer, 1))
    finally:
        mindspore.reset_auto_parallel_context()
    assert "concat" not in script_of(optimizer).__code__.co_names


def test_two_optimizers_of_one_form_stay_apart_in_a_graph():
    first, second, alone = (with_rule(RULES["Lion"], SHAPES[:2]) for _ in range(3))
    second.set(weight_decay=0.5)
    alone.set(weight_decay=0.5)

    class Both(nn.Cell):
        def __init__(self):
            super().__init__()
            self.first, self.second = first, second

        @mindspore.jit(fullgraph=True)
        def construct(self, *grads):
            return self.first(grads), self.second(grads)

    both = Both()
    for grads in gradients_for(alone, 2):
        both(*tensors(grads))
        alone(tensors(grads))
    one, other, expected = (value(each.parameters[0]) for each in (first, second, alone))
    np.testing.assert_allclose(other, expected, 1e-6, 1e-7)
    assert abs(one - expected).max() > 1e-3


def test_the_engine_of_operations_is_named():
    gradients = tensors(problems.gradients(1)[0])
    ours, drop_in = (
        Optimizer(parameters(), polyopt.Lion(), engine="foreach"),
        polyopt_mindspore.Adam(parameters()),
    )
    ours(gradients)
    jitted(drop_in)(gradients)
    assert (ours.engines, drop_in.engines) == (("foreach",), ("native",))
