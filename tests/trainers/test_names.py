"""Layers whose names differ are paired, split and joined, or else refused."""

from collections import OrderedDict
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import polyopt
import polyopt_torch
from command_line import verify
from polyopt import CheckpointError, MigrationWarning
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.fit import TargetModel, fit
from polyopt.checkpoint.info import Fusion
from polyopt.conversion.assembly import source_of
from polyopt.frameworks.torch import FRAMEWORK
from polyopt.rules import BUILT_IN
from polyopt.trainers.destination import planned
from problems import saved_state

WIDTH, KEYS, INNER = 8, 4, 12


def tree(layers):
    """Build nested modules from dotted names."""
    root = nn.Module()
    for name, layer in layers.items():
        parent, (*path, last) = root, name.split(".")
        for each in path:
            if not hasattr(parent, each):
                parent.add_module(each, nn.Module())
            parent = getattr(parent, each)
        parent.add_module(last, layer)
    return root


def blocks(prefix, **layers):
    """Two blocks. Each layer is a Linear's (inputs, outputs), or None for a norm."""
    return tree(
        {
            f"{prefix}.{at}.{name.replace('__', '.')}": nn.Linear(*x) if x else nn.LayerNorm(WIDTH)
            for at in range(2)
            for name, x in layers.items()
        }
    )


def trained(model, cls=torch.optim.AdamW):
    optimizer = cls(model.parameters())
    for param in model.parameters():
        param.data.normal_()
        param.grad = torch.randn_like(param)
    optimizer.step()
    return polyopt_torch.export(model, optimizer), optimizer


def moved(source, target, **options):
    """Return each of the target's layers with the source's whose weights and state it now has."""
    checkpoint, before = trained(source)
    with pytest.warns(MigrationWarning, match="Paired"):
        after = polyopt_torch.resume(checkpoint, target, **options).state_dict()["state"]
    found = {}
    for at, (name, param) in enumerate(target.named_parameters()):
        (own,) = [
            k
            for k, x in source.named_parameters()
            if x.shape == param.shape and torch.equal(x, param)
        ]
        assert any(
            torch.equal(x["exp_avg"], before.state[source.get_parameter(own)]["exp_avg"])
            for x in after.values()
        ), at
        found[name.rpartition(".")[0]] = own.rpartition(".")[0]
    return found


SQUARE, NARROW, UP, DOWN = (WIDTH, WIDTH), (WIDTH, KEYS), (WIDTH, INNER), (INNER, WIDTH)


def llama():
    attention = {
        "self_attn__q_proj": SQUARE,
        "self_attn__k_proj": NARROW,
        "self_attn__v_proj": NARROW,
        "self_attn__o_proj": SQUARE,
    }
    mlp = {"mlp__gate_proj": UP, "mlp__up_proj": UP, "mlp__down_proj": DOWN}
    return blocks("layers", **attention, **mlp, input_layernorm=None, post_attention_layernorm=None)


def test_words_outweigh_the_order_of_definition():
    attention = {
        "attention__wo": SQUARE,
        "attention__wv": NARROW,
        "attention__wk": NARROW,
        "attention__wq": SQUARE,
    }
    mlp = {"feed_forward__w3": UP, "feed_forward__w2": DOWN, "feed_forward__w1": UP}
    found = moved(llama(), blocks("h", ffn_norm=None, attention_norm=None, **attention, **mlp))
    assert {k[4:]: x[9:] for k, x in found.items() if k[2] == x[7] == "1"} == {
        "ffn_norm": "post_attention_layernorm",
        "attention_norm": "input_layernorm",
        **{f"attention.w{x}": f"self_attn.{x}_proj" for x in "qkvo"},
        **{f"feed_forward.w{n}": f"mlp.{x}_proj" for n, x in enumerate(("gate", "down", "up"), 1)},
    }


@pytest.mark.parametrize("names", ["a b c", "proj1 proj2 proj3", "0 1 2", "query x y"])
def test_q_k_and_v_are_never_paired_by_order(names):
    checkpoint, _ = trained(blocks("h", attn__query=SQUARE, attn__key=SQUARE, attn__value=SQUARE))
    target = blocks("h", **{f"attn__{name}": SQUARE for name in names.split()})
    before = {name: x.clone() for name, x in target.state_dict().items()}
    with pytest.raises(CheckpointError, match=r"'h\..\.attn\.\w+' could be the model's.*rename="):
        polyopt_torch.resume(checkpoint, target)
    torch.testing.assert_close(target.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"mlp__gate": UP, "mlp__up": UP}, {"mlp__w1": UP, "mlp__w2": UP}),
        ({"mlp__fc1": UP, "mlp__fc2": UP}, {"mlp__w1": UP, "mlp__w2": UP}),
        ({"attn__fc1": SQUARE, "attn__fc2": SQUARE}, {"attn__p1": SQUARE, "attn__p2": SQUARE}),
        ({"left": SQUARE, "right": SQUARE}, {"one": SQUARE, "other": SQUARE}),
        ({"attn__query": SQUARE}, {"attn__key": SQUARE}),
        ({"a": UP}, {"b": DOWN}),
        ({"mlp__gate__fc": UP, "mlp__up__fc": UP}, {"mlp__b__fc": UP, "mlp__a__fc": UP}),
        (
            {"attn__b__fc": SQUARE, "attn__a__fc": SQUARE},
            {"attn__d__fc": SQUARE, "attn__c__fc": SQUARE},
        ),
        ({"ln_1": None, "ln_2": None}, {"pre_norm": None, "post_attn_norm": None}),
        ({"self_attn__q": SQUARE, "xa__q": SQUARE}, {"sa__q": SQUARE, "cross_attn__q": SQUARE}),
    ],
    ids=str,
)
def test_other_doubts_are_refused_too(ours, theirs):
    with pytest.raises(CheckpointError, match="rename="):
        polyopt_torch.resume(trained(blocks("h", **ours))[0], blocks("h", **theirs))


@pytest.mark.filterwarnings("ignore::polyopt.MigrationWarning")
def test_numbered_layers_are_guessed_in_order_even_where_some_names_agree():
    def layers(*names):
        return nn.Sequential(OrderedDict((name, nn.Linear(*SQUARE)) for name in names))

    found = moved(layers("0", "2", "4"), layers("0", "1", "2"), accept_pairing=True)
    assert found == {"0": "0", "1": "2", "2": "4"}
    found = moved(layers("0", "2", "10"), layers("fc3", "fc1", "fc2"), accept_pairing=True)
    assert found == {"fc1": "0", "fc2": "2", "fc3": "10"}


def test_blocks_may_be_numbered_inside_a_name():
    names = [f"layer_{at}.attention.{x}" for at in range(2) for x in ("value", "key", "query")]
    source = blocks("h", attn__q=SQUARE, attn__k=SQUARE, attn__v=SQUARE)
    found = moved(source, tree({name: nn.Linear(*SQUARE) for name in names}))
    assert found == {name: f"h.{name[6]}.attn.{name[18]}" for name in names}


def fused(name):
    attention = {f"self_attn__{name}": (WIDTH, WIDTH + 2 * KEYS), "self_attn__o_proj": SQUARE}
    mlp = {"mlp__gate_up_proj": (WIDTH, 2 * INNER), "mlp__down_proj": DOWN}
    return blocks("layers", **attention, **mlp, input_layernorm=None, post_attention_layernorm=None)


@pytest.mark.parametrize(
    ("name", "count"), [("qkv", None), ("qkv_proj", 1), ("query_key_value", 2)]
)
def test_grouped_heads_are_joined_and_split_with_their_state(name, count):
    source, target = llama(), fused(name)
    checkpoint, optimizer = trained(source)
    if count:
        with pytest.raises(CheckpointError, match=r"in what order.*qkv_blocks="):
            polyopt_torch.resume(checkpoint, target)
    joined = polyopt_torch.export(
        target, polyopt_torch.resume(checkpoint, target, qkv_blocks=count)
    )
    for leaf in ("weight", "bias"):
        parts = [source.get_parameter(f"layers.1.self_attn.{x}_proj.{leaf}") for x in "qkv"]
        key = f"layers.1.self_attn.{name}.{leaf}"
        for found, own in (
            (joined.weights[key], parts),
            (
                joined.state[key].arrays["second_moment"],
                [optimizer.state[x]["exp_avg_sq"] for x in parts],
            ),
        ):
            turns = zip(*(each.detach().chunk(count or 1) for each in own), strict=True)
            np.testing.assert_array_equal(found, torch.cat([x for each in turns for x in each]))
    again = llama()
    back = polyopt_torch.export(again, polyopt_torch.resume(joined, again, qkv_blocks=count))
    np.testing.assert_equal(back.weights, checkpoint.weights)
    np.testing.assert_equal(saved_state(back), saved_state(checkpoint))


def test_one_fused_order_becomes_another():
    def resumed(checkpoint, name, **options):
        model = fused(name)
        return polyopt_torch.export(model, polyopt_torch.resume(checkpoint, model, **options))

    checkpoint, key = trained(llama())[0], "layers.{}.self_attn.query_key_value.weight"
    by_head = resumed(checkpoint, "query_key_value", qkv_blocks=2)
    with pytest.raises(CheckpointError, match="in what order"):
        resumed(by_head, "qkv")
    with pytest.raises(CheckpointError, match="in different orders"):
        resumed(by_head, "qkv", qkv_blocks=2)

    for name in map(key.format, range(2)):  # as a trainer's configuration tells
        fusion = Fusion((WIDTH, KEYS, KEYS), 2)
        by_head.tensors[name] = replace(by_head.tensors[name], fusion=fusion)
    np.testing.assert_equal(resumed(by_head, "query_key_value").weights, by_head.weights)
    whole = resumed(checkpoint, "qkv")
    np.testing.assert_equal(resumed(by_head, "qkv").weights, whole.weights)

    model = [
        planned([name], x.shape, info.layer, fusion=info.fusion)
        for (name, x), info in zip(by_head.weights.items(), by_head.tensors.values(), strict=True)
    ]
    target = TargetModel(FRAMEWORK.naming, model, BUILT_IN)
    fitted = fit(whole, source_of(whole), target, Findings())[0]
    np.testing.assert_array_equal(fitted.weights[key.format(1)], by_head.weights[key.format(1)])


def test_a_rule_that_joining_would_change_is_refused():
    with pytest.raises(CheckpointError, match=r"must be joined, which changes what Adafactor"):
        polyopt_torch.resume(trained(llama(), torch.optim.Adafactor)[0], fused("qkv"))


def test_the_way_back_undoes_renames_pairings_and_joins():
    source = blocks(
        "h",
        attn__a=SQUARE,
        attn__b=NARROW,
        attn__c=NARROW,
        attn__out=SQUARE,
        ffn__gate=UP,
        ffn__up=UP,
        ffn__down=DOWN,
        ln_1=None,
        ln_2=None,
    )
    checkpoint, optimizer = trained(source)
    torch.save({"model": source.state_dict(), "optimizer": optimizer.state_dict()}, "run.pt")
    torch.save(fused("qkv_proj").state_dict(), "fresh.pt")
    rename = {"*.a": "*.q", "*.b": "*.k", "*.c": "*.v"}
    loaded = polyopt.load("run.pt", layer={"*.attn,*.ffn": "linear"})
    report = polyopt.convert(
        loaded, "torch", "there", template="fresh.pt", rename=rename, qkv_blocks=2
    )
    paired = "h.*.ln_2 -> layers.*.post_attention_layernorm (the words of the names)"
    assert paired in report["paired"]
    assert verify("there")["verdict"] == "equivalent"
    polyopt.convert(polyopt.load("there"), "torch", "back")
    torch.testing.assert_close(
        torch.load("back/model.pt"), dict(source.state_dict()), rtol=0, atol=0
    )
    np.testing.assert_equal(saved_state(polyopt.load("back")), saved_state(checkpoint))


def test_a_template_in_safetensors_keeps_the_optimizers_order():
    source = llama()
    checkpoint, _ = trained(source)
    save_file(llama().state_dict(), "fresh.safetensors")
    polyopt.convert(checkpoint, "torch", "out", template="fresh.safetensors")
    (group,) = torch.load("out/optimizer.pt")["param_groups"]
    assert group["param_names"] == [name for name, _ in source.named_parameters()]
