"""`diff` on faults in the model, the loss and the loop, in real pairs of frameworks."""

import itertools

import numpy as np
import pytest

from command_line import diff
from polyopt.checkpoint import run_record
from polyopt.testing import assert_same_run
from ported_models import run

T, P, M = "torch", "paddle", "mindspore"
RESIDUAL = {"net": "residual", "activation": "relu"}
STOCK, ATTENTION = {"net": "stock"}, "encoder.self_attn"
FUNCTIONAL, FRESH = {"functional": True}, {"deviation": 0.02}


@pytest.fixture(scope="module")
def record(workers, tmp_path_factory):
    made = {}

    def record(framework, **job):
        if (key := repr((framework, sorted(job.items())))) not in made:
            made[key] = tmp_path_factory.mktemp("record")
            workers[framework].call(run, framework, made[key], **job)
        return made[key]

    return record


def case(frameworks, fault, kind, layer, words, both=(), quick=False):
    marks = () if quick else pytest.mark.slow
    name = "-".join([*frameworks, *map(str, itertools.chain(*fault.items())), *both])
    return pytest.param(frameworks, dict(both), fault, kind, layer, words, marks=marks, id=name)


DROP, DOWN, OUT = "blocks.0.drop", "blocks.0.down", "blocks.0.attn.o"
NEXT, TANH = "blocks.1.norm1", {"activation": "tanh gelu"}
FAULTS = [
    case((T, P), {"momentum": 0.9}, "batch_norm_momentum", "bn1", "momentum=0.9.", RESIDUAL, True),
    case((T, M), {"momentum": 0.9}, "batch_norm_momentum", "bn1", "momentum=0.9.", RESIDUAL),
    case((P, T), {"momentum": 0.9}, "batch_norm_momentum", "bn1", "momentum=0.1.", RESIDUAL),
    case((T, M), {"training": False}, "mode", "bn1", "Only A's BatchNorm", RESIDUAL),
    case((T, M), TANH, "activation", "blocks.0.act", "erf, and B GELU with tanh", quick=True),
    case((T, P), TANH, "activation", "blocks.0.act", "erf, and B GELU with tanh", FRESH),
    case((P, T), TANH, "activation", DOWN, "erf, and B GELU with tanh", FUNCTIONAL | FRESH, True),
    case((M, P), {"activation": "relu"}, "activation", DOWN, "B ReLU", FUNCTIONAL),
    case((T, M), {"epsilon": 1e-7}, "norm_epsilon", "blocks.0.norm2", "1e-05 in A, 1e-07 in B"),
    case((P, T), {"epsilon": 1e-6}, "norm_epsilon", "blocks.0.norm2", "of 1e-05", FRESH, True),
    case((T, P), {"padding_idx": None}, "padding_idx", "table", "=0", {"padding_idx": 0}, True),
    case((T, M), {}, "padding_idx", "table", "trains that row", {"padding_idx": 0}),
    case((T, P), {"dropout": 0.1}, "dropout", DROP, "0 in A, 0.1 in B", quick=True),
    case((T, M), {"dropout": 0.1}, "dropout", DROP, "0 in A, 0.1 in B"),
    case((P, T), {"dropout": 0.2}, "dropout", NEXT, "0 in A, 0.2 in B", FUNCTIONAL),
    case((T, P), {"smoothing": 0.1}, "label_smoothing", None, "0 in A, 0.1 in B", quick=True),
    case((T, M), {"smoothing": 0.05}, "label_smoothing", None, "0.05 in B", RESIDUAL | FRESH),
    case((M, T), {"smoothing": 0.0}, "label_smoothing", None, "=0.1", FRESH | {"smoothing": 0.1}),
    case((T, P), {"ignore_index": -100}, "ignore_index", None, "the label 0", quick=True),
    case((P, M), {"ignore_index": -100}, "ignore_index", None, "A's loss ignores"),
    case((T, P), {"shift": 0}, "labels", None, "shifts them"),
    case((T, P), {"auxiliary": 0.0}, "auxiliary_loss", "blocks.1.router", "A's loss", quick=True),
    case((M, T), {"auxiliary": 0.0}, "auxiliary_loss", "blocks.1.router", "", {"auxiliary": 2e-4}),
    case((T, P), {"z_loss": 1e-4}, "loss", None, "Compare their terms"),
    case((T, P), {"tied": False}, "tied", None, "Only A ties", {"tied": True}, True),
    case((T, P), {"clears": False}, "not_cleared", None, "B's gradients", quick=True),
    case((M, T), {"clears": False}, "not_cleared", None, "B's gradients", {"adam": False}),
    case((P, T), {"clears": False}, "not_cleared", None, "B's gradients", {"clip": 0.2}),
    case((T, P), {"masks_padding": False}, "attention_mask", OUT, "padding", quick=True),
    case((T, M), {"masks_padding": False}, "attention_mask", OUT, "padding", {"causal": False}),
    case((P, T), {"causal": False}, "attention_mask", OUT, "mask"),
    case((T, P), {"base": 1e6}, "rotary_base", OUT, "10000.0 in A, 1000000.0 in B", quick=True),
    case((M, T), {"base": 5e4}, "rotary_base", OUT, "50000.0 in B", FRESH),
    case((T, P), {"base": 1e6}, "attention", OUT, "rotary embedding's base", FUNCTIONAL),
    case((T, P), {"residual": "normed"}, "residual", NEXT, "output of 'blocks.0.norm2'", (), True),
    case(
        (P, T), {"residual": "post-norm"}, "residual", "blocks.0.norm2", "A applies 'blocks.0.norm2"
    ),
    case((M, P), {"residual": "none"}, "residual", NEXT, "Only A adds"),
    case((T, P), {"norm_first": True}, "residual", ATTENTION, "B applies 'encoder.norm1'", STOCK),
    case((P, M), {"causal": False}, "attention_mask", ATTENTION, "causal", STOCK),
    case((M, T), {"dropout": 0.1}, "dropout", ATTENTION, "0.1 in B", STOCK),
    case((T, P), {"embedding_scale": 5.0}, "model", "blocks.0.norm1", "5 times A's"),
    case((T, P), {"detached": True}, "model", "blocks.1.norm2", "detached"),
    case((T, P), {"by_tokens": False}, "scale", None, "the same count", {"auxiliary": 0.0}),
]


@pytest.mark.parametrize(("frameworks", "both", "fault", "kind", "layer", "words"), FAULTS)
def test_a_fault_is_the_one_cause(record, frameworks, both, fault, kind, layer, words):
    found = diff(record(frameworks[0], **both), record(frameworks[1], **both | fault))
    assert [(x["kind"], x["layer"]) for x in found["causes"]] == [(kind, layer)], found
    assert words in "{cause} {fix}".format_map(found["causes"][0])
    assert found["tensors"]


def test_two_faults_come_in_the_order_of_their_layers(record):
    found = diff(record(T), record(P, masks_padding=False, epsilon=1e-3))
    assert [x["kind"] for x in found["causes"]] == ["attention_mask", "norm_epsilon"]


def test_dropout_in_both_runs_is_inconclusive(record):
    found = diff(record(T, dropout=0.1), record(P, dropout=0.1))
    assert found["verdict"] == "inconclusive"
    assert "Both runs apply dropout of 0.1" in found["notes"][0]


VARIANTS = [
    {},
    FUNCTIONAL | FRESH,
    {"activation": "relu", "adam": False},
    {"activation": "leaky", "causal": False},
    TANH | {"smoothing": 0.1, "ignore_index": -100},
    {"residual": "normed", "epsilon": 1e-12, "z_loss": 1e-3},
    RESIDUAL,
    RESIDUAL | {"adam": False, "momentum": 0.3},
    RESIDUAL | FUNCTIONAL | {"activation": "gelu", "smoothing": 0.1},
    RESIDUAL | {"training": False},
    STOCK,
]


@pytest.mark.slow(keep=10)
@pytest.mark.parametrize("frameworks", [(T, P), (M, T), (P, M)], ids="-".join)
@pytest.mark.parametrize("seed", range(len(VARIANTS)))
def test_a_correct_port_raises_no_alarm(record, frameworks, seed):
    assert_same_run(*(record(x, **VARIANTS[seed], seed=seed, steps=10) for x in frameworks))


def test_the_verdict_says_that_paddle_defines_the_running_variance_otherwise(record):
    found = diff(record(T, **RESIDUAL), record(P, **RESIDUAL))
    assert (found["verdict"], "divides by n" in found["scope"]) == ("equivalent", True)


@pytest.mark.parametrize("framework", [T, P, M])
def test_the_loss_and_the_settings_are_in_one_convention(record, framework):
    first, *_, last = run_record.read(record(framework, **RESIDUAL)).steps()
    reference = next(run_record.read(record(T, **RESIDUAL)).steps())
    assert first.model.losses == pytest.approx(reference.model.losses, rel=1e-5)
    assert first.model.cross_entropy.weight == pytest.approx(1 / 6, rel=1e-4)
    settings = first.model.layers["bn1"].settings
    assert (settings["momentum"], settings["epsilon"]) == (0.1, pytest.approx(1e-5))
    assert all(each.gradient for each in first.model.calls)
    assert (len(last.model.losses), last.model.calls) == (1, [])
    assert not np.array_equal(*(x.run.weights["bn1.running_mean"] for x in (first, last)))


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("job", [{"dropout": 0.3}, RESIDUAL], ids=["dropout", "buffers"])
@pytest.mark.parametrize("framework", [T, P, M])
def test_recording_changes_no_bit_and_no_mask(workers, tmp_path, framework, job):
    np.testing.assert_equal(
        *(workers[framework].call(run, framework, x, **job) for x in (None, tmp_path))
    )
