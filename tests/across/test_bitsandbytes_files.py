"""Each class of bitsandbytes is read as what it is, or refused under its own name."""

import bitsandbytes
import pytest
import torch
from torch import nn
from torch_saves import save, trained

import polyopt
import polyopt_torch
from command_line import polyopt as command

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


def network():
    """bitsandbytes keeps the first matrix's state in 8 bits, and the smaller tensors' in 32."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(70, 64), nn.Linear(64, 3))


def run_of(name, **options):
    options |= {"momentum": 0.9} if "SGD" in name or "LARS" in name else {}
    return trained(getattr(bitsandbytes.optim, name), network(), lr=0.01, **options)


@pytest.mark.parametrize("bits", ["8bit", "32bit"])
@pytest.mark.parametrize(
    "family", ["Lion", "SGD", "RMSprop", "Adagrad", "LARS", "LAMB", "AdEMAMix"]
)
def test_a_class_that_is_not_read_is_named(family, bits):
    model, optimizer = run_of(family + bits)
    save(model, optimizer, ema=model.state_dict())
    for hints in ({}, {"optimizer": "torch.AdamW"}, {"optimizer": "bitsandbytes.AdamW8bit"}):
        with pytest.raises(
            polyopt.CheckpointError, match=f"bitsandbytes' .*{family}.*drop_optimizer="
        ):
            polyopt.load("run.pt", **hints)
    with pytest.raises(polyopt.CheckpointError, match=f"bitsandbytes' .*{family}"):
        polyopt_torch.AdamW(model.parameters()).load_state_dict(optimizer.state_dict())
    answer = command("inspect", "run.pt", "--json")
    assert (answer["candidates"], family in answer["needs"]) == ([], True)
    assert len(polyopt.load("run.pt", drop_optimizer=True).weights) == 4


def test_its_lars_in_plain_torch_is_not_taken_for_sgd():
    save(*run_of("PytorchLARS"))
    with pytest.raises(polyopt.CheckpointError, match="bitsandbytes' PytorchLARS"):
        polyopt.load("run.pt", ignore="*")


@pytest.mark.filterwarnings("ignore::polyopt.MigrationWarning")
@pytest.mark.parametrize("name", ["Adam8bit", "Adam32bit", "AdamW32bit"])
def test_adam_takes_the_same_next_step(name):
    model, optimizer = run_of(name, weight_decay=0.3)
    other = network()
    ours = polyopt_torch.resume(polyopt.load(save(model, optimizer)), other)
    start = model[0].weight.detach().clone()
    for theirs, own in zip(model.parameters(), other.parameters(), strict=True):
        own.grad = theirs.grad.clone()
    optimizer.step()
    ours.step()
    assert (other[0].weight - model[0].weight).norm() < 1e-4 * (model[0].weight - start).norm()
