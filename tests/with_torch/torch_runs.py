"""Run optimizers on recorded gradients, and compare the outcomes."""

import importlib
import inspect
import io

import pytest
import torch

import polyopt
import polyopt_torch
import problems
from conformance.drop_in_cases import TORCH as SETTINGS
from polyopt.rules import BUILT_IN

MATRICES = [(12, 7), (8, 8), (5, 9)]
HUGGING_FACE = "transformers.Adafactor"

CASES = [(name, settings) for name, each in SETTINGS.items() for settings in each]
CASE_IDS = [f"{name}-{number}" for name, each in SETTINGS.items() for number in range(len(each))]

RULES = [cls(lr=0.02) for cls in BUILT_IN if cls not in (polyopt.SGD, polyopt.Adadelta)]
RULES += [polyopt.SGD(lr=0.05, momentum=0.9), polyopt.Adadelta(), problems.RowNormalized()]


def rule_id(rule):
    return rule.name


def native_class(name):
    if name == HUGGING_FACE:
        return importlib.import_module("transformers.optimization").Adafactor
    if not hasattr(torch.optim, name):
        pytest.skip(f"torch {torch.__version__} has no {name} to compare with")
    return getattr(torch.optim, name)


def require_arguments(name, arguments):
    """Skip a test of an argument that this torch's class, and so its drop-in, does not have yet."""
    if missing := set(arguments) - inspect.signature(drop_in_class(name)).parameters.keys():
        pytest.skip(f"{name} of torch {torch.__version__} has no {', '.join(missing)}")


def drop_in_class(name):
    if name == HUGGING_FACE:
        return polyopt_torch.transformers.Adafactor
    return getattr(polyopt_torch, name)


def shapes_for(name):
    return MATRICES if "Muon" in name else problems.SHAPES


def parameters(shapes=problems.SHAPES, dtype=torch.float32):
    return [torch.nn.Parameter(torch.tensor(each).to(dtype)) for each in problems.weights(shapes)]


def copies(params):
    return [torch.nn.Parameter(param.detach().clone()) for param in params]


def parameters_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def give_gradients(params, grads, step=0, sparse=False):
    """Sparse gradients hold a changing third of the rows."""
    for param, values in zip(params, grads, strict=True):
        grad = torch.tensor(values).to(param.dtype)
        if sparse:
            rows = torch.arange(step % 3, len(grad), 3)
            grad = torch.sparse_coo_tensor(
                rows[None], grad[rows], grad.shape, check_invariants=True
            )
        param.grad = grad


def train(optimizer, stop, start=0, *, sparse=None, step=None, schedule=True):
    """Take the recorded steps from `start` to `stop`, at a changing learning rate."""
    params = parameters_of(optimizer)
    if sparse is None:
        sparse = isinstance(optimizer, torch.optim.SparseAdam)
    recorded = problems.gradients(stop, [tuple(param.shape) for param in params])
    for number in range(start, stop):
        for group in optimizer.param_groups:
            if schedule and group["lr"] is not None:
                group["lr"] = group.setdefault("initial_lr", group["lr"])
                group["lr"] *= problems.rate_factor(number)
        give_gradients(params, recorded[number], number, sparse)
        (step or optimizer.step)()
    return optimizer


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def arrays(tensors):
    tensors = [torch.as_tensor(each).detach().to_dense() for each in tensors]
    return [(torch.view_as_real(x) if x.is_complex() else x).double().numpy() for x in tensors]


def drift(found, expected, start=None):
    return problems.drift(arrays(found), arrays(expected), start and arrays(start))


def state_columns(optimizer):
    """Return each key's values, over all parameters."""
    columns = {}
    for param in parameters_of(optimizer):
        for key, value in optimizer.state.get(param, {}).items():
            columns.setdefault(key, []).append(value)
    return columns


def gaps(found, expected, start):
    """Return the drift between two optimizers in their parameters and in each kind of state."""
    ours, theirs = state_columns(found), state_columns(expected)
    assert ours.keys() == theirs.keys()
    result = {key: drift(ours[key], theirs[key]) for key in theirs}
    return result | {"parameters": drift(parameters_of(found), parameters_of(expected), start)}


def assert_close_runs(found, expected, start, tolerance=1e-5):
    found = gaps(found, expected, start)
    assert all(gap <= tolerance for gap in found.values()), found


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_same_runs(found, expected):
    assert_same(parameters_of(found), parameters_of(expected))
    assert_same(state_columns(found), state_columns(expected))


def skeleton(value):
    """Return a state dict with each tensor's shape and type in its place."""
    if isinstance(value, dict):
        return {key: skeleton(each) for key, each in value.items()}
    if isinstance(value, list):
        return [skeleton(each) for each in value]
    return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else (type(value), value)
