"""`diff` on pretrained models, whose rounding errors are larger than a fresh model's."""

import contextlib
import functools

import pretrained_ports
import pytest

from command_line import diff
from polyopt.testing import assert_same_run
from polyopt.testing.worker import Worker


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    root = tmp_path_factory.mktemp("pretrained")

    @functools.cache
    def record(name, framework="torch", **changes):
        folder, start = root / "-".join([name, framework, *changes]), root / f"{name}.safetensors"
        if framework == "torch":
            is_ported = name in ("bert", "gpt2", "resnet") and not changes
            pretrained_ports.record_original(name, folder, is_ported and start, **changes)
        else:
            arguments = framework, name, folder, start, pretrained_ports.batches(name)
            workers[framework].call(pretrained_ports.record_port, *arguments, **changes)
        return folder

    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(Worker(name)) for name in ("paddle", "mindspore")}
        yield record


@pytest.mark.parametrize(
    ("name", "framework"),
    [
        ("bert", "paddle"),
        ("bert", "mindspore"),
        ("gpt2", "paddle"),
        ("gpt2", "mindspore"),
        ("resnet", "paddle"),
    ],
)
def test_a_correct_port_raises_no_alarm(record, name, framework):
    assert_same_run(record(name), record(name, framework))


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "t5"])
def test_another_attention_kernel_raises_no_alarm(record, name):
    assert_same_run(record(name), record(name, attn_implementation="eager"))


@pytest.mark.parametrize(
    ("name", "fault", "kind", "layer"),
    [
        ("bert", {"tanh": True}, "activation", "bert.encoder.layer.0.output.dense"),
        ("bert", {"epsilon": 1e-5}, "norm_epsilon", "bert.embeddings.LayerNorm"),
        ("bert", {"masks": False}, "attention_mask", "bert.encoder.layer.0.attention.output.dense"),
        ("gpt2", {"tanh": False}, "activation", "transformer.h.0.mlp.c_proj"),
        ("gpt2", {"counts_padding": True}, "scale", None),
    ],
)
def test_a_fault_is_the_one_cause(record, name, fault, kind, layer):
    found = diff(record(name), record(name, "paddle", **fault))
    assert [(x["kind"], x["layer"]) for x in found["causes"]] == [(kind, layer)]
