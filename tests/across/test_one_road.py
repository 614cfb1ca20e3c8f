"""A live run and its files give one checkpoint, and a checkpoint gives one run by either way."""

import functools

import numpy as np
import pytest
from sides import FRAMEWORKS, MATRICES, SETUPS
from test_conversions import ARGUMENTS, NATIVES

import polyopt
from polyopt.frameworks.catalogue import CLASSES
from polyopt.rule import differences, from_record
from polyopt.rules import BUILT_IN
from problems import RowNormalized

STEPS = range(3)
# The steps of these do not run here, or not on this network, so they are compared unstepped.
UNSTEPPED = ["torch.SparseAdam", "mindspore.Lamb", *(x for x in CLASSES if ".mint." in x)]
UNCOUNTED = {"SGD", "Momentum", "Adagrad", "Adadelta", "RMSProp", "RMSprop", "Rprop", "Muon"}
RULES = (RowNormalized, *BUILT_IN)
LAYERS = {"square": "linear", "table": "embedding"}


def plain(checkpoint):
    """Return all that a resumed run depends on. A file cannot know as much of the layers."""

    def bits(array):
        return None if array is None else (array.dtype, array.shape, array.tobytes())

    return {
        "weights": {k: bits(x) for k, x in checkpoint.weights.items() if "batches" not in k},
        "groups": {
            name: (x.rule, x.base_lr, x.lazy, x.preprocessing, x.clipping)
            for x in checkpoint.groups
            for name in x.parameters
        },
        "state": {
            name: (x.step, x.scalars, bits(x.master), {k: bits(a) for k, a in x.arrays.items()})
            for name, x in checkpoint.state.items()
        },
        "progress": (checkpoint.schedule_position, checkpoint.evaluating),
    }


def native_setup(native):
    arguments = ARGUMENTS.get(str(native), {"learning_rate": 0.1} if "Lamb" in str(native) else {})
    chosen = MATRICES if native.dialect.rule in (polyopt.Adafactor, polyopt.Muon) else ()
    hints = {} if native.framework == "torch" else {"optimizer": str(native), "set": arguments}
    return {"native": (native.dialect.name, arguments, *chosen)}, hints


def own_setup(framework, name):
    rules = SETUPS[name]
    hints = {"set": {"learning_rate": rules[...].lr}} if framework == "paddle" else {}
    if framework != "torch" and MATRICES[0] in rules:
        hints["group"] = {",".join(MATRICES): {"lr": rules[MATRICES[0]].lr}}
        hints["group"]["*"] = {"lr": rules[...].lr}
    return {"rules": rules}, hints


RUNS = {str(native): (native.framework, *native_setup(native)) for native in NATIVES}
RUNS |= {name: (CLASSES[name].framework, *native_setup(CLASSES[name])) for name in UNSTEPPED}
RUNS |= {f"polyopt_{x}.{name}": (x, *own_setup(x, name)) for x in FRAMEWORKS for name in SETUPS}


@pytest.fixture(scope="module", params=RUNS)
def run(request, inside, tmp_path_factory):
    """A run's export, and what `load` makes of its files."""
    (framework, setup, hints), folder = RUNS[request.param], tmp_path_factory.mktemp("run")
    steps = () if request.param in UNSTEPPED else STEPS
    inside(framework, "train", steps, files=folder / "files", target=folder / "live", **setup)
    loaded = polyopt.load(folder / "files", layer=LAYERS, rules=[RowNormalized], **hints)
    return polyopt.load(folder / "live"), loaded


@pytest.mark.slow(keep=7)
def test_export_equals_load(run):
    live, loaded = map(plain, run)
    for part, expected in live.items():
        assert loaded[part] == expected, part


@pytest.mark.parametrize("target", FRAMEWORKS)
@pytest.mark.slow(keep=13)
def test_resume_equals_convert_and_the_native_load(
    request, run, inside, templates, tmp_path, target
):
    checkpoint, how = run[0], {"template": templates[target], "rules": [RowNormalized]}
    convert = functools.partial(polyopt.convert, checkpoint, target, tmp_path / "out", **how)
    if "SparseAdam" in request.node.name:  # The network's table is dense.
        with pytest.raises((AssertionError, polyopt.CheckpointError), match=r"sparse|dense"):
            inside(target, "train", (), code=convert()["code"])
        return
    report = convert()
    inside(target, "train", (), code=report["code"], target=tmp_path / "converted")
    inside(target, "train", (), source=checkpoint, target=tmp_path / "resumed")
    converted, resumed = (polyopt.load(tmp_path / name) for name in ("converted", "resumed"))
    assert plain(converted)["weights"] == plain(resumed)["weights"] == plain(checkpoint)["weights"]
    for name, group in plain(resumed)["groups"].items():
        theirs, ours = (from_record(x[0], RULES) for x in (plain(converted)["groups"][name], group))
        assert not differences(theirs, ours)
        assert theirs.lr == pytest.approx(ours.lr, rel=1e-7)
    # A class with no state, or no count, cannot keep a step that has no effect.
    counts = report["target"]["optimizer"].rpartition(".")[2] not in UNCOUNTED
    for name, state in resumed.state.items():
        found = converted.state[name]
        assert found.step == state.step or not counts
        assert found.scalars == pytest.approx(state.scalars, rel=1e-7)
        for key in (x for x in state.arrays if repr(x) not in "".join(report["dropped"])):
            np.testing.assert_array_equal(found.arrays[key], state.arrays[key])
