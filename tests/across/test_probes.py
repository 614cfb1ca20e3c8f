"""A checkpoint's probe refuses a model that computes something else, and says where."""

import itertools
import re

import pytest
from ported_models import refusal, save
from sides import FRAMEWORKS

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
