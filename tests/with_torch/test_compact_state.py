"""Compact state in torch: its loader, edits, sparse gradients, and the files of bitsandbytes."""

import copy
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch_runs import through_a_file

import polyopt
import polyopt.testing
import polyopt_torch


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(70, 96), nn.Tanh(), nn.Linear(96, 64)).to(dtype)


def compact(model, rule=None, **settings):
    settings = {"state_dtype": "int8", "rounding": "stochastic"} | settings
    return polyopt_torch.Optimizer(model.parameters(), rule or polyopt.AdamW(lr=0.01), **settings)


def fit(model, optimizer, steps):
    for step in steps:
        x = torch.randn(8, 70, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model(x.to(model[0].weight.dtype)).square().sum().backward()
        optimizer.step()
    return torch.cat([each.detach().flatten().float() for each in model.parameters()])


def test_loading_and_copying_cast_nothing():
    model = network(torch.bfloat16)
    optimizer = compact(model)
    fit(model, optimizer, range(3))
    loaded_model, (copied_model, copied) = copy.deepcopy(model), copy.deepcopy((model, optimizer))
    loaded = compact(loaded_model)
    loaded.load_state_dict(through_a_file(optimizer.state_dict()))
    kept = [loaded.state[x]["exp_avg_sq"].dtype for x in loaded_model.parameters()]
    assert kept == [torch.uint8, torch.float32] * 2
    expected = fit(model, optimizer, range(3, 6))
    assert torch.equal(fit(loaded_model, loaded, range(3, 6)), expected)
    assert torch.equal(fit(copied_model, copied, range(3, 6)), expected)


def test_a_state_dict_of_the_second_format_goes_on_with_the_same_bits():
    """The digest pins the code, the hash and the rounding, which stored runs depend on."""
    param = nn.Parameter(torch.ones(64, 64, dtype=torch.bfloat16))
    optimizer = polyopt_torch.Optimizer(
        [param], polyopt.AdamW(), state_dtype="int8", rounding="stochastic"
    )
    optimizer.load_state_dict(
        torch.load(Path(__file__).parents[1] / "fixtures" / "state-dict-format-2.pt")
    )
    param.grad = (torch.arange(4096.0).reshape(64, 64) % 37 - 11).bfloat16()
    optimizer.step()
    tensors = [param.detach(), *list(optimizer.state[param].values())[1:]]
    digest = zlib.crc32(b"".join(x.view(torch.uint8).numpy().tobytes() for x in tensors))
    assert digest == 0x75320279


def test_a_native_class_does_not_take_codes_for_moments_but_a_drop_in_widens_them():
    model = network()
    optimizer = compact(model)
    start = fit(model, optimizer, range(3))
    models = [copy.deepcopy(model) for _ in range(2)]
    native, drop_in = (
        torch.optim.AdamW(models[0].parameters()),
        polyopt_torch.AdamW(models[1].parameters()),
    )
    for each in (native, drop_in):
        each.load_state_dict(through_a_file(optimizer.state_dict()))
    with pytest.raises(RuntimeError, match="size"):
        fit(models[0], native, [3])
    torch.testing.assert_close(
        fit(models[1], drop_in, [3]) - start, fit(model, optimizer, [3]) - start
    )


def test_a_group_can_change_its_form_between_steps():
    model, plain = network(), network()
    optimizer = compact(model, state_dtype="float32")
    for step, (form, dtype) in enumerate(
        [("float32", torch.float32), ("int8", torch.int8), ("bfloat16", torch.bfloat16)]
    ):
        optimizer.param_groups[0]["state_dtype"] = form
        found = fit(model, optimizer, [step])
        assert optimizer.state[model[0].weight]["exp_avg"].dtype == dtype
    torch.testing.assert_close(
        found, fit(plain, compact(plain, state_dtype="float32"), range(3)), atol=2e-3, rtol=0
    )
    optimizer.param_groups[0]["state_dtype"] = "int4"
    for _ in range(2):
        with pytest.raises(ValueError, match="state_dtype must be"):
            optimizer.step()


def test_a_refused_group_is_not_added():
    optimizer = compact(network())
    with pytest.raises(ValueError, match="FTRL cannot keep"):
        optimizer.add_param_group({"params": network().parameters(), "rule": polyopt.FTRL()})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("engine", ["fused", "foreach"])
def test_counts_on_the_device_draw_the_same_bits(engine):
    models = [network(torch.bfloat16) for _ in range(2)]
    rule = polyopt.Lion(lr=0.01)
    found = fit(models[0], compact(models[0], rule, capturable=True, engine=engine), range(4))
    assert torch.equal(found, fit(models[1], compact(models[1], rule), range(4)))


@pytest.mark.parametrize("engine", ["fused", "foreach", "eager"])
def test_master_weights_clipping_and_two_sets_of_weights_go_with_it(engine):
    def outcome(state_dtype):
        model = network(torch.bfloat16)
        how = {
            "state_dtype": state_dtype,
            "master_weights": True,
            "max_grad_norm": 1.0,
            "engine": engine,
        }
        optimizer = compact(model, polyopt.ScheduleFreeAdamW(), **how)
        fit(model, optimizer, range(5))
        before = copy.deepcopy(optimizer.state[model[0].weight]["second_moment"])
        optimizer.eval()
        assert torch.equal(optimizer.state[model[0].weight]["second_moment"], before)
        return optimizer.state[model[0].weight]["master_param"] - network(torch.bfloat16)[0].weight

    found, expected = outcome("int8"), outcome("float32")
    assert 0 < (found - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("sparse", ["dense", "lazy"])
def test_sparse_gradients(state_dtype, sparse):
    def outcome(state_dtype):
        table = nn.Embedding.from_pretrained(torch.zeros(100, 64), freeze=False, sparse=True)
        group = {"params": table.parameters(), "sparse": sparse}
        optimizer = polyopt_torch.Optimizer([group], polyopt.Adam(), state_dtype=state_dtype)
        for step in range(4):
            optimizer.zero_grad()
            (table(torch.tensor([step, 7, 7])) * torch.linspace(-1, 2 + step, 64)).sum().backward()
            optimizer.step()
        return table.weight.detach()

    found, expected = outcome(state_dtype), outcome("float32")
    assert not found[8:].any()
    assert 0 < (found - expected).norm() < 0.04 * expected.norm()


def test_lazy_rows_must_be_whole_blocks():
    table = nn.Embedding(100, 50, sparse=True)
    group = {"params": table.parameters(), "sparse": "lazy"}
    optimizer = polyopt_torch.Optimizer([group], polyopt.Adam(), state_dtype="int8")
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(ValueError, match=r"multiple of 64.*'bfloat16'"):
        optimizer.step()


def test_diff_names_another_state_dtype_and_passes_the_same(tmp_path):
    for name, state_dtype in [("a", "int8"), ("b", "int8"), ("c", "float32")]:
        model = network()
        optimizer = compact(model, state_dtype=state_dtype)
        with polyopt_torch.record(model, optimizer, tmp_path / name, steps=5):
            fit(model, optimizer, range(5))
    polyopt.testing.assert_same_run(tmp_path / "a", tmp_path / "b")
    with pytest.raises(AssertionError, match="state_dtype is 'int8' in A and 'float32' in B"):
        polyopt.testing.assert_same_run(tmp_path / "a", tmp_path / "c")


@pytest.mark.parametrize("nested", [True, False], ids=["nested", "as older versions save it"])
def test_the_8_bit_adamw_of_bitsandbytes_is_read(tmp_path, nested):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    model = network()
    optimizer = bitsandbytes.optim.AdamW8bit(
        model.parameters(), 0.01, (0.8, 0.99), weight_decay=0.1
    )
    start = fit(model, optimizer, range(5))
    saved = optimizer.state_dict() if nested else torch.optim.Optimizer.state_dict(optimizer)
    torch.save({"model": model.state_dict(), "optimizer": saved}, tmp_path / "run.pt")
    own = optimizer.state[model[0].weight]
    assert own["state1"].dtype == torch.uint8
    expected = bitsandbytes.functional.dequantize_blockwise(
        own["state2"], absmax=own["absmax2"], code=own["qmap2"], blocksize=256
    )

    run, resumed, loaded = polyopt.load(tmp_path / "run.pt"), network(), copy.deepcopy(model)
    np.testing.assert_allclose(run.state["0.weight"].arrays["second_moment"], expected, rtol=1e-6)
    with pytest.warns(polyopt.MigrationWarning) as caught:
        ours = polyopt_torch.resume(run, resumed)
    assert any("upcast" in str(each.message) for each in caught)
    direct = compact(loaded, state_dtype="float32")
    direct.load_state_dict(torch.load(tmp_path / "run.pt")["optimizer"])
    # Its next step starts from the same values, and rounds only afterwards.
    theirs = fit(model, optimizer, [5]) - start
    for found in (fit(resumed, ours, [5]), fit(loaded, direct, [5])):
        assert (found - start - theirs).norm() < 1e-4 * theirs.norm()
    compact(loaded).load_state_dict(torch.load(tmp_path / "run.pt")["optimizer"])


@pytest.mark.parametrize("name", ["Lion8bit", "AdEMAMix8bit", "LAMB8bit"])
def test_its_other_classes_are_not_taken_for_adamw(tmp_path, name):
    model = network()
    optimizer = getattr(pytest.importorskip("bitsandbytes").optim, name)(model.parameters(), 0.01)
    fit(model, optimizer, range(2))
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "run.pt"
    )
    with pytest.raises(polyopt.CheckpointError):
        polyopt.load(tmp_path / "run.pt")
    with pytest.raises(polyopt.CheckpointError):
        compact(model).load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_a_group_that_goes_back_to_float32_is_upcast(state_dtype):
    model = network(torch.bfloat16)
    optimizer = compact(model, state_dtype=state_dtype)
    fit(model, optimizer, range(2))
    optimizer.param_groups[0]["state_dtype"] = "float32"
    fit(model, optimizer, [2])
    assert optimizer.state[model[0].weight]["exp_avg_sq"].dtype == torch.float32


def test_a_parameter_that_has_not_stepped_keeps_its_random_bits_in_a_state_dict():
    model = network(torch.bfloat16)
    model[0].requires_grad_(False)
    optimizer = compact(model)
    fit(model, optimizer, range(2))
    model[0].requires_grad_(True)
    other = copy.deepcopy(model)
    loaded = compact(other, seed=9)
    loaded.load_state_dict(optimizer.state_dict())
    assert torch.equal(fit(other, loaded, range(2, 4)), fit(model, optimizer, range(2, 4)))


def test_settings_that_a_group_would_ignore_are_refused():
    params = list(network().parameters())
    with pytest.raises(ValueError, match="argument of the whole optimizer"):
        polyopt_torch.Optimizer([{"params": params, "rounding": "stochastic"}], polyopt.SGD())
    with pytest.raises(ValueError, match="Pass state_dtype to its constructor"):
        polyopt_torch.AdamW([{"params": params, "state_dtype": "int8"}])


def test_a_lazy_layer_gets_compact_state():
    model = nn.Sequential(nn.LazyLinear(96))
    optimizer = compact(model)
    fit(model, optimizer, [0])
    assert optimizer.state[model[0].weight]["exp_avg"].dtype == torch.int8
