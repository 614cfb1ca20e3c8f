"""A checkpoint's probe refuses a model that computes something else, and says where."""

import itertools
import re

import pytest
import torch
from probed_models import refusal, save
from sides import FRAMEWORKS

import polyopt
import polyopt_torch

pytestmark = pytest.mark.filterwarnings("ignore::polyopt.MigrationWarning")


@pytest.mark.parametrize(("source", "target"), itertools.permutations(FRAMEWORKS, 2))
def test_the_same_model_is_accepted(workers, tmp_path, source, target):
    workers[source].call(save, source, tmp_path / "run")
    assert workers[target].call(refusal, target, tmp_path / "run") is None


@pytest.mark.parametrize(
    ("target", "options", "words"),
    [
        ("mindspore", {"same": True}, r"'pool' \(MaxPool2d\).* its padding"),
        ("mindspore", {"tanh": True}, "'act'.*GELU with erf then, GELU with tanh now"),
        ("mindspore", {"same": True, "compiled": True}, "output is off by"),
        ("paddle", {"eps": 1e-3}, "'norm'.*epsilon=1e-05 then, epsilon=0.001 now"),
        ("paddle", {"tanh": True, "functional": True}, "'drop'.*GELU with tanh now"),
        ("paddle", {"given": {"transposed": {"mix.weight": False}}}, "'mix'.*transposed"),
    ],
    ids=str,
)
def test_the_first_layer_that_differs_is_named(workers, tmp_path, target, options, words):
    workers["torch"].call(
        save, "torch", file := tmp_path / "run", functional=options.get("functional")
    )
    assert re.search(words, found := workers[target].call(refusal, target, file, **options)), found
    assert (
        workers[target].call(refusal, target, file, **options | {"given": {"without": ["probe"]}})
        is None
    )


def test_a_compiled_model_is_accepted(workers, tmp_path):
    workers["torch"].call(save, "torch", tmp_path / "run")
    assert workers["mindspore"].call(refusal, "mindspore", tmp_path / "run", compiled=True) is None


class Restless(torch.nn.Embedding):
    """It merges in `eval()`, renormalizes its rows, counts its calls and draws a number."""

    def __init__(self, noise=0.0):
        super().__init__(5, 8, max_norm=1.0)
        self.register_buffer("calls", torch.zeros(()))
        self.noise = noise

    def train(self, mode=True):
        self.weight.data += (self.training - mode) * 0.1
        return super().train(mode)

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls + self.noise * torch.rand(())


def exported(model, *batch):
    return polyopt_torch.export(model, torch.optim.SGD(model.parameters()), probe=batch)


def test_a_probe_changes_nothing():
    model = Restless()
    before = model.weight.clone(), model.calls.clone(), torch.get_rng_state()
    checkpoint = exported(model, torch.tensor([1, 2]))
    assert all(map(torch.equal, before, (model.weight, model.calls, torch.get_rng_state())))
    polyopt_torch.resume(checkpoint, Restless())


@pytest.mark.parametrize(("noise", "words"), [(1.0, "two outputs"), (torch.nan, "has NaN")])
def test_a_probe_that_could_tell_nothing_is_refused(noise, words):
    with pytest.raises(polyopt.CheckpointError, match=words):
        exported(Restless(noise), torch.tensor([1, 2]))


def test_padded_positions_are_computed_as_in_training():
    def encoder(nested):
        layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        return torch.nn.TransformerEncoder(layer, 1, enable_nested_tensor=nested)

    padding = torch.tensor([[False, False, True], [False, True, True]])
    checkpoint = exported(encoder(True), torch.randn(2, 3, 8), None, padding)
    polyopt_torch.resume(checkpoint, encoder(False))
    assert torch.backends.mha.get_fastpath_enabled()
