"""The Triton engine under torch's own tools, and `polyopt check-device`."""

import pytest

import polyopt
from command_line import polyopt as command
from polyopt.compiler import triton as printer
from polyopt.compiler.ir import NotFusableError
from polyopt.rules import BUILT_IN
from problems import gradients, weights

torch = pytest.importorskip("torch")
polyopt_torch = pytest.importorskip("polyopt_torch")
SHAPES = [(12, 7), (19,)]
OVERFLOWS = [True, False, False, True, True, False, True]


def scaled_run(engine, **settings):
    params = [torch.nn.Parameter(torch.from_numpy(each)) for each in weights(SHAPES)]
    optimizer = polyopt_torch.Optimizer(params, polyopt.NAdam(), engine=engine, **settings)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    for overflow, grads in zip(OVERFLOWS, gradients(len(OVERFLOWS), SHAPES), strict=True):
        optimizer.zero_grad()
        loss = sum((p * torch.from_numpy(g)).sum() for p, g in zip(params, grads, strict=True))
        scaler.scale(loss * (torch.inf if overflow else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.engines == (engine,)
    return params, optimizer.state_dict()["state"]


@pytest.mark.parametrize("settings", [{}, {"max_grad_norm": 1.0}], ids=str)
def test_the_kernels_unscale_and_skip_as_the_scaler_itself_would(gpu, settings):
    found = scaled_run("triton", **settings)
    torch.testing.assert_close(found, scaled_run("fused", **settings), rtol=0, atol=0)
    assert found[1][0]["step"] == OVERFLOWS.count(False)
    assert gpu.log.count("launch") > OVERFLOWS.count(False)  # The kernels saw overflowed steps.


def check_device(*arguments, status=0):
    return command("check-device", "--framework", "torch", *arguments, status=status)


def test_check_device_compares_and_times_each_engine(gpu):
    report = check_device("--device", "cpu", "--rule", "adam", "--width", 2, "--json")
    assert [(row["engine"], row["ran"]) for row in report["rows"]] == [
        ("auto", "fused"),
        ("fused", "fused"),
        ("triton", "triton"),
        ("foreach", "foreach"),
    ]
    assert [row["drift"] for row in report["rows"][:3]] == [0, 0, 0]
    assert all(row["ms"] > 0 and row["native_ms"] > 0 for row in report["rows"])


def test_check_device_passes_every_rule_and_form_on_the_cpu():
    report = check_device("--device", "cpu", "--engine", "foreach", "--width", 0, "--json")
    assert {row["rule"] for row in report["rows"]} > {each.name for each in BUILT_IN}


def test_check_device_times_torchs_adamw():
    arguments = "--device", "cpu", "--rule", "AdamW", "--engine", "fused", "--width", 2, "--json"
    assert check_device(*arguments)["rows"][0]["native_ms"] > 0


@pytest.mark.parametrize("error", [NotFusableError, ValueError])
def test_check_device_fails_if_a_kernel_does_not_load(gpu, monkeypatch, error):
    def load(source, device):
        raise error("it did not load")

    monkeypatch.setattr("polyopt.runtime.executors.triton.device.load", load)
    arguments = "--device", "cpu", "--rule", "SGD", "--width", 0, "--json"
    (failed,) = [row for row in check_device(*arguments, status=1)["rows"] if not row["agrees"]]
    assert failed["engine"] == "triton"
    assert "it did not load" in failed["note"]


def test_check_device_shows_a_wrong_kernel(gpu, monkeypatch):
    monkeypatch.setitem(printer._FORMS, "sign", "{0} * 0.5")
    arguments = "--device", "cpu", "--rule", "Lion", "--engine", "triton", "--width", 0
    text = check_device(*arguments, status=1)
    assert "| Lion | triton | triton | FAILED" in text
    assert "0 agree with the CPU, and 1 do not." in text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--device", "cpu", "--rule", "Adamm"], "--rule takes"),
        (["--device", "meta"], "torch cannot use 'meta'"),
        (["--device", "abacus"], "torch cannot use 'abacus'"),
    ],
)
def test_check_device_refuses_what_it_cannot_find(arguments, words):
    assert words in check_device(*arguments, status=2)
