"""Groups, schedules, step counts and master weights, from file to file."""

import numpy as np
import pytest
import scheduled_runs
from scheduled_runs import RATE, STEPS, restarting
from sides import DIRECTIONS, MATRICES, SHAPES, distance

import polyopt
from polyopt import CheckpointError
from polyopt.frameworks.files import read, write
from problems import rate_factor

HALF = STEPS // 2
DECAYED = {",".join(MATRICES): {"weight_decay": 0.1}}
HINTS = {
    "torch": {},
    "paddle": {
        "optimizer": "paddle.Adadelta",
        "set": {"learning_rate": RATE, "rho": 0.9},
        "group": DECAYED | {"*": {"learning_rate": 0.5}},
    },
    "mindspore": {
        "optimizer": "mindspore.Adadelta",
        "set": {"learning_rate": RATE},
        "group": DECAYED | {"*": {"lr": RATE * rate_factor(HALF) / 2}},
    },
}
SCHEDULERS = {
    "torch": "torch.optim.lr_scheduler.LambdaLR(optimizer, rate_factor)",
    "paddle": f"paddle.optimizer.lr.LambdaDecay({RATE}, rate_factor)",
    "mindspore": f"[{RATE} * rate_factor(step) for step in range({STEPS})]",
}


@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
def test_groups_and_the_schedule_continue(inside, workers, templates, tmp_path, source, target):
    expected = workers[source].call(getattr(scheduled_runs, f"in_{source}"), tmp_path)
    checkpoint = polyopt.load(tmp_path, **HINTS[source])
    report = polyopt.convert(checkpoint, target, tmp_path / "out", template=templates[target])
    assert (report["target"]["optimizer"], report["target"]["schedule_position"]) == (
        f"{target}.Adadelta",
        HALF,
    )
    code = report["code"].replace("scheduler = None", f"scheduler = {SCHEDULERS[target]}")
    found, _ = inside(
        target, "train", range(HALF, STEPS), code=f"from problems import rate_factor\n{code}"
    )
    assert distance(found, expected) < 5e-5


@pytest.mark.parametrize("target", ["paddle", "mindspore"])
@pytest.mark.parametrize("name", ["Adadelta", "AdamW", "RMSprop"])
def test_groups_keep_their_ratio_where_the_schedule_stands_at_zero(
    inside, workers, templates, tmp_path, name, target
):
    expected = workers["torch"].call(scheduled_runs.in_torch, tmp_path, name, restarting)
    checkpoint = polyopt.load(tmp_path)
    report = polyopt.convert(checkpoint, target, tmp_path / "out", template=templates[target])
    # MindSpore's torch-like classes have schedulers of their own.
    scheduler = SCHEDULERS[target]
    if "experimental" in report["code"]:
        scheduler = (
            "mindspore.experimental.optim.lr_scheduler.LambdaLR(optimizer, "
            "lambda step: rate_factor(int(step)))"
        )
    code = report["code"].replace("scheduler = None", f"scheduler = {scheduler}")
    code = f"from scheduled_runs import restarting as rate_factor\n{code}"
    assert distance(inside(target, "train", range(HALF, STEPS), code=code)[0], expected) < 5e-5


NATIVE_LOADERS = {
    "paddle": """import paddle
optimizer = paddle.optimizer.Adadelta(1.0, rho=0.9, parameters=model.parameters())
model.set_state_dict(paddle.load(OUT + "/model.pdparams"))
optimizer.set_state_dict(paddle.load(OUT + "/optimizer.pdopt"))""",
    "mindspore": """import mindspore
optimizer = mindspore.nn.Adadelta(model.trainable_params())
mindspore.load_checkpoint(OUT + "/model.ckpt", model)
mindspore.load_checkpoint(OUT + "/optimizer.ckpt", optimizer)""",
}


@pytest.mark.parametrize("target", NATIVE_LOADERS)
def test_with_a_template_the_native_loaders_are_enough(inside, templates, tmp_path, target):
    run, out = tmp_path / "run", tmp_path / "out"
    expected, _ = inside("torch", "train", range(6), native=("Adadelta", {}), files=run, save_at=3)
    polyopt.convert(polyopt.load(run), target, out, template=templates[target])
    code = f"OUT = {str(out)!r}\n{NATIVE_LOADERS[target]}"
    assert distance(inside(target, "train", range(3, 6), code=code)[0], expected) < 5e-5


def test_mindspore_does_not_say_which_parameters_had_a_groups_lr(workers, tmp_path):
    workers["mindspore"].call(scheduled_runs.in_mindspore, tmp_path)
    with pytest.raises(CheckpointError, match=r"learning_rate_group_1.*group="):
        polyopt.load(tmp_path, optimizer="mindspore.Adadelta")


def test_mindspore_files_of_different_steps_are_refused(inside, tmp_path):
    for steps in (2, 3):
        inside(
            "mindspore",
            "train",
            range(steps),
            native=("Adam", {}),
            files=tmp_path / "ab"[steps - 2],
        )
    files = tmp_path / "a/model.ckpt", tmp_path / "b/optimizer.ckpt"
    with pytest.raises(CheckpointError, match=r"different steps.*mixed_steps="):
        polyopt.load(*files, optimizer="mindspore.Adam")
    mixed, earlier = (
        polyopt.load(*each, optimizer="mindspore.Adam", mixed_steps=True)
        for each in (files, [tmp_path / "a"])
    )
    np.testing.assert_array_equal(mixed.weights["head.weight"], earlier.weights["head.weight"])
    assert mixed.state["head.weight"].step == 3


@pytest.mark.parametrize(
    ("powers", "hints", "step"),
    [
        ((5.6e-45, 0.999**2001), {}, 2000),
        ((5.6e-45, 7e-43), {"step": 250_000}, 250_000),
        ((0, 0), {}, 87_292),
    ],
)
def test_beta_powers_that_have_underflowed(inside, tmp_path, powers, hints, step):
    inside("paddle", "train", range(2), native=("Adam", {}), files=tmp_path / "run")
    file = tmp_path / "run/optimizer.pdopt"
    tree = {
        key: np.array(x) if isinstance(x, np.ndarray) else x for key, x in read(file).tree.items()
    }
    for number, power in enumerate(powers, 1):
        tree |= {key: np.float32([power]) for key in tree if f"beta{number}_pow" in key}
    write("paddle", file, tree)
    checkpoint = polyopt.load(tmp_path / "run", optimizer="paddle.Adam", **hints)
    assert checkpoint.state.keys() == SHAPES.keys()
    assert {state.step for state in checkpoint.state.values()} == {step}


@pytest.mark.parametrize(("source", "target"), [("torch", "paddle"), ("paddle", "torch")])
def test_master_weights_arrive_unrounded(workers, tmp_path, source, target):
    hints = {"torch": {"layer": {"weight": "linear"}}, "paddle": {"set": {"learning_rate": 1e-4}}}
    for name, steps in (("first", 5), ("whole", 10)):
        workers[source].call(scheduled_runs.with_masters, source, range(steps), tmp_path / name)
    code = polyopt.convert(
        polyopt.load(tmp_path / "first", **hints[source]), target, tmp_path / "out"
    )["code"]
    # Paddle's own AdamW has no bfloat16 kernel on CPU, so its drop-in takes the steps.
    code = "import polyopt_paddle\n" * (target == "paddle") + code.replace(
        "paddle.optimizer.AdamW", "polyopt_paddle.AdamW"
    )
    workers[target].call(
        scheduled_runs.with_masters, target, range(5, 10), tmp_path / "second", code
    )
    stated = (
        {"optimizer": "paddle.AdamW", "layer": {"weight": "linear"}}
        if target == "paddle"
        else hints[target]
    )
    found, expected = (
        polyopt.load(tmp_path / "second", **stated),
        polyopt.load(tmp_path / "whole", **hints[source]),
    )
    assert expected.state
    for name, state in expected.state.items():
        assert (state.master != expected.weights[name].astype(np.float32)).all()
        np.testing.assert_array_equal(found.state[name].master, state.master)
