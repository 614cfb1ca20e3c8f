"""Layers that each framework names, packs or turns in its own way."""

import layer_models
import numpy as np
import pytest
import torch
from sides import DIRECTIONS, FRAMEWORKS, MATRICES, distance

import polyopt
from polyopt import CheckpointError
from polyopt.frameworks.files import read
from problems import drift

MOMENTUM = {
    "torch": ("SGD", {"lr": 0.003, "momentum": 0.9}),
    "paddle": ("Momentum", {"learning_rate": 0.003, "momentum": 0.9}),
    "mindspore": ("Momentum", {"learning_rate": 0.003, "momentum": 0.9}),
}


@pytest.fixture(scope="module")
def runs(workers, tmp_path_factory):
    """Each framework's files after 5 steps, its output then, and its output after 10."""
    found = {}
    for name in FRAMEWORKS:
        folder, native = tmp_path_factory.mktemp(name) / "run", MOMENTUM[name]
        middle = workers[name].call(layer_models.run, name, range(5), folder, native=native)
        found[name] = (
            folder,
            middle,
            workers[name].call(layer_models.run, name, range(10), native=native),
        )
    return found


def loaded(runs, source):
    name, arguments = MOMENTUM[source]
    return polyopt.load(runs[source][0], optimizer=f"{source}.{name}", set=arguments)


@pytest.mark.parametrize("route", ["files", "live", "exported"])
@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
def test_recurrent_and_attention_layers(workers, runs, tmp_path, source, target, route):
    (_, middle, expected), given = runs[source], {"checkpoint": loaded(runs, source)}
    if route == "exported":
        given = {"checkpoint": polyopt.load(runs[source][0].with_suffix(".safetensors"))}
    elif route == "files":
        template = next(runs[target][0].glob("model.*"))
        given = {
            "code": polyopt.convert(given["checkpoint"], target, tmp_path, template=template)[
                "code"
            ]
        }
    found = workers[target].call(layer_models.run, target, range(5, 10), **given)
    assert drift([found], [expected], [middle]) < 5e-5


@pytest.mark.parametrize("target", FRAMEWORKS[1:])
def test_stated_layers_stand_in_for_a_template(workers, runs, tmp_path, target):
    folder, middle, expected = runs["torch"]
    with pytest.raises(CheckpointError, match=r"'mix\.weight' may be.*template=.*layer="):
        polyopt.convert(polyopt.load(folder), target, tmp_path)
    checkpoint = polyopt.load(folder, layer={"mix": "linear", "act": "prelu"})
    code = polyopt.convert(checkpoint, target, tmp_path / "there")["code"]
    found = workers[target].call(layer_models.run, target, range(5, 10), code=code)
    assert drift([found], [expected], [middle]) < 5e-5
    polyopt.convert(polyopt.load(tmp_path / "there"), "torch", tmp_path / "back")
    first, back = (read(each / "model.pt").tree for each in (folder, tmp_path / "back"))
    assert {k: v.tobytes() for k, v in first.items()} == {k: v.tobytes() for k, v in back.items()}


def test_splitting_changes_a_factored_rule(workers, runs, tmp_path):
    workers["torch"].call(
        layer_models.run, "torch", range(5), tmp_path / "run", native=("Adafactor", {})
    )
    checkpoint, template = polyopt.load(tmp_path / "run"), runs["paddle"][0] / "model.pdparams"
    with pytest.raises(CheckpointError, match=r"in_proj_weight' must be split.*approximate=True"):
        polyopt.convert(checkpoint, "paddle", tmp_path / "out", template=template)
    assert not (tmp_path / "out").exists()
    report = polyopt.convert(
        checkpoint, "paddle", tmp_path / "out", template=template, approximate=True
    )
    assert report["verdict"] == "approximate"
    whole, part = (
        checkpoint.state["attention.in_proj_weight"],
        polyopt.load(tmp_path / "out").state["attention.k_proj.weight"],
    )
    np.testing.assert_allclose(
        part.arrays["row_squares"], whole.arrays["row_squares"][8:16], rtol=1e-6
    )
    assert np.isfinite(
        workers["paddle"].call(layer_models.run, "paddle", range(2), code=report["code"])
    ).all()


def test_another_rank_changes_a_factored_rule(inside, templates, tmp_path):
    inside("torch", "train", range(3), native=("Adafactor", {}), files=tmp_path / "run")
    checkpoint, template = polyopt.load(tmp_path / "run"), templates["mindspore"]
    with pytest.raises(CheckpointError, match=r"'conv\.weight' must be reshaped.*approximate=True"):
        polyopt.convert(checkpoint, "mindspore", tmp_path / "out", template=template)
    report = polyopt.convert(
        checkpoint, "mindspore", tmp_path / "out", template=template, approximate=True
    )
    expected, _ = inside("torch", "train", range(6), native=("Adafactor", {}))
    found, _ = inside("mindspore", "train", range(3, 6), code=report["code"])
    assert 1e-3 < distance(found, expected) < 1
    assert distance(found | {"conv.weight": expected["conv.weight"]}, expected) < 5e-5


def test_a_square_matrix_needs_evidence_to_cross_into_paddle(inside, tmp_path):
    native = ("AdamW", {})
    inside("torch", "train", range(3), native=native, files=tmp_path / "run")
    with pytest.raises(CheckpointError, match=r"'table\.weight', 'square\.weight'.*template="):
        polyopt.convert(polyopt.load(tmp_path / "run"), "paddle", tmp_path / "out")
    checkpoint = polyopt.load(tmp_path / "run", layer={"table": "embedding", "square": "linear"})
    code = polyopt.convert(checkpoint, "paddle", tmp_path / "out")["code"]
    expected, _ = inside("torch", "train", range(6), native=native)
    assert distance(inside("paddle", "train", range(3, 6), code=code)[0], expected) < 5e-5


@pytest.fixture
def turned(inside, tmp_path):
    """An Adafactor run whose model stores its Linears as (in, out), as GPT-2 does."""
    inside("torch", "train", range(3), native=("Adafactor", {}, *MATRICES), files=tmp_path / "run")
    weights, state = (
        torch.load(tmp_path / "run" / f"{name}.pt") for name in ("model", "optimizer")
    )
    for index, name in ((1, "square.weight"), (2, "head.weight")):
        entries, weights[name] = state["state"][index], weights[name].T.contiguous()
        entries["row_var"], entries["col_var"] = entries["col_var"].T, entries["row_var"].T
    torch.save({"model": weights, "optimizer": state}, tmp_path / "turned.pt")
    return tmp_path / "turned.pt"


@pytest.mark.parametrize("target", FRAMEWORKS)
def test_factored_state_follows_its_weight_through_a_transpose(
    inside, templates, turned, tmp_path, target
):
    with pytest.raises(CheckpointError, match=r"'square\.weight' is square.*layer="):
        polyopt.convert(polyopt.load(turned), target, tmp_path / "out", template=templates[target])
    checkpoint = polyopt.load(turned, layer={"square": "in-out", "table": "embedding"})
    code = polyopt.convert(checkpoint, target, tmp_path / "out", template=templates[target])["code"]
    expected, _ = inside("torch", "train", range(9), native=("Adafactor", {}, *MATRICES))
    assert distance(inside(target, "train", range(3, 9), code=code)[0], expected) < 5e-5


def test_names_can_be_mapped(inside, templates, tmp_path):
    inside("torch", "train", range(3), native=("Adam", {}), files=tmp_path / "run")
    file = tmp_path / "run" / "model.pt"
    torch.save({f"net.{k.replace('head', 'fc')}": v for k, v in torch.load(file).items()}, file)
    checkpoint, options = polyopt.load(tmp_path / "run"), {"template": templates["paddle"]}
    paired = polyopt.convert(checkpoint, "paddle", tmp_path / "paired", **options)
    report = polyopt.convert(
        checkpoint, "paddle", tmp_path / "out", rename={"net.fc": "head", "net.*": "*"}, **options
    )
    assert paired["tensors"] == report["tensors"]
    expected, _ = inside("torch", "train", range(6), native=("Adam", {}))
    assert distance(inside("paddle", "train", range(3, 6), code=report["code"])[0], expected) < 5e-5
