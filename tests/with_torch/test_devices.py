"""Devices that are not at hand, as far as torch's meta and fake tensors show them."""

import dataclasses

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import polyopt
import polyopt_torch
from polyopt.rules import BUILT_IN
from polyopt_torch.backend import BACKEND


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithNumbers(polyopt.Rule):
    def update(self, xp, param, grad, state, step):
        low = xp.maximum(grad, 0.5) + xp.minimum(-0.5, grad) + xp.clip(grad, -0.25, 0.75)
        one = xp.asarray(1.0, dtype=param.dtype, device=param.device)
        return param - low * xp.sign(grad) * xp.where(grad > 0, one, 2.0), {}


class HostCopies(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in (torch.asarray, torch.tensor, torch.as_tensor) and result.is_meta:
            self.found += [] if torch.is_tensor(args[0]) else [args[0]]
        return result


ON_DEVICE = [x for x in (*BUILT_IN, WithNumbers) if x.name not in ("Prodigy", "SOAP", "Shampoo")]


@pytest.mark.filterwarnings("ignore::polyopt.FallbackWarning")
@pytest.mark.parametrize("cls", ON_DEVICE, ids=lambda cls: cls.name)
@pytest.mark.parametrize("engine", ["auto", "eager"])
def test_a_step_copies_no_number_from_the_host(cls, engine):
    """On a GPU that would wait for the stream, and break a capture."""
    param = torch.nn.Parameter(torch.empty(8, 6, device="meta"))
    param.grad = torch.empty_like(param)
    optimizer = polyopt_torch.Optimizer([param], cls(), capturable=engine == "auto", engine=engine)
    optimizer.step()
    with HostCopies() as copies:
        optimizer.step()
    assert not copies.found


def test_functions_of_a_tensor_and_a_number_have_the_kernels_bits():
    grad = torch.tensor([-2.0, -0.3, -0.0, 0.0, 0.6, 3.0, torch.inf, torch.nan])
    found = [torch.nn.Parameter(torch.ones(8)) for _ in range(2)]
    for param, engine in zip(found, ("fused", "eager"), strict=True):
        param.grad = grad
        polyopt_torch.Optimizer([param], WithNumbers(), engine=engine).step()
    torch.testing.assert_close(*found, rtol=0, atol=0, equal_nan=True)


def test_ascend_gets_no_float64_even_if_is_cuda_is_made_true(monkeypatch):
    """torch_npu's `transfer_to_npu` assigns that attribute."""
    tensor = torch.empty(3, device="meta")
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    assert BACKEND.widest_float(tensor) == "float32"
    assert BACKEND.view(tensor).device == "meta"


def test_a_capture_on_xpu_is_refused_without_capturable(monkeypatch):
    param = torch.nn.Parameter(torch.empty(8, device="meta"))
    param.grad = torch.empty_like(param)
    optimizer = polyopt_torch.AdamW([param])
    optimizer.step()
    for name in ("is_initialized", "is_current_stream_capturing"):
        monkeypatch.setattr(torch.xpu, name, lambda: True, raising=False)
    with pytest.raises(RuntimeError, match="capturable"):
        optimizer.step()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch has no fake MPS tensors")
def test_mps_leaves_its_decompositions_to_the_cpu():
    places = []

    class Places(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "qr" in str(function):
                places.append(args[0].device.type)
            return function(*args, **kwargs or {})

    with FakeTensorMode(), Places():
        q, r = BACKEND.xp.linalg.qr(torch.empty(4, 4, device="mps"))
    assert (places, q.device.type, r.device.type) == (["cpu"], "mps", "mps")
