"""The options of timm's Muon, as `compare` reads them."""

import pytest
import torch

import polyopt
from command_line import polyopt as command
from conformance.references.timm import optimizer_class
from polyopt.frameworks.catalogue import find_class
from polyopt.rule import with_options

TABLE = ((3.0, -3.0, 1.0), (2.0, -1.5, 0.5))


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"nesterov": True, "momentum": 0.7, "weight_decay": 0.3, "adjust_lr_fn": None},
        {"ns_coefficients": TABLE, "ns_steps": 4, "adjust_lr_fn": "original", "eps": 9.0},
        {"ns_coefficients": "polar_express", "ns_steps": 8, "adjust_lr_fn": "rms_to_rms"},
        {"ns_coefficients": "quintic", "ns_steps": 3},
        {"ns_coefficients": "original"},
        {"ns_coefficients": "polar_express_safer", "ns_steps": 9},
    ],
    ids=str,
)
def test_its_arguments_give_the_rule_that_it_follows(arguments, monkeypatch):
    iteration = optimizer_class("muon", "zeropower_via_newtonschulz")
    unrounded = [torch.float64 if x is torch.bfloat16 else x for x in iteration.__defaults__]
    monkeypatch.setattr(iteration, "__defaults__", tuple(unrounded))
    rule = with_options(find_class("timm.Muon").rule(arguments), {"ns_dtype": "float32"})
    torch.manual_seed(0)
    params = [torch.randn(shape, dtype=torch.float64) for shape in ((12, 7), (5, 9))]
    arrays = [each.numpy().copy() for each in params]
    theirs, ours = (
        optimizer_class("muon", "Muon")(params, **arguments),
        polyopt.Optimizer(arrays, rule),
    )
    for _ in range(4):
        for param in params:
            param.grad = torch.randn_like(param)
        ours.step([each.grad.numpy() for each in params])
        theirs.step()
    torch.testing.assert_close(list(map(torch.from_numpy, arrays)), params, rtol=0, atol=1e-10)


def test_arguments_that_no_option_follows_are_refused():
    for name in ("safety_factor", "conv_mode", "algo", "scale_eps"):
        assert name in command("explain", "timm.Muon", "--set", f"{name}=2", status=2)
    assert "'quintic'" in command("explain", "timm.Muon", "--set", "ns_coefficients='a'", status=2)
