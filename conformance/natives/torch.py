"""The classes of `torch.optim`, and Hugging Face's Adafactor."""

import contextlib

import torch

from conformance.natives import class_of
from conformance.problem import parameters, record
from polyopt_torch.driver import TorchDriver

torch.set_num_threads(1)  # The tensors are tiny.


@contextlib.contextmanager
def _default_dtype(dtype):
    """The native classes keep their scalar state in the default type."""
    torch.set_default_dtype(torch.float64 if dtype == "float64" else torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def _some_rows(grad, step):
    rows = torch.arange(step % 3, len(grad), 3, device=grad.device)
    return torch.sparse_coo_tensor(rows[None], grad[rows], grad.shape, check_invariants=True)


def _read(tensor):
    return tensor.numpy(force=True)


def follow(build, states, problem, dtype, device="cpu"):
    """Record the optimizer that `build` makes of parameters, and what `states` reads from it."""
    driver = TorchDriver(device)
    params = parameters(driver, problem, dtype)
    with _default_dtype(dtype):
        optimizer = build(params)
        rate = optimizer.param_groups[0]["lr"]

        def step(number, grads):
            if rate is not None:
                optimizer.param_groups[0]["lr"] = rate * problem.factor(number)
            for param, values in zip(params, grads, strict=True):
                grad = torch.tensor(values, device=device)
                sparse = isinstance(optimizer, torch.optim.SparseAdam)
                param.grad = _some_rows(grad, number) if sparse else grad
            optimizer.step()

        return record(driver, problem, dtype, params, step, lambda: states(optimizer), _read)


def run(setting, problem, dtype, ours=False, device="cpu"):
    return follow(
        lambda params: class_of(setting.native, ours)(params, **setting.arguments),
        lambda optimizer: optimizer.state_dict()["state"].values(),
        problem,
        dtype,
        device,
    )
