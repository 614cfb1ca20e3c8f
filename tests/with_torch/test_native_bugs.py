"""Faults of the native classes that the drop-ins leave out.

When torch mends one, its test fails: remove the test, and its row in docs/pytorch.md.
"""

import pytest
import torch
from torch_runs import drift, drop_in_class, native_class, parameters, parameters_of, train

import polyopt_torch


def test_fused_adam_pairs_elements_by_address():
    def error(cls):
        start, plain = parameters([(4, 3, 2, 5)]), parameters([(4, 3, 2, 5)])
        odd = [start[0].detach().contiguous(memory_format=torch.channels_last)]
        train(cls(odd, lr=0.1, fused=True), 3)
        return drift(odd, parameters_of(train(torch.optim.Adam(plain, lr=0.1), 3)), start)

    assert error(torch.optim.Adam) > 0.1
    assert error(polyopt_torch.Adam) < 1e-5


def test_fused_adam_hides_its_writes_from_autograd():
    def versions_added(cls):
        optimizer = train(cls(parameters(), fused=True), 1)
        before = parameters_of(optimizer)[0]._version
        optimizer.step()
        return parameters_of(optimizer)[0]._version - before

    assert versions_added(torch.optim.Adam) == 0
    assert versions_added(polyopt_torch.Adam) > 0


def test_muon_normalizes_its_own_momentum_in_bfloat16():
    def momentum(cls):
        (param,) = parameters([(4, 4)], torch.bfloat16)
        param.grad = torch.full_like(param, 8.0)
        optimizer = cls([param], momentum=0.5, nesterov=False)
        optimizer.step()
        return optimizer.state[param]["momentum_buffer"].unique().item()

    assert momentum(torch.optim.Muon) == 0.25
    assert momentum(polyopt_torch.Muon) == 4.0


@pytest.mark.parametrize(
    ("name", "key"), [("NAdam", "mu_product"), ("transformers.Adafactor", "exp_avg_sq_row")]
)
def test_loading_rounds_float32_state_to_the_parameters_type(name, key):
    def survives(cls):
        optimizer = train(cls(parameters(dtype=torch.bfloat16)), 3)
        saved = optimizer.state_dict()
        optimizer.load_state_dict(saved)
        return torch.equal(optimizer.state_dict()["state"][0][key].float(), saved["state"][0][key])

    assert not survives(native_class(name))
    assert survives(drop_in_class(name))
