"""A run's schedule, clipping, average, scaler and second optimizer go with it."""

import numpy as np
import pytest
import recipes
from recipes import RATE, SAVED_AT, STEPS
from sides import FRAMEWORKS, distance

import polyopt
from polyopt import CheckpointError, schedules
from polyopt.checkpoint.info import Scaler

LAYERS = {"square,head": "linear", "table": "embedding"}


def hugging_face(name, **options):
    def make(lrs, optimizer):
        import transformers

        return transformers.get_scheduler(name, optimizer, 15, STEPS, options)

    return make


# A function that makes the scheduler, and the class that it has in torch and in Paddle.
TORCH = {
    "step": (lambda lrs, x: lrs.StepLR(x, 7, 0.5), "StepLR StepDecay"),
    "multi-step": (
        lambda lrs, x: lrs.MultiStepLR(x, [5, 20, 30], 0.3),
        "MultiStepLR MultiStepDecay",
    ),
    "exponential": (lambda lrs, x: lrs.ExponentialLR(x, 0.9), "ExponentialLR ExponentialDecay"),
    "cosine": (
        lambda lrs, x: lrs.CosineAnnealingLR(x, 30),
        "CosineAnnealingLR CosineAnnealingDecay",
    ),
    "cosine with a floor": (
        lambda lrs, x: lrs.CosineAnnealingLR(x, 30, 1e-3),
        "CosineAnnealingLR GroupRates",
    ),
    "restarts": (
        lambda lrs, x: lrs.CosineAnnealingWarmRestarts(x, 5, 2),
        "CosineAnnealingWarmRestarts " * 2,
    ),
    "linear": (lambda lrs, x: lrs.LinearLR(x, 1, 0.1, 30), "LinearLR PolynomialDecay"),
    "polynomial": (lambda lrs, x: lrs.PolynomialLR(x, 30, 2.0), "PolynomialLR PolynomialDecay"),
    "constant": (lambda lrs, x: lrs.ConstantLR(x, 0.25, 20), "LambdaLR LambdaDecay"),
    "one-cycle": (
        lambda lrs, x: lrs.OneCycleLR(
            x, [RATE, RATE / 2], STEPS + 1, cycle_momentum=False, three_phase=True
        ),
        "OneCycleLR LambdaDecay",
    ),
    "sequence": (
        lambda lrs, x: lrs.SequentialLR(
            x, [lrs.LinearLR(x, 0.1, 1, 15), lrs.CosineAnnealingLR(x, 25)], [15]
        ),
        "SequentialLR LinearWarmup",
    ),
    "chain": (
        lambda lrs, x: lrs.ChainedScheduler([lrs.LinearLR(x, 0.1, 1, 15), lrs.StepLR(x, 9)]),
        "LambdaLR LambdaDecay",
    ),
    "ours": (
        lambda lrs, x: lrs.LambdaLR(x, schedules.WarmupStableDecay(warmup=5, stable=15, decay=15)),
        "LambdaLR LambdaDecay",
    ),
    "plateau": (
        lambda lrs, x: lrs.ReduceLROnPlateau(x, patience=3, factor=0.5),
        "ReduceLROnPlateau ReduceOnPlateau",
    ),
}
HUGGING_FACE = [
    *((name, {}) for name in ("linear", "cosine", "constant_with_warmup", "inverse_sqrt")),
    ("cosine_with_restarts", {"num_cycles": 3}),
    ("polynomial", {"power": 2, "lr_end": 1e-3}),
    ("cosine_with_min_lr", {"min_lr_rate": 0.1}),
    ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.1}),
    ("warmup_stable_decay", {"num_decay_steps": 10, "min_lr_ratio": 0.1, "decay_type": "1-sqrt"}),
]
PADDLE = {
    "step": lambda lr: lr.StepDecay(RATE, 7, 0.5),
    "multi-step": lambda lr: lr.MultiStepDecay(RATE, [5, 20], 0.3),
    "natural": lambda lr: lr.NaturalExpDecay(RATE, 0.1),
    "exponential": lambda lr: lr.ExponentialDecay(RATE, 0.9),
    "restarts": lambda lr: lr.CosineAnnealingWarmRestarts(RATE, 5, 2, 1e-3),
    "linear": lambda lr: lr.LinearLR(RATE, 30, 0.2),
    "piecewise": lambda lr: lr.PiecewiseDecay([5, 20], [RATE, 0.01, 0.003]),
    "noam": lambda lr: lr.NoamDecay(64, 15),
    "one-cycle": lambda lr: lr.OneCycleLR(RATE, STEPS + 1),
    "three phases": lambda lr: lr.OneCycleLR(
        RATE, STEPS + 1, anneal_strategy="linear", three_phase=True
    ),
    "warm-up": lambda lr: lr.LinearWarmup(lr.PolynomialDecay(0.01, 20, 1e-3, 2), 15, 1e-3, RATE),
    "cosine": lambda lr: lr.LinearWarmup(lr.CosineAnnealingDecay(RATE, 30), 5, 0.0, RATE),
    "plateau": lambda lr: lr.ReduceOnPlateau(RATE, patience=3, factor=0.5),
}
MINDSPORE = {
    "stairs": lambda nn: nn.ExponentialDecayLR(RATE, 0.5, 7, True),
    "exponential": lambda nn: nn.ExponentialDecayLR(RATE, 0.5, 7),
    "natural": lambda nn: nn.NaturalExpDecayLR(RATE, 0.1, 7, True),
    "cosine": lambda nn: nn.CosineDecayLR(5e-3, RATE, 30),
    "polynomial": lambda nn: nn.PolynomialDecayLR(RATE, 1e-3, 30, 2.0),
    "warm-up": lambda nn: nn.WarmUpLR(RATE, 20),
    "list": lambda nn: [RATE / (1 + at % 7) for at in range(STEPS)],
}


def assert_goes_on(found, expected, weights=True):
    np.testing.assert_allclose(found[0], expected[0][SAVED_AT:], rtol=1e-6, atol=1e-12)
    assert not weights or distance(found[1], expected[1]) < 5e-5


def converted(source, target, folder, templates, **hints):
    return polyopt.convert(
        polyopt.load(source, **hints), target, folder / f"to-{target}", template=templates[target]
    )


@pytest.mark.parametrize("name", TORCH)
@pytest.mark.slow(keep=14)
def test_torchs_schedulers_are_rebuilt(workers, templates, tmp_path, name):
    make, classes = TORCH[name]
    expected = workers["torch"].call(recipes.in_torch, tmp_path, make)
    live, saved = polyopt.load(tmp_path / "run.safetensors"), polyopt.load(tmp_path / "run.pt")
    assert [x.schedule for x in live.groups] == [x.schedule for x in saved.groups]
    for target, cls in zip(FRAMEWORKS, [*classes.split(), None], strict=True):
        found = workers[target].call(recipes.go_on, target, tmp_path / "run.safetensors")
        assert_goes_on(found, expected)
        assert cls in (None, found[2])
        if (name, target) in [("cosine with a floor", "paddle"), ("plateau", "mindspore")]:
            with pytest.raises(CheckpointError, match=r"The schedule's function.*to='polyopt'"):
                converted(tmp_path / "run.pt", target, tmp_path, templates, layer=LAYERS)
        else:
            report = converted(tmp_path / "run.pt", target, tmp_path, templates, layer=LAYERS)
            assert "Carried: the schedule." in report["scope"]
            assert_goes_on(
                workers[target].call(recipes.go_on, target, code=report["code"]), expected
            )


def test_one_cycle_keeps_its_momentum_in_torch_and_is_refused_elsewhere(
    workers, templates, tmp_path
):
    expected = workers["torch"].call(
        recipes.in_torch, tmp_path, lambda lrs, x: lrs.OneCycleLR(x, RATE, STEPS + 1)
    )
    assert_goes_on(workers["torch"].call(recipes.go_on, "torch", tmp_path / "run.pt"), expected)
    report = converted(tmp_path / "run.pt", "torch", tmp_path, templates, layer=LAYERS)
    assert_goes_on(workers["torch"].call(recipes.go_on, "torch", code=report["code"]), expected)
    assert (report["verdict"], report["dropped"]) == ("equivalent", [])

    live = recipes.go_on, "paddle", tmp_path / "run.safetensors"
    with pytest.raises(CheckpointError, match=r"cycle of the momentum.*without="):
        workers["paddle"].call(*live)
    found = workers["paddle"].call(*live, without=["momentum_cycle"])
    assert_goes_on(found, expected, weights=False)


@pytest.mark.parametrize(("name", "options"), HUGGING_FACE, ids=str)
@pytest.mark.slow(keep=5)
def test_hugging_faces_functions_are_known(workers, tmp_path, name, options):
    expected = workers["torch"].call(recipes.in_torch, tmp_path, hugging_face(name, **options))
    assert_goes_on(
        workers["paddle"].call(recipes.go_on, "paddle", tmp_path / "run.safetensors"), expected
    )


@pytest.mark.parametrize("name", PADDLE)
@pytest.mark.slow(keep=7)
def test_paddles_schedulers_are_rebuilt(workers, tmp_path, name):
    expected = workers["paddle"].call(recipes.in_paddle, tmp_path, PADDLE[name])
    for target in FRAMEWORKS[:2]:
        assert_goes_on(
            workers[target].call(recipes.go_on, target, tmp_path / "run.safetensors"), expected
        )


@pytest.mark.parametrize("name", MINDSPORE)
@pytest.mark.slow(keep=4)
def test_mindspores_schedules_are_rebuilt(workers, tmp_path, name):
    expected = workers["mindspore"].call(recipes.in_mindspore, tmp_path, MINDSPORE[name])
    assert_goes_on(
        workers["torch"].call(recipes.go_on, "torch", tmp_path / "run.safetensors"), expected
    )


@pytest.mark.parametrize("name", ["step", "multi-step", "polynomial", "plateau"])
@pytest.mark.slow(keep=4)
def test_mindspores_experimental_schedulers_are_known(workers, tmp_path, name):
    expected = workers["mindspore"].call(recipes.in_experimental, tmp_path, TORCH[name][0])
    found = workers["torch"].call(recipes.go_on, "torch", tmp_path / "run.safetensors")
    # They multiply the last rate in float32, and so drift from their own formula.
    np.testing.assert_allclose(found[0], expected[0][SAVED_AT:], rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize(
    ("source", "make"),
    [
        ("torch", lambda lrs, x: lrs.CyclicLR(x, 1e-3, RATE, 5, cycle_momentum=False)),
        ("paddle", lambda lr: lr.InverseTimeDecay(RATE, 0.3)),
        ("mindspore", lambda nn: nn.InverseDecayLR(RATE, 0.3, 2)),
    ],
)
@pytest.mark.slow(keep=3)
def test_an_unknown_function_is_sampled_on_request(workers, tmp_path, source, make):
    run, file = getattr(recipes, f"in_{source}"), tmp_path / "run.safetensors"
    workers[source].call(run, tmp_path, make)
    assert polyopt.load(file).groups[0].schedule is None
    expected = workers[source].call(run, tmp_path, make, sample=STEPS)
    assert_goes_on(workers["mindspore"].call(recipes.go_on, "mindspore", file), expected)


def test_a_subclass_or_an_edited_lr_is_not_taken_for_the_class(workers, tmp_path):
    def make(lrs, optimizer):
        scheduler = lrs.StepLR(optimizer, 7)
        optimizer.param_groups[0]["lr"] /= 3
        return scheduler

    def subclass(lrs, optimizer):
        return type("Mine", (lrs.StepLR,), {})(optimizer, 7)

    for each, names in ((make, ("run.pt", "run.safetensors")), (subclass, ("run.safetensors",))):
        workers["torch"].call(recipes.in_torch, tmp_path, each)
        assert [polyopt.load(tmp_path / name).groups[0].schedule for name in names] == [None] * len(
            names
        )


def test_a_schedule_that_paddles_files_lack_is_stated(workers, templates, tmp_path):
    expected = workers["paddle"].call(recipes.in_paddle, tmp_path, PADDLE["cosine"])
    files, cls = (
        (tmp_path / "model.pdparams", tmp_path / "optimizer.pdopt"),
        {"optimizer": "paddle.AdamW"},
    )
    stated = polyopt.load(*files, **cls, schedule="Warmup(length=5, then=Cosine(length=30))")
    code = polyopt.convert(stated, "torch", tmp_path / "out", template=templates["torch"])["code"]
    assert_goes_on(workers["torch"].call(recipes.go_on, "torch", code=code), expected)
    assert polyopt.load(tmp_path / "out").groups[0].schedule == stated.groups[0].schedule
    with pytest.raises(
        CheckpointError, match=r"schedule= gives a learning rate of 0\.012 at position 12"
    ):
        polyopt.load(*files, **cls, schedule="Linear(length=30)", set={"learning_rate": RATE})

    expected = workers["paddle"].call(recipes.in_paddle, tmp_path, PADDLE["plateau"])
    stated = polyopt.load(*files, **cls, schedule=schedules.Plateau(patience=3, factor=0.5))
    code = polyopt.convert(stated, "torch", tmp_path / "plateau", template=templates["torch"])[
        "code"
    ]
    assert_goes_on(workers["torch"].call(recipes.go_on, "torch", code=code), expected)


@pytest.mark.parametrize(
    ("name", "extras", "hints"),
    [
        ("SGD", {}, {"steps_per_epoch": 3}),
        ("SGD", {}, {"step": 12}),
        ("SGD", {"step": 12}, {}),
        ("AdamW", {}, {}),
    ],
)
@pytest.mark.slow(keep=4)
def test_epochs_become_steps_in_mindspore(workers, templates, tmp_path, name, extras, hints):
    def make(lrs, optimizer):
        return lrs.MultiStepLR(optimizer, [2, 6, 11], 0.3)

    expected = workers["torch"].call(recipes.in_torch, tmp_path, make, name, every=3, **extras)
    if hints:
        with pytest.raises(
            CheckpointError, match=r"position 4.*what the position counts.*steps_per_epoch="
        ):
            converted(tmp_path / "run.pt", "mindspore", tmp_path, templates, layer=LAYERS)
        assert not (tmp_path / "to-mindspore").exists()
    report = converted(tmp_path / "run.pt", "mindspore", tmp_path, templates, layer=LAYERS, **hints)
    assert report["target"]["step"] == SAVED_AT
    assert_goes_on(
        workers["mindspore"].call(recipes.go_on, "mindspore", code=report["code"]), expected
    )
    found = workers["mindspore"].call(
        recipes.go_on, "mindspore", tmp_path / "run.safetensors", steps_per_epoch=3
    )
    assert_goes_on(found, expected)
    found = workers["paddle"].call(recipes.go_on, "paddle", tmp_path / "run.safetensors", every=3)
    assert_goes_on(found, expected)


@pytest.mark.parametrize("target", FRAMEWORKS)
@pytest.mark.slow(keep=3)
def test_clipping_by_one_norm_continues(workers, templates, tmp_path, target):
    expected, file = workers["torch"].call(recipes.clipped, tmp_path), tmp_path / "run.safetensors"
    assert_goes_on(workers[target].call(recipes.go_on, target, file), expected)
    report = converted(file, target, tmp_path, templates)
    assert_goes_on(workers[target].call(recipes.go_on, target, code=report["code"]), expected)
    assert polyopt.load(tmp_path / f"to-{target}").groups[0].clipping.limits == (0.05,)
    unclipped = workers[target].call(recipes.go_on, target, file, without=["clipping"])
    assert distance(unclipped[1], expected[1]) > 1e-2


def test_two_optimizers_become_one(workers, templates, tmp_path):
    expected = workers["torch"].call(recipes.two_optimizers, tmp_path)
    for target in FRAMEWORKS:
        found = workers[target].call(recipes.go_on, target, tmp_path / "run.safetensors")
        assert distance(found[1], expected) < 5e-5
        report = converted(tmp_path / "run.pt", target, tmp_path, templates, layer=LAYERS)
        assert (
            distance(workers[target].call(recipes.go_on, target, code=report["code"])[1], expected)
            < 5e-5
        )
    assert report["source"]["optimizer"] == "polyopt_torch.Optimizer and torch.AdamW"


def test_the_average_and_the_scaler_go_round(workers, templates, tmp_path):
    expected, source = workers["torch"].call(recipes.averaged, tmp_path), tmp_path / "run.pt"
    report = converted(source, "paddle", tmp_path, templates, layer=LAYERS)
    assert "init_loss_scaling=512.0" in report["code"]
    assert report["code"].endswith("step = 12\nepoch = 3\n")
    back = polyopt.load(tmp_path / "to-paddle")
    np.testing.assert_equal({name: back.average[name] for name in expected}, expected)
    back.save(source := tmp_path / "start")
    for target in ("paddle", "mindspore", "torch"):
        np.testing.assert_equal(
            workers[target].call(recipes.pass_on, target, source, tmp_path / target), expected
        )
        source = tmp_path / target
        assert polyopt.load(source).scaler == Scaler(512.0, 4.0, 0.25, 100, 7)
