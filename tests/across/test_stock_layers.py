"""Every stock layer with parameters moves to its twins, and goes on to train as it would have."""

import functools
import re

import numpy as np
import pytest
import stock_layers
from sides import DIRECTIONS, FRAMEWORKS
from stock_layers import LAYERS, NO_KERNEL, WITHOUT_TWIN

import polyopt
from command_line import diff, verify
from polyopt import CheckpointError
from problems import drift

MOVES = [
    (name, *direction)
    for name, twins in LAYERS.items()
    for direction in DIRECTIONS
    if all(getattr(twins, each) for each in direction)
]
# These always run. Each is a way in which twins differ.
FIRST = [
    ("TransformerDecoderLayer", "torch", "paddle"),
    ("TransformerDecoderLayer", "paddle", "mindspore"),
    ("Bilinear(4, 4, 4)", "torch", "paddle"),
    ("weight_norm of square Linear", "paddle", "torch"),
    ("parametrizations.weight_norm of Conv1d", "torch", "paddle"),
    ("parametrizations.spectral_norm of square Linear", "torch", "paddle"),
    ("BatchNorm without affine", "torch", "mindspore"),
    ("BatchNorm without affine", "mindspore", "paddle"),
    ("LayerNorm over two axes", "paddle", "torch"),
    ("LSTM with a projection", "paddle", "torch"),
]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_table_has_every_layer_of_the_framework(workers, framework):
    explained = {name for names in WITHOUT_TWIN[framework].values() for name in names.split()}
    assert workers[framework].call(stock_layers.untested_layers, framework) == explained


@pytest.fixture(scope="module")
def begun(workers, tmp_path_factory):
    """Return a function that gives a saved run's folder, and how that run goes on."""

    @functools.cache
    def begin(name, framework, runs):
        folder = tmp_path_factory.mktemp(framework)
        return folder, workers[framework].call(stock_layers.begin, framework, name, folder, runs)

    return begin


def from_files(folder, framework, **options):
    name, arguments = stock_layers.native(framework)
    return polyopt.load(folder / "files", optimizer=f"{framework}.{name}", set=arguments, **options)


def stated_axis(name):
    """Paddle's files do not show that its twin has dim=1."""
    return {"accept_pairing": True} if name.endswith("weight_norm of square Linear") else {}


def check_moves(workers, begun, tmp_path, name, source, target):
    twins = LAYERS[name]
    codes = {each: getattr(twins, each) for each in (source, target)}
    runs = not any(re.search(NO_KERNEL.get(each, "^$"), code) for each, code in codes.items())
    folder, (start, end) = begun(name, source, runs)
    exported = polyopt.load(folder / "run.safetensors")
    files = from_files(folder, source, layer=twins.layer if source != "paddle" else {})
    template = workers[target].call(stock_layers.save_fresh, target, name, tmp_path / "fresh")
    told = {"target_layer": {"*weight": "plain"}} if "compat.Multi" in codes[target] else {}
    if "compat.Multi" in codes[source]:
        files = from_files(folder, source, layer={"*weight": "plain"})

    def code(checkpoint, output, **options):
        options |= stated_axis(name)
        return "code", polyopt.convert(checkpoint, target, tmp_path / output, **options)["code"]

    skip = twins.skip if target == "mindspore" else None
    routes = {
        "resume": lambda: ("resume", exported),
        "restore from files": lambda: ("restore", files),
        "template": lambda: code(files, "a", template=template, skip=skip, **told),
    }
    # Nothing tells Paddle's attention layer from one that a user wrote with four Linears.
    if not (twins.needs_template or codes[source].startswith("nn.MultiHead")):
        routes["no template"] = lambda: code(files, "b")
        routes["exported, and no template"] = lambda: code(exported, "c")
    for route, given in routes.items():
        first, last = workers[target].call(
            stock_layers.go_on, target, name, runs, *given(), **stated_axis(name)
        )
        for found, expected in zip(first, start, strict=True):
            assert np.linalg.norm(found - expected) < 1e-5 * np.linalg.norm(expected), route
        assert drift(last, end, start) < 1e-3, route


@pytest.mark.parametrize(("name", "source", "target"), FIRST)
def test_twins_that_differ(workers, begun, tmp_path, name, source, target):
    check_moves(workers, begun, tmp_path, name, source, target)


@pytest.mark.slow(keep=50)
@pytest.mark.parametrize(("name", "source", "target"), [x for x in MOVES if x not in FIRST])
def test_all_other_twins(workers, begun, tmp_path, name, source, target):
    check_moves(workers, begun, tmp_path, name, source, target)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "source", "target"), FIRST)
def test_verify_agrees(workers, begun, tmp_path, name, source, target):
    template = workers[target].call(stock_layers.save_fresh, target, name, tmp_path / "fresh")
    layer = LAYERS[name].layer if source != "paddle" else {}
    checkpoint = from_files(begun(name, source, True)[0], source, layer=layer)
    polyopt.convert(checkpoint, target, tmp_path / "out", template=template, **stated_axis(name))
    assert verify(tmp_path / "out")["verdict"] == "equivalent"


@pytest.mark.parametrize("name", sorted({name for name, *both in FIRST if "mindspore" not in both}))
def test_diff_finds_twins_equivalent(workers, tmp_path, name):
    checkpoint = workers["torch"].call(stock_layers.exported, "torch", LAYERS[name].torch)
    for each in ("torch", "paddle"):
        workers[each].call(stock_layers.record, each, name, checkpoint, tmp_path / each)
    found = diff(tmp_path / "torch", tmp_path / "paddle")
    assert (found["verdict"], found["causes"]) == ("equivalent", [])


@pytest.mark.parametrize("size", [3, 4])
def test_weight_norm_along_another_axis_is_refused(workers, size):
    """Both have dim=0, which is a Linear's outputs in torch and its inputs in Paddle."""
    code = f"nn.utils.weight_norm(nn.Linear({size}, 4))"
    for source, target, dim in (("torch", "paddle", 1), ("paddle", "torch", 1)):
        checkpoint = workers[source].call(stock_layers.exported, source, code)
        with pytest.raises(CheckpointError, match=f"it.weight_g.*with dim {dim}"):
            workers[target].call(stock_layers.resume, target, code, checkpoint)
        fixed = code.replace("4))", f"4), dim={dim})")
        workers[target].call(stock_layers.resume, target, fixed, checkpoint)


def test_the_axis_of_a_square_weight_norm_in_paddles_files_is_a_guess(workers, begun, tmp_path):
    name = "weight_norm of square Linear"
    for source, target in (("torch", "paddle"), ("paddle", "torch")):
        files = from_files(begun(name, source, True)[0], source, layer={"*_v": "linear"})
        with pytest.raises(CheckpointError, match=r"it\.weight_g.*dim=1.*accept_pairing=True"):
            polyopt.convert(files, target, tmp_path / target)
        report = polyopt.convert(files, target, tmp_path / target, accept_pairing=True)
        assert report["scope"].startswith("Assumed: the pairing of 'it.weight_g'")
    with pytest.raises(CheckpointError, match="dim=1"):
        workers["torch"].call(stock_layers.go_on, "torch", name, True, "restore", files)


def test_a_square_weight_norm_has_the_axis_of_its_neighbours(workers, tmp_path):
    layers = (f"nn.utils.weight_norm(nn.Linear({size}, 4))" for size in (3, 4))
    run = workers["torch"].call(
        stock_layers.exported, "torch", f"nn.Sequential({', '.join(layers)})"
    )
    assert polyopt.convert(run, "paddle", tmp_path / "out")["guessed"] == []


def test_the_layout_of_square_linears_in_paddles_files_is_assumed(begun, tmp_path):
    for name, is_said in (("square Linear", True), ("Linear", False)):
        files = from_files(begun(name, "paddle", True)[0], "paddle")
        report = polyopt.convert(files, "torch", tmp_path / name)
        assert any("stored as (in, out)" in each for each in report["assumed"]) == is_said


def save_template(code, folder):
    stock_layers.side_of("paddle").save(folder, stock_layers.build("paddle", code), None)


def test_a_template_that_stores_one_linear_as_torch_does_is_asked_about_the_rest(workers, tmp_path):
    code = "nn.Sequential(nn.Linear(3, 4, bias=False), nn.Linear(4, 4, bias=False))"
    run = workers["torch"].call(stock_layers.exported, "torch", code)
    workers["paddle"].call(save_template, code.replace("nn.Linear", "compat.Linear"), tmp_path)
    options = {"template": tmp_path / "model.pdparams"}
    with pytest.raises(CheckpointError, match=r"'it\.1\.weight' is square"):
        polyopt.convert(run, "paddle", tmp_path / "out", **options)
    report = polyopt.convert(
        run, "paddle", tmp_path / "out", target_layer={"*": "plain"}, **options
    )
    assert not any(row["transposed"] for row in report["tensors"])


@pytest.mark.parametrize(
    ("framework", "name", "argument"),
    [("paddle", "AdamW", "lazy_mode"), ("mindspore", "Adam", "use_lazy")],
)
def test_the_verdict_says_that_an_embedding_was_not_lazy(
    workers, tmp_path, framework, name, argument
):
    workers[framework].call(save_embedding, framework, name, tmp_path / "run")
    for stated in ({}, {argument: False}):
        run = polyopt.load(tmp_path / "run", optimizer=f"{framework}.{name}", set=stated)
        report = polyopt.convert(run, "polyopt", tmp_path / "out", force=True)
        assert (argument in report["scope"]) == (not stated)


def save_embedding(framework, name, folder):
    side, model = (
        stock_layers.side_of(framework),
        stock_layers.build(framework, "nn.Embedding(4, 3)"),
    )
    optimizer = side.native(stock_layers.trained(framework, model), name, {})
    stock_layers._train(framework, model, optimizer, LAYERS["Embedding"], True)
    folder.mkdir()
    side.save(folder, model, optimizer)


@pytest.mark.parametrize(
    ("in_torch", "in_mindspore"),
    [
        ("affine=False", "affine=True"),
        ("affine=False", "affine=False, gamma_init=2.0"),
    ],
)
def test_a_scale_that_trains_or_is_not_one_is_not_passed_over(workers, in_torch, in_mindspore):
    codes = {
        "torch": f"nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3, {in_torch}))",
        "mindspore": f"nn.SequentialCell(nn.Dense(4, 3), nn.BatchNorm1d(3, {in_mindspore}))",
    }
    for source, target in (("torch", "mindspore"), ("mindspore", "torch")):
        checkpoint = workers[source].call(stock_layers.exported, source, codes[source])
        with pytest.raises(CheckpointError, match=r"same tensors.*'it\.1\.weight'"):
            workers[target].call(stock_layers.resume, target, codes[target], checkpoint)


@pytest.mark.parametrize("function", ["weight_norm", "spectral_norm"])
def test_the_two_forms_of_torch_take_each_others_runs(workers, function):
    short, long = (f"nn.utils.{x}{function}(nn.Linear(4, 4))" for x in ("", "parametrizations."))
    for source, target in ((short, long), (long, short)):
        checkpoint = workers["torch"].call(stock_layers.exported, "torch", source)
        moved = workers["torch"].call(stock_layers.resume, "torch", target, checkpoint)
        for saved, found in zip(checkpoint.weights.values(), moved.weights.values(), strict=True):
            assert np.array_equal(saved, found)
