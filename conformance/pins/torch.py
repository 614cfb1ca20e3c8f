"""The bugs of `torch.optim`, and of Hugging Face's Adafactor."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import polyopt_torch
from conformance.natives import class_of
from polyopt.frameworks.catalogue import CLASSES
from problems import drift, gradients, weights


def _parameters(shape, dtype=torch.float32):
    return [torch.nn.Parameter(torch.tensor(*weights([shape])).to(dtype))]


def _trained(optimizer, steps=3):
    (param,) = optimizer.param_groups[0]["params"]
    for (grad,) in gradients(steps, [param.shape]):
        param.grad = torch.tensor(grad).to(param.dtype)
        optimizer.step()
    return param


def fused_strides():
    shape = 4, 3, 2, 5

    def error(cls):
        odd = _parameters(shape)[0].detach().contiguous(memory_format=torch.channels_last)
        found = _trained(cls([odd], lr=0.1, fused=True))
        expected = _trained(torch.optim.Adam(_parameters(shape), lr=0.1))
        return drift([found.numpy()], [expected.detach().numpy()], weights([shape]))

    assert error(torch.optim.Adam) > 0.1
    assert error(polyopt_torch.Adam) < 1e-5


def fused_versions():
    def versions_added(cls):
        optimizer = cls(_parameters((4, 4)), fused=True)
        before = _trained(optimizer)._version
        return _trained(optimizer)._version - before

    assert versions_added(torch.optim.Adam) == 0
    assert versions_added(polyopt_torch.Adam) > 0


def muon_momentum():
    def momentum(cls):
        (param,) = _parameters((4, 4), torch.bfloat16)
        param.grad = torch.full_like(param, 8.0)
        optimizer = cls([param], momentum=0.5, nesterov=False)
        optimizer.step()
        return optimizer.state[param]["momentum_buffer"].unique().item()

    assert momentum(torch.optim.Muon) == 0.25
    assert momentum(polyopt_torch.Muon) == 4.0


def sharded_adafactor():
    """The error comes before any exchange, so torch's stand-in for a second rank will do."""

    def step(cls):
        model = fully_shard(torch.nn.Linear(4, 6), mesh=dist.init_device_mesh("cpu", (2,)))
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        cls(model.parameters()).step()

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        step(polyopt_torch.Adafactor)
        with pytest.raises(RuntimeError, match="placement changes are not supported"):
            step(torch.optim.Adafactor)
    finally:
        dist.destroy_process_group()


def rounded_on_loading():
    def survives(cls, key):
        optimizer = cls(_parameters((12, 7), torch.bfloat16))
        _trained(optimizer)
        saved = optimizer.state_dict()
        optimizer.load_state_dict(saved)
        return torch.equal(optimizer.state_dict()["state"][0][key].float(), saved["state"][0][key])

    for name, key in (("NAdam", "mu_product"), ("transformers.Adafactor", "exp_avg_sq_row")):
        assert not survives(class_of(CLASSES[f"torch.{name}"]), key), name
        assert survives(class_of(CLASSES[f"torch.{name}"], ours=True), key), name
