"""Half precision, sparse gradients, and models that change under their optimizer."""

import itertools
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import mindspore
import numpy as np
import pytest
from mindspore import Parameter, Tensor, amp, dataset, nn, ops
from mindspore.common.sparse_tensor import RowTensorInner
from ms_runs import (
    RULES,
    assert_same,
    jitted,
    parameters,
    run,
    saved,
    tensors,
    through_file,
    value,
    values,
    with_numpy,
)

import polyopt
import polyopt_mindspore
import problems
from polyopt.model.arrays import numpy_dtype
from polyopt_mindspore import Optimizer

WEIGHTS, GRADIENTS = problems.weights(), problems.gradients(12)
ADAMW = polyopt.AdamW(lr=0.01, weight_decay=0.1)
each_mode = pytest.mark.parametrize("mode", ["fused", "eager", "jit"])


def stepping(mode, params, rule, **options):
    optimizer = Optimizer(params, rule, engine="auto" if mode == "jit" else mode, **options)
    return optimizer, jitted(optimizer) if mode == "jit" else optimizer


def rounded(arrays, dtype):
    return [each.astype(numpy_dtype(dtype)).astype("float32") for each in arrays]


def cast(params, dtype):
    for param in params:
        param.set_dtype(getattr(mindspore, dtype))
    return params


def masters(optimizer):
    return [each for key, each in saved(optimizer).items() if key.startswith("master_param.")]


@pytest.mark.parametrize(
    ("dtype", "mode"),
    # MindSpore cannot assign to a bfloat16 parameter on the CPU, so no graph there can step one.
    [*itertools.product(["float16", "bfloat16"], ["fused", "eager"]), ("float16", "jit")],
)
def test_master_weights_survive_a_file_without_rounding(dtype, mode, tmp_path):
    rule, start = polyopt.AdamW(lr=1e-4), rounded(WEIGHTS, dtype)  # Steps are below the precision.
    (first, step), (second, next_step) = (
        stepping(mode, cast(parameters(each), dtype), rule, master_weights=True)
        for each in (WEIGHTS, problems.weights(seed=3))
    )
    gradients = [rounded(grads, dtype) for grads in GRADIENTS]
    halves = [[ops.cast(Tensor(g), first.parameters[0].dtype) for g in each] for each in gradients]
    for grads in halves[:6]:
        step(grads)
    mindspore.load_param_into_net(second, through_file(first, tmp_path), strict_load=True)
    assert_same(saved(second), saved(first))
    for grads in halves[6:]:
        next_step(grads)
    assert problems.drift(masters(second), with_numpy(rule, start, gradients), start) < 1e-4
    assert_same(values(second.parameters), rounded(masters(second), dtype))
    assert saved(second)["exp_avg.w0"].dtype == "float32"


def test_a_drop_in_keeps_half_precision_state_like_its_class():
    start = problems.weights(dtype="float16")
    gradients = problems.gradients(5, dtype="float16", smallest=0.1)
    ours, native = (each.Momentum(parameters(start), 0.1, 0.9) for each in (polyopt_mindspore, nn))
    run(ours, gradients)
    run(native, gradients)
    assert saved(ours)["moments.w0"].dtype == saved(native)["moments.w0"].dtype == "float16"
    assert problems.drift(values(ours.parameters), values(native.parameters), start) < 2e-3


@pytest.mark.skipif(not hasattr(nn.Cell, "to"), reason="This MindSpore has no Cell.to")
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_state_follows_a_model_that_is_cast_and_cast_back(dtype, tmp_path):
    model = nn.SequentialCell(nn.Dense(3, 4))
    shapes = [each.shape for each in model.trainable_params()]
    gradients = problems.gradients(9, shapes)
    optimizer = Optimizer(model.trainable_params(), ADAMW, master_weights=True)
    start = values(optimizer.parameters)
    run(optimizer, gradients[:3])
    model.to(dtype=getattr(mindspore, dtype))
    run(optimizer, gradients[3:6])
    assert len(masters(optimizer)) == 2 * (dtype == "float16")

    other = nn.SequentialCell(nn.Dense(3, 4, dtype=getattr(mindspore, dtype)))
    second = Optimizer(other.trainable_params(), ADAMW, master_weights=True)
    second.load_state_dict(through_file(optimizer, tmp_path))
    for each, its in ((model, optimizer), (other, second)):
        each.to(dtype=mindspore.float32)
        run(its, gradients[6:])
    assert_same(saved(second), saved(optimizer))
    assert not masters(optimizer)
    limit = 1e-2 if dtype == "float16" else 1e-5
    expected = with_numpy(ADAMW, start, gradients)
    assert problems.drift(values(optimizer.parameters), expected, start) < limit


@each_mode
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_weights_loaded_after_the_optimizer_was_made_are_the_ones_trained(dtype, mode):
    rule, params = RULES["ScheduleFreeAdamW"], parameters(problems.weights(dtype=dtype, seed=3))
    optimizer, step = stepping(mode, params, rule, master_weights=True)
    start = rounded(WEIGHTS, dtype)
    for param, array in zip(params, start, strict=True):
        param.set_data(Tensor(array))
    run(step, GRADIENTS)
    found = masters(optimizer) or values(params)
    assert problems.drift(found, with_numpy(rule, start, GRADIENTS), start) < 1e-5


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_weights_reloaded_in_the_middle_of_a_run_are_not_undone(dtype):
    rule, params = polyopt.SGD(lr=0.1), parameters(problems.weights(dtype=dtype))
    optimizer = Optimizer(params, rule, master_weights=True)
    run(optimizer, GRADIENTS[:3])
    start = rounded(problems.weights(seed=3), dtype)
    for param, array in zip(params, start, strict=True):
        param.set_data(Tensor(array))
    run(optimizer, GRADIENTS[3:])
    assert_same(masters(optimizer) or values(params), with_numpy(rule, start, GRADIENTS[3:]))


def test_frozen_thawed_tied_and_unused_parameters():
    model = nn.SequentialCell([nn.Dense(3, 3) for _ in range(3)])
    model[1].weight = model[0].weight
    params = model.trainable_params()
    optimizer, arrays = Optimizer(params, ADAMW), values(params)
    reference = polyopt.Optimizer(arrays, ADAMW)
    for step in range(6):
        frozen = step in (0, 3, 4)
        model[0].bias.requires_grad = not frozen
        grads = mindspore.grad(lambda x: model[1](model[0](x)).sum(), None, params)(
            ops.ones((2, 3))
        )
        optimizer(grads)
        seen = values(grads)
        assert len(seen) == 5
        assert not seen[3].any()  # MindSpore gives an unused parameter zeros, so it decays.
        reference.step([None if frozen and at == 1 else each for at, each in enumerate(seen)])
    assert_same(values(params), arrays)


def test_a_drop_in_needs_every_gradient():
    with pytest.raises(TypeError, match=r"'w1' must be a Tensor.*Pass zeros"):
        run(polyopt_mindspore.Adam(parameters()), [[GRADIENTS[0][0], None, *GRADIENTS[0][2:]]])


class Stepping(nn.Cell):
    def __init__(self, optimizer):
        super().__init__(auto_prefix=False)
        self.optimizer, self.grads = optimizer, tensors(GRADIENTS[0][:2])

    def construct(self):
        return self.optimizer(self.grads)


@each_mode
@pytest.mark.parametrize(
    "autocast",
    [
        lambda cell: amp.auto_mixed_precision(cell, "auto"),
        lambda cell: cell.to_float(mindspore.float16),
    ],
    ids=["auto", "to_float"],
)
def test_autocast_does_not_change_a_step(autocast, mode, request):
    if mode == "jit":
        request.getfixturevalue("graph_mode")
    results = []
    for wrap in (autocast, lambda cell: cell):
        optimizer, _ = stepping(mode, parameters(WEIGHTS[:2]), RULES["Muon"])
        wrap(Stepping(optimizer))()
        results.append(saved(optimizer))
    assert_same(*results)


def sparse_run(steps=6):
    """Return rows with repeats and their values, and the dense gradients that they stand for."""
    random = np.random.default_rng(2)
    rows = [random.integers(0, 12, 5).astype("int32") for _ in range(steps)]
    parts = [random.standard_normal((5, 7), "float32") for _ in range(steps)]
    dense = np.zeros((steps, 12, 7), "float32")
    for at in range(steps):
        np.add.at(dense[at], rows[at], parts[at])
    return list(zip(rows, parts, strict=True)), [[each] for each in dense]


def run_sparse(optimizer, gradients, compiled=False):
    def step(rows, parts):
        return optimizer((RowTensorInner(rows, parts, (12, 7)),))

    step = mindspore.jit(step) if compiled else step
    for each in gradients:
        step(*tensors(each))
    return values(optimizer.parameters)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_sparse_gradient_is_its_dense_equivalent(compiled):
    (gradients, dense), start = sparse_run(), WEIGHTS[:1]
    found = run_sparse(Optimizer(parameters(start), RULES["Adafactor"]), gradients, compiled)
    assert problems.drift(found, with_numpy(RULES["Adafactor"], start, dense), start) < 1e-5


def native_lazy_run():
    native = nn.LazyAdam(parameters(WEIGHTS[:1]), 0.1, beta2=0.9)
    native.target = "CPU"  # Otherwise it does not sum repeated rows.
    return run_sparse(native, sparse_run()[0], compiled=True)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda p: polyopt_mindspore.LazyAdam(p, 0.1, beta2=0.9),
        lambda p: polyopt_mindspore.Adam(p, 0.1, beta2=0.9, use_lazy=True),
        lambda p: Optimizer(
            [{"params": p, "sparse": "lazy"}],
            polyopt.Adam(lr=0.1, betas=(0.9, 0.9), eps_before_correction=True),
        ),
    ],
    ids=["LazyAdam", "Adam", "Optimizer"],
)
def test_lazy_updates_follow_the_native_class(make, compiled):
    (gradients, _), start = sparse_run(), WEIGHTS[:1]
    expected = native_lazy_run()
    found = run_sparse(make(parameters(start)), gradients, compiled)
    assert problems.drift(found, expected, start) < 1e-5


def test_a_lazy_step_does_not_visit_the_rest_of_the_table():
    table = Parameter(ops.ones((100_000, 16)), name="table")
    optimizer = Optimizer([{"params": [table], "sparse": "lazy"}], ADAMW)
    grad = RowTensorInner(Tensor([7, 9], mindspore.int32), ops.ones((2, 16)), table.shape)
    optimizer((grad,))
    tracemalloc.start()
    optimizer((grad,))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes / 20
    assert np.flatnonzero((value(table) != 1).any(axis=1)).tolist() == [7, 9]


BIG = [(600, 500)]  # enough work for a second thread


def test_two_optimizers_step_on_two_threads():
    start, gradients = problems.weights(BIG), problems.gradients(10, BIG)
    rules = [ADAMW, RULES["Adafactor"]]
    optimizers = [Optimizer(parameters(start), rule, threads=2) for rule in rules]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, optimizers, [gradients] * 2))
    for optimizer, rule in zip(optimizers, rules, strict=True):
        assert_same(values(optimizer.parameters), with_numpy(rule, start, gradients))
    assert mindspore.grad(ops.square)(Tensor(3.0)) == 6  # Recording is on again.


def test_forked_loader_workers_start_after_threaded_steps():
    start, gradients = problems.weights(BIG), problems.gradients(4, BIG)
    optimizer = Optimizer(parameters(start), ADAMW, threads=2)
    run(optimizer, gradients[:1])
    source = [tuple(each) for each in gradients[1:]]
    loader = dataset.GeneratorDataset(source, ["grad"], shuffle=False, num_parallel_workers=2)
    for grads in loader.create_tuple_iterator(num_epochs=1):
        optimizer(grads)
    assert_same(values(optimizer.parameters), with_numpy(ADAMW, start, gradients))
