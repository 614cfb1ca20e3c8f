"""Cases for `polyopt.onnx.run_node` that run on any framework's tensors."""

import functools
import importlib
import itertools
from typing import NamedTuple

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from polyopt.onnx import DOMAIN, run_node

STATE_COUNTS = {"Adagrad": 1, "Momentum": 1, "Adam": 2}
# The evaluator does some arithmetic on attributes in float32, so these are exact there.
SETTINGS = [
    ("Adagrad", {}),
    ("Adagrad", {"decay_factor": 0.25, "epsilon": 2**-10, "norm_coefficient": 0.125}),
    ("Momentum", {"alpha": 0.875, "beta": 0.25, "mode": "standard", "norm_coefficient": 0.125}),
    ("Momentum", {"alpha": 0.875, "beta": 0.25, "mode": "nesterov", "norm_coefficient": 0.125}),
    ("Momentum", {"alpha": 0.0, "beta": 0.5, "mode": "standard", "norm_coefficient": 0.0}),
    ("Adam", {}),
    (
        "Adam",
        {
            "alpha": 0.75,
            "beta": 0.9375,
            "epsilon": 2**-10,
            "norm_coefficient": 0.125,
            "norm_coefficient_post": 0.0625,
        },
    ),
]
# Each shape with the size of its values. The small ones are where epsilon decides.
TENSORS = [((3, 5), 1.0), ((7,), 1e-5), ((), 1.0)]
TOLERANCES = {"float32": 2e-6, "float64": 1e-13}


class Case(NamedTuple):
    name: str
    node: onnx.NodeProto
    inputs: list
    outputs: list
    tolerance: float  # a share of each output's largest value


def make_node(op_type, attributes, count=1):
    states = STATE_COUNTS[op_type]
    inputs = ["R", "T", *(f"in{at}" for at in range(count * (2 + states)))]
    outputs = [f"out{at}" for at in range(count * (1 + states))]
    return onnx.helper.make_node(op_type, inputs, outputs, domain=DOMAIN, **attributes)


def evaluator_for(node):
    """Return ONNX's reference evaluator for a node, as a function of the list of inputs."""
    untyped = onnx.helper.make_empty_tensor_value_info
    graph = onnx.helper.make_graph(
        [node], "step", list(map(untyped, node.input)), list(map(untyped, node.output))
    )
    evaluator = ReferenceEvaluator(graph, opsets={DOMAIN: 1})
    return lambda inputs: evaluator.run(None, dict(zip(node.input, inputs, strict=True)))


def evaluate(node, inputs):
    return evaluator_for(node)(inputs)


@functools.cache
def node_tests():
    """Return the onnx package's own tests of the three operators."""
    # Importing a module registers its cases. The public loader builds every operator's.
    package = importlib.import_module("onnx.backend.test.case.node")
    for op_type in STATE_COUNTS:
        importlib.import_module(f"{package.__name__}.{op_type.lower()}")
    return [
        Case(test.name, test.model.graph.node[0], *test.data_sets[0], TOLERANCES["float32"])
        for test in package._NodeTestCases
        if test.model.graph.node[0].domain == DOMAIN
    ]


def evaluator_case(op_type, attributes, updates, dtype):
    random = np.random.default_rng(updates)
    rate, count = np.array(0.1, dtype), np.array(updates, np.int64)
    rows, results = [], []
    for shape, size in TENSORS:
        values = [size * random.normal(size=shape) for _ in range(2 + STATE_COUNTS[op_type])]
        if op_type != "Momentum":
            values[-1] = values[-1] ** 2
        rows.append([np.asarray(value, dtype) for value in values])
        # One tensor at a time, because the evaluator rounds several tensors' Adam to float32.
        wide = [each.astype(np.float64) for each in (rate, *rows[-1])]
        results.append(evaluate(make_node(op_type, attributes), [wide[0], count, *wide[1:]]))
    return Case(
        "-".join(map(str, [op_type, *attributes.values(), f"T{updates}", dtype])),
        make_node(op_type, attributes, len(TENSORS)),
        [rate, count, *itertools.chain(*zip(*rows, strict=True))],
        list(itertools.chain(*zip(*results, strict=True))),
        TOLERANCES[dtype],
    )


@functools.cache
def evaluator_cases(dtype):
    """Return cases at T > 0 too, which the node tests never reach."""
    return [
        evaluator_case(op_type, attributes, updates, dtype)
        for op_type, attributes in SETTINGS
        for updates in (0, 1, 2, 50)
    ]


def all_cases(dtypes=("float32", "float64")):
    return node_tests() + [case for dtype in dtypes for case in evaluator_cases(dtype)]


def check(case, to_tensor, to_numpy):
    arrays = [np.asarray(each) for each in case.inputs]
    tensors = [to_tensor(each.copy()) for each in arrays]
    outputs = run_node(case.node, tensors)
    for name, output, expected in zip(case.node.output, outputs, case.outputs, strict=True):
        where = f"{case.name}: {name}"
        assert isinstance(output, type(tensors[2])), where
        assert not any(output is tensor for tensor in tensors), where
        found = to_numpy(output)
        assert (found.shape, found.dtype) == (np.shape(expected), arrays[2].dtype), where
        limit = case.tolerance * np.abs(expected).max()
        np.testing.assert_allclose(found, expected, rtol=0, atol=limit, err_msg=where)
    for tensor, array in zip(tensors, arrays, strict=True):
        np.testing.assert_array_equal(to_numpy(tensor), array, err_msg=f"{case.name}: an input")


def check_all(to_tensor, to_numpy, dtypes=("float32", "float64")):
    """Run every case on the tensors that `to_tensor` makes of NumPy arrays."""
    assert len(node_tests()) >= 7
    for case in all_cases(dtypes):
        check(case, to_tensor, to_numpy)
