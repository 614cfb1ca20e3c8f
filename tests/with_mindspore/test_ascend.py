"""What can be known without an Ascend device about how a step would run there."""

import re
import sys
from typing import NamedTuple

import mindspore
import pytest
from mindspore import Tensor, mint, nn, ops
from mindspore.common.sparse_tensor import RowTensorInner
from ms_runs import RULES, one_by_one, parameters, rates, tensors

import polyopt_mindspore
import problems
from polyopt_mindspore import Optimizer, private
from polyopt_mindspore.script import OPERATIONS

SHAPES = [(5, 7), (2, 3)]
GRADS = tensors(problems.gradients(1, SHAPES)[0])
FUNCTIONS = ("mindspore.ops.function", "mindspore.ops.auto_generate")
PLUMBING = ("TupleGetItem", "Partial", "Depend")  # These launch nothing.
READS = {"asnumpy", "numpy", "item", "tolist", "__bool__", "__float__", "__int__", "__array__"}
HOST_ACCESS = READS | {"data_ptr", "from_numpy", "_check_tensor_input"}  # the last is in Tensor()


class Seen(NamedTuple):
    operations: set
    names: set
    dtypes: set


def platforms(operation):
    """Return the line of the installed documentation that lists an operation's devices."""
    if operation is private.SplitWithSize:
        operation = mint.split  # Its public form.
    text = operation.__doc__ or ""
    if listed := re.search(r"Supported Platforms:\s*(.*)", text):
        return listed[1]
    referred = re.search(r":func:`mindspore\.ops\.(\w+)`", text)
    return platforms(getattr(ops, referred[1])) if referred else ""


def watch(step, grads):
    """Return the operations that a step calls, the names of all its calls, and their dtypes."""
    seen = Seen(set(), set(), set())

    def note(frame, event, argument):
        code, owner = frame.f_code, frame.f_locals.get("self")
        if event == "c_call":
            seen.names.add(argument.__name__)
        elif event == "return" and isinstance(argument, Tensor):
            seen.dtypes.add(argument.dtype)
        elif event == "call":
            seen.names.add(code.co_name)
            if frame.f_back.f_globals.get("__name__", "").startswith(
                ("polyopt", ops.Map.__module__)
            ):
                if isinstance(owner, ops.Primitive) and owner.name not in PLUMBING:
                    seen.operations.add(type(owner))
                elif frame.f_globals.get("__name__", "").startswith(FUNCTIONS):
                    seen.operations.add(frame.f_globals[code.co_name])

    step(grads)  # The first step prepares, on the host.
    sys.setprofile(note)
    try:
        step(grads)
    finally:
        sys.setprofile(None)
    return seen


def assert_fit_for_ascend(optimizer, seen):
    assert seen.operations
    assert [each for each in seen.operations if "Ascend" not in platforms(each)] == []
    assert mindspore.float32 in seen.dtypes
    assert mindspore.float64 not in seen.dtypes | {p.dtype for p in optimizer.get_parameters()}


# The host waits for the sums behind shared state.
each_rule = pytest.mark.parametrize(
    "rule", [x for x in RULES.values() if not x.init_shared()], ids=lambda rule: rule.name
)


@each_rule
def test_a_step_on_a_device_stays_there(rule):
    params = parameters(problems.weights(SHAPES, "float16"))
    optimizer = Optimizer(params, rule, learning_rate=rates(0.03, 2), master_weights=True)
    seen = watch(one_by_one(optimizer), GRADS)
    assert_fit_for_ascend(optimizer, seen)
    assert not seen.names & HOST_ACCESS


@pytest.mark.parametrize("name", ["SGD", "Adam", "LazyAdam"])
def test_so_do_the_counters_and_schedules_of_drop_ins(name):
    arguments = {"momentum": 0.9} if name == "SGD" else {}
    params, schedule = parameters(problems.weights(SHAPES)), nn.CosineDecayLR(0.0, 0.1, 10)
    optimizer = getattr(polyopt_mindspore, name)(params, schedule, **arguments)
    sparse = RowTensorInner(Tensor([1, 1], mindspore.int32), ops.ones((2, 7)), SHAPES[0])
    seen = watch(one_by_one(optimizer), GRADS)
    assert_fit_for_ascend(optimizer, seen)
    assert not seen.names & HOST_ACCESS
    assert_fit_for_ascend(optimizer, watch(one_by_one(optimizer), (sparse, GRADS[1])))


@each_rule
def test_the_eager_engine_uses_such_operations_too(rule):
    optimizer = Optimizer(parameters(problems.weights(SHAPES)), rule, engine="eager")
    assert_fit_for_ascend(optimizer, watch(optimizer, GRADS))


def test_every_operation_that_a_rule_may_need_lists_ascend():
    own = OPERATIONS | {"svd": ops.svd, "pick": ops.swapaxes}  # Those two are written by us.
    printed = [each for each in own.values() if not isinstance(each, mindspore.Type)]
    operators = (
        "matrix_solve add sub mul div pow neg matmul less less_equal greater greater_equal eq ne"
    )
    used = [*printed, *(getattr(ops, name) for name in operators.split())]
    assert [each for each in used if "Ascend" not in platforms(each)] == []


def test_these_checks_can_fail():
    assert "Ascend" not in platforms(ops.FusedAdaFactor)
    for access in (Tensor.asnumpy, Tensor.data_ptr, lambda x: bool(x.sum()), lambda _: Tensor(1.0)):
        assert watch(access, GRADS[0]).names & HOST_ACCESS
    assert mindspore.float64 in watch(lambda x: ops.cast(x, mindspore.float64), GRADS[0]).dtypes
