"""Two processes on the loopback interface must reach the weights that one process does."""

import functools
from types import SimpleNamespace

import pytest
import torch
import two_ranks
from torch_runs import assert_same, drift, state_columns
from two_ranks import HALFWAY, OPTIMIZERS, STEPS, ZERO_ARGUMENTS, fit, network

import polyopt
import polyopt_torch

pytestmark = pytest.mark.integration

every_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)
needs_fsdp2 = pytest.mark.skipif(not two_ranks.HAS_FSDP2, reason="FSDP2 needs a GPU in this torch")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_ranks")
    two_ranks.launch(two_ranks, 2, folder)
    return folder


@pytest.fixture(scope="module")
def outcomes(folder):
    return torch.load(folder / "outcomes.pt")


@functools.cache
def one_process(name):
    model = network()
    return fit(model, OPTIMIZERS[name](model.parameters()), range(STEPS))


def assert_like_one_process(found, name):
    assert drift(found, one_process(name), list(network().parameters())) < 1e-9


@pytest.mark.parametrize("name", ["AdamW", "Prodigy"])
def test_ddp(outcomes, name):
    assert_like_one_process(outcomes["ddp"][name], name)


@needs_fsdp2
def test_muon_groups_under_fsdp(outcomes):
    expected = two_ranks.run_muon_groups(lambda model: model, slice(None))
    assert drift(outcomes["muon groups"], expected, list(network().parameters())) < 1e-9


@pytest.mark.parametrize("name", ZERO_ARGUMENTS)
def test_zero_redundancy_saved_and_loaded_halfway(outcomes, name):
    assert_like_one_process(outcomes["zero"][name], name)


@every_optimizer
@needs_fsdp2
def test_fsdp(outcomes, name):
    assert_like_one_process(outcomes["fsdp"][name]["whole"], name)


@every_optimizer
@pytest.mark.parametrize("route", ["loaded", "restored"])
@needs_fsdp2
def test_fsdp_resumed_on_two_ranks(outcomes, name, route):
    assert_same(outcomes["fsdp"][name][route], outcomes["fsdp"][name]["whole"])


@every_optimizer
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@needs_fsdp2
def test_fsdp_resumed_on_one_rank(folder, name):
    model = network(1)
    optimizer = OPTIMIZERS[name](model.parameters())
    two_ranks.load(model, optimizer, folder / name)
    assert_like_one_process(fit(model, optimizer, range(HALFWAY, STEPS)), name)


@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "Muon"])
@needs_fsdp2
def test_fsdp_exported_and_resumed_on_one_rank(folder, name):
    model = network(1)
    optimizer = polyopt_torch.resume(polyopt.load(folder / f"{name}.safetensors"), model)
    assert_like_one_process(fit(model, optimizer, range(HALFWAY, STEPS)), name)


@pytest.mark.parametrize(
    ("name", "sweeps"),
    [("AdamW", 0), ("Lamb", 1), ("Prodigy", 1), ("Adafactor drop-in", 3), ("a user's rule", 3)],
)
@needs_fsdp2
def test_fsdp_fuses_and_takes_one_collective_a_sweep_for_all_tensors(outcomes, name, sweeps):
    assert outcomes["fsdp"][name]["cost"] == (("fused",), sweeps)


def test_starting_the_state_of_dtensors_takes_no_collective(outcomes):
    assert set(outcomes["first step"].values()) == {0}


def test_a_steady_step_on_dtensors_runs_less_python_than_the_native_class(outcomes):
    ours, native = outcomes["calls"]
    assert ours < native


def test_complex_dtensors(outcomes):
    assert_same(outcomes["complex"], two_ranks.run_complex(sharded=False))


@needs_fsdp2
def test_fsdp_with_master_weights(outcomes):
    model = network().bfloat16()
    optimizer = polyopt_torch.Optimizer(model.parameters(), polyopt.AdamW(), master_weights=True)
    fit(model, optimizer, range(STEPS))
    assert_same(outcomes["masters"], state_columns(optimizer)["master_param"])


@needs_fsdp2
def test_fsdp_in_eval_mode(outcomes):
    model = network()
    optimizer = OPTIMIZERS["ScheduleFreeAdamW"](model.parameters())
    params = fit(model, optimizer, range(STEPS))
    optimizer.eval()
    assert drift(outcomes["eval"], params, list(network().parameters())) < 1e-9


@pytest.mark.parametrize("name", ["AdamW", "Lamb"])
def test_gradients_that_each_rank_holds_a_summand_of(outcomes, name):
    assert_like_one_process(outcomes["partial"][name], name)


def assert_clipped_like_one_process(found, norm, name):
    model, norms = network(), []
    optimizer = OPTIMIZERS[name](model.parameters())

    def step():
        norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), two_ranks.MAX_NORM)))
        optimizer.step()

    expected = fit(model, SimpleNamespace(zero_grad=model.zero_grad, step=step), range(STEPS))
    start = list(network().parameters())
    assert min(norms) < two_ranks.MAX_NORM < max(norms)
    assert drift(found, expected, start) < 1e-9
    assert drift(one_process(name), expected, start) > 1e-3
    assert norm == pytest.approx(norms[-1], rel=1e-9)


@pytest.mark.parametrize("name", two_ranks.CLIPPED)
@needs_fsdp2
def test_fsdp_clips_by_the_norm_over_all_ranks(outcomes, name):
    params, norm, collectives = outcomes["clipped fsdp"][name]
    assert_clipped_like_one_process(params, norm, name)
    assert collectives == outcomes["fsdp"][name]["cost"][1] + 1


@pytest.mark.parametrize("mesh", two_ranks.MESHES, ids=str)
def test_clipping_counts_replicas_once(outcomes, mesh):
    assert_clipped_like_one_process(*outcomes["clipped"][mesh], "AdamW")


@needs_fsdp2
@pytest.mark.parametrize("name", [*two_ranks.COMPACT, "in backward"])
def test_shards_with_compact_state_have_the_bits_of_one_process(outcomes, name):
    expected = two_ranks.run_compact(*two_ranks.COMPACT.get(name, two_ranks.COMPACT["int8"]), False)
    for found, own in zip(outcomes["compact"][name], expected, strict=True):
        assert (found != own).float().mean() <= (1e-3 if name == "Lamb" else 0)


@needs_fsdp2
def test_step_in_backward_is_refused_where_gradients_are_yet_to_be_averaged(outcomes):
    assert "averages them over the 2 processes" in outcomes["compact"]["unsharded in backward"]


def test_replicas_that_round_stochastically_stay_equal(outcomes):
    first, second = outcomes["compact replicas"]
    assert torch.equal(first, second)
    assert (first != 0).float().mean() > 0.5


@needs_fsdp2
@pytest.mark.parametrize("name", two_ranks.ON_WHOLE_TENSORS)
def test_rules_that_an_owner_steps_whole(outcomes, name):
    expected, _ = two_ranks.run_on_tensors(*two_ranks.ON_WHOLE_TENSORS[name], sharded=False)
    torch.testing.assert_close(outcomes["whole"][name][0], expected, rtol=0, atol=5e-6)


@needs_fsdp2
@pytest.mark.parametrize("name", two_ranks.IN_HALF_PRECISION)
def test_shards_in_half_precision_are_rounded_as_in_one_process(outcomes, name):
    rule, settings = two_ranks.IN_HALF_PRECISION[name]
    weights, keys = two_ranks.run_on_tensors(
        rule, sharded=False, dtype=torch.bfloat16, rounding="stochastic", **settings
    )
    assert outcomes["half"][name][1] == keys
    torch.testing.assert_close(outcomes["half"][name][0], weights, rtol=0, atol=0)
