"""Files of every algorithm, converted in every direction, and resumed by the printed code."""

import numpy as np
import pytest
from sides import DIRECTIONS, FRAMEWORKS, MATRICES, SETUPS, distance

import polyopt
from polyopt.frameworks.catalogue import CLASSES
from polyopt.frameworks.files import read
from problems import RowNormalized

FIRST, SECOND, WHOLE = range(20), range(20, 40), range(40)
DECAY = {"weight_decay": 0.05}
ARGUMENTS = {
    "torch.SGD": {"lr": 0.01, "momentum": 0.9, "dampening": 0.1} | DECAY,
    "torch.Adam": {"amsgrad": True} | DECAY,
    "torch.RMSprop": {"momentum": 0.5, "centered": True},
    "torch.ASGD": {"t0": 10},
    "torch.Muon": {"lr": 0.02},
    "paddle.SGD": {"learning_rate": 0.01} | DECAY,
    "paddle.Momentum": {"learning_rate": 0.01, "use_nesterov": True},
    "paddle.Adam": {"amsgrad": True, "beta1": 0.8} | DECAY,
    "paddle.Adadelta": {"learning_rate": 1.0},
    "paddle.Adagrad": {"learning_rate": 0.01},
    "paddle.RMSProp": {"learning_rate": 0.01, "momentum": 0.5},
    "paddle.ASGD": {"learning_rate": 0.01, "batch_num": 3},
    "mindspore.SGD": {"momentum": 0.9} | DECAY,
    "mindspore.Momentum": {"learning_rate": 0.01, "momentum": 0.8},
    "mindspore.Adam": {"use_amsgrad": True} | DECAY,
    "mindspore.AdamWeightDecay": DECAY,
    "mindspore.RMSProp": {"centered": True},  # The other formula has a native bug.
    "mindspore.experimental.SGD": {"lr": 0.01, "momentum": 0.9},
    "mindspore.mint.SGD": {"lr": 0.01, "momentum": 0.9},
}
# The network has no sparse gradients, some cannot step on a CPU, and two save half their state.
LEFT_OUT = {
    "torch.SparseAdam",
    "mindspore.Lamb",
    *(name for name in CLASSES if ".mint." in name),
    "mindspore.experimental.NAdam",
    "mindspore.experimental.ASGD",
}
NATIVES = [native for name, native in CLASSES.items() if name not in LEFT_OUT]

SAVED = {}  # each source run's end, and its files from halfway


def leaves(tree, path=()):
    if isinstance(tree, dict):
        return {k: v for key, each in tree.items() for k, v in leaves(each, (*path, key)).items()}
    return {path: tree} if isinstance(tree, np.ndarray) else {}


def check_there_and_back(inside, templates, folder, source, target, setup, hints):
    """Return the drift. MindSpore's Lamb has no CPU kernel, so its drop-in takes the steps."""
    key = source, repr(setup)
    if key not in SAVED:
        SAVED[key] = (
            inside(source, "train", WHOLE, files=folder / "first", save_at=20, **setup)[0],
            folder / "first",
        )
    expected, files = SAVED[key]
    hints |= {"rules": [RowNormalized]}
    first = polyopt.load(files, **hints)
    report = polyopt.convert(first, target, folder / "there", template=templates[target])
    assert report["verdict"] == "equivalent"
    code = report["code"]
    if report["target"]["optimizer"] == "mindspore.Lamb":
        name = report["target"]["optimizer"].rpartition(".")[2]
        code = code.replace(report["target"]["constructor"], f"polyopt_{target}.{name}")
        code = f"import polyopt_{target}\n{code}"
    found, _ = inside(target, "train", SECOND, code=code)

    there = polyopt.load(folder / "there", rules=[RowNormalized])
    polyopt.convert(there, source, folder / "back", template=templates[source])
    back = polyopt.load(folder / "back", rules=[RowNormalized])
    for name, weight in first.weights.items():
        assert back.weights[name].tobytes() == weight.tobytes(), name
    for name, state in first.state.items():
        for key, array in state.arrays.items():
            dropped = any(repr(key) in each for each in report["dropped"])
            assert dropped or back.state[name].arrays[key].tobytes() == array.tobytes(), (name, key)
    return distance(found, expected)


@pytest.mark.parametrize(
    ("native", "target"),
    [(native, target) for native in NATIVES for target in FRAMEWORKS if target != native.framework],
    ids=str,
)
@pytest.mark.slow(keep=5)
def test_a_native_run_continues_elsewhere(inside, templates, tmp_path, native, target):
    arguments, name = ARGUMENTS.get(str(native), {}), native.dialect.name
    # These depend on a kernel's axes, and MindSpore's Conv1d has another.
    chosen = MATRICES if native.dialect.rule in (polyopt.Adafactor, polyopt.Muon) else ()
    hints = {} if native.framework == "torch" else {"optimizer": str(native), "set": arguments}
    hints |= {"sparse_gradients": "none"} if native.dialect.lazy else {}
    setup = {"native": (name, arguments, *chosen)}
    gap = check_there_and_back(inside, templates, tmp_path, native.framework, target, setup, hints)
    # torch's Muon iterates in bfloat16, which magnifies each framework's last digit.
    assert gap < (5e-3 if str(native) == "torch.Muon" else 5e-5)


def test_radam_converts_before_its_rectification_begins(inside, templates, tmp_path):
    run, native = tmp_path / "run", ("RAdam", {"lr": 0.02})
    expected, _ = inside("torch", "train", range(8), native=native, files=run, save_at=2)
    report = polyopt.convert(
        polyopt.load(run), "paddle", tmp_path / "out", template=templates["paddle"]
    )
    assert distance(inside("paddle", "train", range(2, 8), code=report["code"])[0], expected) < 1e-5


@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
@pytest.mark.parametrize("name", SETUPS)
@pytest.mark.slow(keep=11)
def test_a_run_of_any_rule_continues_elsewhere(inside, templates, tmp_path, name, source, target):
    rules, hints = SETUPS[name], {}
    if source == "paddle":  # Its files hold no constant learning rate.
        hints["set"] = {"learning_rate": rules[...].lr}
    if source != "torch" and MATRICES[0] in rules:
        hints["group"] = {",".join(MATRICES): {"lr": rules[MATRICES[0]].lr}}
        hints["group"]["*"] = {"lr": rules[...].lr}
    gap = check_there_and_back(inside, templates, tmp_path, source, target, {"rules": rules}, hints)
    assert gap < 5e-5


@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
def test_the_files_come_back_as_the_framework_wrote_them(
    inside, templates, tmp_path, source, target
):
    name, arguments = {
        "torch": ("Adadelta", {}),
        "paddle": ("Adam", {"amsgrad": True}),
        "mindspore": ("AdamWeightDecay", {}),
    }[source]
    hints = {"optimizer": f"{source}.{name}"}
    check_there_and_back(
        inside, templates, tmp_path, source, target, {"native": (name, arguments)}, hints
    )
    files = list(SAVED[source, repr({"native": (name, arguments)})][1].iterdir())
    assert files
    for file in files:
        first, back = (leaves(read(each).tree) for each in (file, tmp_path / "back" / file.name))
        assert first
        assert first.keys() == back.keys()
        for key, array in first.items():
            assert (back[key].dtype, back[key].shape) == (array.dtype, array.shape), key
            if "_pow_" in key[-1]:  # derived from the step
                np.testing.assert_allclose(back[key], array, rtol=1e-6)
            else:
                assert back[key].tobytes() == array.tobytes(), key


@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
def test_loaded_files_resume_in_a_live_model(inside, tmp_path, source, target):
    native = ("Adadelta", {"rho": 0.9, "lr" if source == "torch" else "learning_rate": 0.5})
    expected, _ = inside(source, "train", WHOLE, native=native)
    inside(source, "train", FIRST, native=native, files=tmp_path / "run")
    checkpoint = polyopt.load(tmp_path / "run", optimizer=f"{source}.Adadelta", set=native[1])
    assert distance(inside(target, "train", SECOND, source=checkpoint)[0], expected) < 5e-5
