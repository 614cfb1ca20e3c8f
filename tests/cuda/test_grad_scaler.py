"""torch's own GradScaler, over an optimizer whose tensors pass for the emulated GPU's."""

import pytest

import polyopt
from problems import gradients, weights

torch = pytest.importorskip("torch")
polyopt_torch = pytest.importorskip("polyopt_torch")
SHAPES = [(12, 7), (19,)]
OVERFLOWS = [True, False, False, True, True, False, True]


def on_gpu(gpu, params, rule=None):
    class Backend(polyopt_torch.backend.TorchBackend):
        def view(self, tensor):
            return super().view(tensor)._replace(device="cuda:0")

        def download(self, tensor):
            gpu.log.append("wait for the stream")
            return tensor.numpy().copy()

        def cuda_stream(self, index):
            return gpu.stream

    class Optimizer(polyopt_torch.Optimizer):
        _step_supports_amp_scaling = True

    optimizer = (
        Optimizer(params, rule, engine="fused") if rule else polyopt_torch.AdamW(params, fused=True)
    )
    optimizer._stepper.engine_choice.engine = "fused"
    stepper = optimizer._stepper
    stepper.backend = stepper.engine_choice.backend = stepper._plan.backend = Backend()
    return optimizer


def train(gpu, make, unscale_first):
    params = [torch.nn.Parameter(torch.from_numpy(each)) for each in weights(SHAPES)]
    optimizer, scaler = make(params), torch.amp.GradScaler("cpu", init_scale=1000.0)
    for overflow, grads in zip(OVERFLOWS, gradients(len(OVERFLOWS), SHAPES), strict=True):
        optimizer.zero_grad()
        loss = sum((p * torch.from_numpy(g)).sum() for p, g in zip(params, grads, strict=True))
        scaler.scale(loss * (torch.inf if overflow else 1)).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        gpu.synchronize()  # torch's operations are not on the emulated stream.
    return params, optimizer


@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize(
    "read",
    [lambda opt: list(opt.state.values()), lambda opt: opt.state_dict()["state"]],
    ids=["state", "state_dict"],
)
def test_the_kernels_unscale_and_skip_as_the_scaler_itself_would(gpu, read, unscale_first):
    rule = polyopt.NAdam()
    params, optimizer = train(gpu, lambda params: on_gpu(gpu, params, rule), unscale_first)
    assert gpu.log.count("read back") == len(OVERFLOWS) - 2  # All after the first that counted.
    expected, plain = train(gpu, lambda params: polyopt_torch.Optimizer(params, rule), True)
    torch.testing.assert_close(read(optimizer), read(plain), rtol=0, atol=0)
    torch.testing.assert_close(params, expected, rtol=0, atol=0)
    assert optimizer.state[params[0]]["step"] == OVERFLOWS.count(False)


def test_a_fused_drop_in_never_waits(gpu):
    params, optimizer = train(gpu, lambda params: on_gpu(gpu, params), True)
    assert not {"read back", "wait for the stream"} & set(gpu.log)
    expected, native = train(gpu, lambda params: torch.optim.AdamW(params, fused=True), True)
    found = params, optimizer.state_dict()["state"]
    torch.testing.assert_close(
        found, (expected, native.state_dict()["state"]), rtol=1e-5, atol=1e-8
    )


def test_a_load_after_a_skipped_step_keeps_its_own_count(gpu):
    rule = polyopt.AdamW()
    params, optimizer = train(gpu, lambda params: on_gpu(gpu, params, rule), False)
    saved = train(gpu, lambda params: polyopt_torch.Optimizer(params, rule), True)[1].state_dict()
    for entry in saved["state"].values():
        entry["step"] = torch.tensor(40.0)
    optimizer.load_state_dict(saved)
    assert optimizer.state[params[0]]["step"] == 40
    assert [state.step for state in optimizer._current_groups()[0].parameters] == [40, 40]


def test_on_the_cpu_the_scaler_does_its_own_work():
    params = [torch.nn.Parameter(torch.ones(3))]
    optimizer = polyopt_torch.Optimizer(params, polyopt.AdamW(), engine="fused")
    assert not optimizer._step_supports_amp_scaling


@pytest.mark.skipif(
    not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="torch has no exchange table"
)
def test_compiled_code_finds_the_addresses_for_a_cuda_table(gpu, monkeypatch):
    params, expected = (
        [torch.nn.Parameter(torch.from_numpy(each)) for each in weights(SHAPES)] for _ in range(2)
    )
    rule, held = polyopt.AdamW(), []  # Each gradient is kept, so that the next lies elsewhere.
    optimizer, plain = on_gpu(gpu, params, rule), polyopt_torch.Optimizer(expected, rule)
    for step, grads in enumerate(gradients(6, SHAPES)):
        for param, twin, grad in zip(params, expected, grads, strict=True):
            param.grad = twin.grad = torch.from_numpy(grad)
            held.append(param.grad)
        if step == 2:
            params[0].grad = expected[0].grad = None
        if step == 4:
            params[1].data = params[1].detach().clone()
        gpu.log.clear()
        with monkeypatch.context() as patch:
            for name in ("view", "addresses", "layouts") if step not in (0, 4) else ():
                patch.setattr(optimizer._stepper.backend, name, None)
            optimizer.step()
        assert gpu.log.count("launch") == 1
        gpu.synchronize()
        plain.step()
        torch.testing.assert_close(params, expected, rtol=0, atol=0)
