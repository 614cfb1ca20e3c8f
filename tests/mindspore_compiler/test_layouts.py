"""What the real compiler does with the state, and steps on the slices that it leaves to rank 0."""

import re
from unittest import mock

import mindspore
import numpy as np
import pytest
from mindspore import Tensor, nn, ops
from mindspore.nn.utils import no_init_parameters
from mindspore.parallel.auto_parallel import AutoParallel

import polyopt
import polyopt_mindspore
from mindspore_slices import (
    ELEMENTWISE,
    SHAPES,
    assert_holds_first_slices,
    build,
    contents,
    load,
    train,
)
from polyopt_mindspore import Optimizer

SHARDED_OPTIMIZER = {
    "enable_parallel_optimizer": True,
    "parallel_optimizer_config": {"parallel_optimizer_threshold": 0},
}
CONTEXTS = {
    "tensor": {"parallel_mode": "semi_auto_parallel"},
    "optimizer": {"parallel_mode": "semi_auto_parallel", **SHARDED_OPTIMIZER},
    "propagation": {"parallel_mode": "auto_parallel", "search_mode": "sharding_propagation"},
    "wrapper": None,
}
NATIVE_LAYOUTS = {}
pytestmark = pytest.mark.filterwarnings("error:Graphs compiled with this optimizer")


class Net(nn.Cell):
    """A weight that is cut by columns, a square one that is cut by rows, and a bias."""

    def __init__(self, weights):
        super().__init__()
        self.w0, self.w1, self.w2 = weights
        self.by_columns = ops.MatMul().shard(((2, 1), (1, 4)))
        self.by_rows = ops.MatMul().shard(((2, 4), (4, 1)))
        self.add = ops.Add().shard(((2, 1), (1,)))

    def construct(self, x):
        x = ops.cast(x, self.w0.dtype)
        return self.add(self.by_rows(self.by_columns(x, self.w0), self.w1), self.w2).sum()


def set_context(how):
    if CONTEXTS[how]:
        mindspore.set_auto_parallel_context(device_num=8, full_batch=True, **CONTEXTS[how])


def training_cell(how, optimizer):
    cell = nn.TrainOneStepCell(Net(optimizer.parameters), optimizer).set_train()
    if how == "wrapper":
        cell = AutoParallel(cell)
        cell.dataset_strategy("full_batch")
        cell.hsdp(threshold=0)
    return cell


def batch(size=8):
    return Tensor(np.ones((size, SHAPES[0][0]), np.float32))


def compiled(for_gpus, how, make, dtype="float32", lazy=True):
    set_context(how)
    optimizer = build(make, dtype, lazy)
    large = [x for x in optimizer.get_parameters() if x.shape in SHAPES]
    assert all(each.has_init == lazy for each in large)
    cell = training_cell(how, optimizer)
    with for_gpus():
        cell.compile(batch())
    mindspore.reset_auto_parallel_context()
    return optimizer, cell


def assert_laid_out_like_native_adam(optimizer, cell, whole, native_layouts):
    layouts, expected = cell.parameter_layout_dict, contents(whole)
    assert all(param.shape not in SHAPES[:2] for param in optimizer.parameters[:2])
    for key, each in optimizer.parameters_dict().items():
        if key in expected and expected[key].shape in SHAPES:
            weight = key[-2:]
            assert layouts[key] == layouts[weight] == native_layouts[f"moment1.{weight}"], key
            assert each.shape == optimizer.parameters_dict()[weight].shape
        else:
            assert key not in layouts
            assert key not in expected or each.shape == expected[key].shape


CASES = [("wrapper", name, "float32", True) for name in ELEMENTWISE] + [
    (how, name, dtype, lazy)
    for how in CONTEXTS
    for name, dtype in [("ScheduleFreeAdamW", "float32"), ("SGD", "float16"), ("nn.SGD", "float16")]
    for lazy in (False, True)
]


@pytest.mark.parametrize(("how", "name", "dtype", "lazy"), list(dict.fromkeys(CASES)))
def test_state_is_sliced_with_its_weight_and_steps_as_in_one_process(
    for_gpus, how, name, dtype, lazy
):
    if how not in NATIVE_LAYOUTS:
        NATIVE_LAYOUTS[how] = compiled(for_gpus, how, nn.Adam)[1].parameter_layout_dict
    optimizer, cell = compiled(for_gpus, how, ELEMENTWISE[name], dtype, lazy)
    whole = build(ELEMENTWISE[name], dtype)
    train(whole, compiled=True)
    assert_laid_out_like_native_adam(optimizer, cell, whole, NATIVE_LAYOUTS[how])
    load(optimizer)
    train(optimizer, compiled=True)
    assert_holds_first_slices(optimizer, whole)


@pytest.mark.parametrize("how", CONTEXTS)
def test_options_and_a_second_compilation_follow_the_slicing(for_gpus, how):
    optimizer, cell = compiled(for_gpus, how, lambda x: Optimizer(x, polyopt.ScheduleFreeAdamW()))
    load(optimizer)
    sliced = {key: array.shape for key, array in contents(optimizer).items()}
    optimizer.set(lr=0.5, betas=(0.8, 0.9))
    optimizer.load_state_dict(optimizer.state_dict())
    set_context(how)
    with for_gpus():
        cell.compile(batch(16))
    assert {key: array.shape for key, array in contents(optimizer).items()} == sliced


@pytest.mark.parametrize("how", ["optimizer", "wrapper"])
@pytest.mark.parametrize("built", ["before", "after"])
def test_an_optimizer_outside_the_compiled_model_steps_on_its_slices(for_gpus, how, built):
    make = ELEMENTWISE["ScheduleFreeAdamW"]
    set_context(how)
    first = build(make if built == "before" else nn.Adam, lazy=True)
    with no_init_parameters():
        model = training_cell(how, nn.SGD(first.parameters))
    with for_gpus():
        model.compile(batch())
    mindspore.reset_auto_parallel_context()
    mindspore.set_context(mode=mindspore.PYNATIVE_MODE)
    optimizer, whole = first if built == "before" else make(first.parameters), build(make)
    load(optimizer)
    for each in optimizer, whole:
        train(each, compiled=False)
    assert optimizer.parameters[0].shape != SHAPES[0]
    assert_holds_first_slices(optimizer, whole)
    with pytest.raises(RuntimeError, match=r"Lamb needs the whole of parameter 'w0'"):
        train(Optimizer(first.parameters, polyopt.Lamb()), compiled=False)


@pytest.mark.parametrize("how", ["tensor", "wrapper"])
@pytest.mark.parametrize(
    "make",
    [
        lambda params: Optimizer(params, polyopt.AdamW(), max_grad_norm=1.0),
        lambda params: Optimizer(params, polyopt.AdamW(cautious=True)),
        lambda params: Optimizer([{"params": params, "grad_centralization": True}], polyopt.Lion()),
        polyopt_mindspore.AdaFactor,
    ],
)
def test_a_sum_is_refused_before_anything_is_sliced(for_gpus, how, make):
    set_context(how)
    optimizer = build(make, lazy=True)
    cell = training_cell(how, optimizer)
    with for_gpus(), pytest.raises(RuntimeError, match="each device a slice"):
        cell.compile(batch())
    assert [param.shape for param in optimizer.parameters] == SHAPES


def test_a_rank_saves_its_slices_with_our_metadata(for_gpus, tmp_path):
    optimizer, cell = compiled(for_gpus, "wrapper", ELEMENTWISE["ScheduleFreeAdamW"])
    file = str(tmp_path / "rank.ckpt")
    mindspore.save_checkpoint(cell, file, integrated_save=False)
    saved = mindspore.load_checkpoint(file)
    assert {key: x.shape for key, x in optimizer.parameters_dict().items()} == {
        key: x.shape for key, x in saved.items()
    }


def compiled_text(for_gpus, cell, folder):
    mindspore.set_context(save_graphs=1, save_graphs_path=str(folder))
    try:
        with for_gpus():
            cell.compile(batch())
    finally:
        mindspore.set_context(save_graphs=0)
    (file,) = folder.rglob("*_validate_*.ir")
    return file.read_text()


class Normalized(nn.Optimizer):
    """An optimizer that takes a norm, written for MindSpore alone."""

    def __init__(self, params):
        super().__init__(0.1, params)

    def construct(self, grads):
        for at in range(len(grads)):
            ops.assign_sub(self.parameters[at], grads[at] / ops.sqrt(ops.square(grads[at]).sum()))
        return True


def test_the_compiler_adds_no_collective_to_a_step_so_a_sum_would_be_partial(for_gpus, tmp_path):
    found = []
    for at, make in enumerate([nn.Adam, Normalized, ELEMENTWISE["ScheduleFreeAdamW"]]):
        cell = training_cell("wrapper", build(make, lazy=True))
        graph = compiled_text(for_gpus, cell, tmp_path / str(at))
        found.append(sorted(re.findall(r"= \w*(AllReduce|AllGather|ReduceScatter)\(", graph)))
    assert found[0]
    assert found[0] == found[1] == found[2]


def test_state_that_was_not_cloned_is_refused(for_gpus):
    with mock.patch.object(mindspore.communication.GlobalComm, "INITED", False):
        optimizer = build(ELEMENTWISE["Lion"])
    cell = training_cell("wrapper", optimizer)
    with for_gpus(), pytest.raises(RuntimeError, match="built before the run became parallel"):
        cell.compile(batch())


class Stage(nn.Cell):
    def __init__(self, weight, stage):
        super().__init__(auto_prefix=False)
        self.weight, self.pipeline_stage = weight, stage
        self.product = ops.MatMul().shard(((1, 1), (1, 4)))

    def construct(self, x):
        return self.product(x, self.weight)


class Stages(nn.Cell):
    def __init__(self, weights):
        super().__init__(auto_prefix=False)
        self.first, self.second = Stage(weights[0], 0), Stage(weights[1], 1)

    def construct(self, x):
        return self.second(self.first(x)).sum()


@pytest.mark.parametrize("name", ["nn.Adam", "Lion", "ScheduleFreeAdamW"])
def test_a_pipeline_stage_slices_and_writes_only_its_own_state(for_gpus, name, tmp_path):
    set_context("tensor")
    mindspore.set_auto_parallel_context(pipeline_stages=2)
    optimizer = build(lambda params: ELEMENTWISE[name](params[:2]), lazy=True)
    net = Stages(optimizer.parameters)
    cell = nn.TrainOneStepCell(nn.PipelineCell(net, 2), optimizer)
    graph = compiled_text(for_gpus, cell.set_train(), tmp_path)
    mindspore.reset_auto_parallel_context()
    optimizer.set(weight_decay=0.0)
    large = {key: x for key, x in optimizer.parameters_dict().items() if x.ndim == 2}
    assert {x.shape for key, x in large.items() if key.endswith("w0")} == {(16, 8)}
    written = " ".join(re.findall(r"(?:Assign|Adam)\((.*?)\)", graph))
    assert {key for key in large if re.search(rf"%para\d+_{key}\b", written)} == {
        key for key in large if key.endswith("w0")
    }
    assert all(x.has_init for key, x in large.items() if key.endswith("w1"))
    with pytest.raises(polyopt.CheckpointError, match="not hold the whole of parameter"):
        polyopt_mindspore.export(net, optimizer)
