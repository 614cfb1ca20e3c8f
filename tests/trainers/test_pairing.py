"""A pairing that only order suggests is refused, unless it is accepted or the models confirm it."""

import ast
import dataclasses
import itertools
import re
import shlex
import warnings
from collections import OrderedDict

import pytest
import torch
from test_names import SQUARE, WIDTH, blocks, moved, trained, tree
from torch import nn

import polyopt
import polyopt_torch
from command_line import diff, verify
from command_line import polyopt as command
from polyopt import CheckpointError, MigrationWarning

pytestmark = pytest.mark.filterwarnings("ignore::polyopt.MigrationWarning")
BATCH = torch.randn(2, 5, WIDTH, generator=torch.Generator().manual_seed(0))


class Chain(nn.Module):
    """Square layers that run in the order of `names`, and are defined in the `defined` order."""

    def __init__(self, names, defined=None):
        super().__init__()
        self.names = names.split()
        layers = tree({name: nn.Linear(*SQUARE) for name in (defined or names).split()})
        for name, layer in layers.named_children():
            self.add_module(name, layer)

    def forward(self, x):
        for name in self.names:
            x = self.get_submodule(name)(x).tanh()
        return x


def stepped(model, *batch, **keywords):
    """Return the checkpoint after one step, with a probe if there is a batch."""
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    optimizer.step()
    return polyopt_torch.export(model, optimizer, probe=batch or keywords or None)


def assert_arrived(checkpoint, model, optimizer, layers):
    """`layers` has the model's name for each of the checkpoint's layers."""
    found = polyopt_torch.export(model, optimizer)
    for old, new in layers:
        own, other = f"{old}.weight", f"{new}.weight"
        assert (checkpoint.weights[own] == found.weights[other]).all(), (old, new)
        moments = (
            x.state[k].arrays["first_moment"] for x, k in ((checkpoint, own), (found, other))
        )
        assert (next(moments) == next(moments)).all(), (old, new)


def advised_renames(checkpoint, model, **options):
    with pytest.raises(CheckpointError) as refusal:
        polyopt_torch.resume(checkpoint, model, **options)
    assert "--" not in str(refusal.value)
    return ast.literal_eval(str(refusal.value).rpartition("rename=")[2])


CHANCES = [
    ("fc1 fc2 fc3", "fc0 fc1 fc2"),
    ("fc1 fc2 head", "fc0 fc1 fc2"),
    ("fc1 fc2 fc3", "linear1 linear2 linear3"),
    ("0 2 4", "0 1 2"),
    ("0 1 2 head", "stem body.0 body.1 body.2"),
    ("block1.fc block2.fc block3.fc", "block0.fc block1.fc block2.fc"),
    ("h.1.fc h.2.fc", "layers.0.fc layers.1.fc"),
    ("net.fc1 net.fc2 net.fc3", "fc0 fc1 fc2"),
    ("stem.conv h.0.conv h.1.conv", "h.0.conv h.1.conv tail.conv"),
    ("fc1 fc2 head", "fc fc1 fc2"),
    ("left.top right.bottom", "left.bottom right.top"),
    ("hidden middle last", "first hidden middle"),
]


@pytest.mark.parametrize(("ours", "theirs"), CHANCES)
def test_a_guess_is_refused_and_a_probe_finds_the_pairing(ours, theirs):
    source, layers = Chain(ours), list(zip(ours.split(), theirs.split(), strict=True))
    checkpoint = stepped(source, BATCH)
    target = Chain(theirs)
    before = {name: x.clone() for name, x in target.state_dict().items()}
    rename = advised_renames(checkpoint, target, without=["probe"])
    torch.testing.assert_close(target.state_dict(), before, rtol=0, atol=0)
    polyopt_torch.resume(checkpoint, target, without=["probe"], rename=rename)
    for defined in itertools.permutations(theirs.split()):
        target = Chain(theirs, " ".join(defined))
        assert_arrived(checkpoint, target, polyopt_torch.resume(checkpoint, target), layers)


@pytest.mark.parametrize(("ours", "theirs"), CHANCES[:10])
def test_the_guess_is_the_order(ours, theirs):
    checkpoint, target = stepped(Chain(ours)), Chain(theirs)
    with pytest.warns(MigrationWarning, match="Assumed: the pairing of .* a guess"):
        optimizer = polyopt_torch.resume(checkpoint, target, accept_pairing=True)
    assert_arrived(checkpoint, target, optimizer, zip(ours.split(), theirs.split(), strict=True))


def test_namesakes_of_other_sizes_are_paired_by_their_shapes():
    def build(*names):
        return tree({x: nn.Linear(at + 2, 2 * at + 5) for at, x in enumerate(names)})

    ours, theirs = ("layer1", "layer2", "out"), ("first", "layer1", "layer2")
    checkpoint, model = stepped(build(*ours)), build(*theirs)
    optimizer = polyopt_torch.resume(checkpoint, model)
    assert_arrived(checkpoint, model, optimizer, zip(ours, theirs, strict=True))


def test_a_rename_of_the_prefix_does_not_vouch_for_the_numbers():
    checkpoint = stepped(Chain("net.fc1 net.fc2 net.fc3"))
    found = advised_renames(checkpoint, Chain("fc0 fc1 fc2"), rename={"net.*": "*"})
    assert found == {"net.fc1": "fc0", "net.fc2": "fc1", "net.fc3": "fc2"}


def test_numbers_are_shifted_where_the_shapes_prove_it():
    def layers(*names):
        sizes = [(4, 8), (8, 8), (8, 2)]
        made = itertools.starmap(nn.Linear, sizes)
        return nn.Sequential(OrderedDict(zip(names, made, strict=True)))

    found = moved(layers("fc1", "fc2", "fc3"), layers("fc0", "fc1", "fc2"))
    assert found == {"fc0": "fc1", "fc1": "fc2", "fc2": "fc3"}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("layernorm_before layernorm_after", "norm1 norm2"),
        ("ln_1 ln_2", "input_layernorm post_attention_layernorm"),
        ("attention__output__LayerNorm output__LayerNorm", "norm1 norm2"),
        ("attn__query attn__key attn__value attn__proj", "mha__wq mha__wk mha__wv mha__o_proj"),
        ("attn__qkv intermediate__dense output__dense", "attn__qkv linear1 linear2"),
        ("fc1 fc2", "fc1 fc2"),
    ],
)
def test_words_that_identify_a_layer_need_no_flag(ours, theirs):
    def model(prefix, names):
        return blocks(prefix, **{x: None if re.search("[nN]orm|ln", x) else SQUARE for x in names})

    found = moved(model("encoder.layer", ours.split()), model("h", theirs.split()[::-1]))
    for old, new in zip(ours.split(), theirs.split(), strict=True):
        assert found[f"h.1.{new}".replace("__", ".")] == f"encoder.layer.1.{old}".replace("__", ".")


def bottlenecks(block, main, shortcut):
    """Two blocks of a ResNet. The first has a shortcut, of the shape of its last convolution."""
    layers = {}
    for at in range(2):
        sizes = [(16 if at else 4, 4, 1), (4, 4, 3), (4, 16, 1)]
        names = [[name.format(n + (0 if "." in name else 1)) for name in main] for n in range(3)]
        if at == 0 and "short" in shortcut[0]:  # Hugging Face defines it first.
            sizes, names = [(4, 16, 1), *sizes], [shortcut, *names]
        elif at == 0:
            sizes, names = [*sizes, (4, 16, 1)], [*names, shortcut]
        for (conv, norm), size in zip(names, sizes, strict=True):
            layers[f"{block}.{at}.{conv}"] = nn.Conv2d(*size, bias=False)
            layers[f"{block}.{at}.{norm}"] = nn.BatchNorm2d(size[1])
    return tree(layers)


@pytest.mark.parametrize("name", ["downsample", "down_sample"])
def test_the_guess_for_a_resnet_keeps_the_shortcut_apart(name):
    own = "convolution", "normalization"
    source = bottlenecks(
        "stages.0", [f"layer.{{}}.{x}" for x in own], [f"shortcut.{x}" for x in own]
    )
    target = bottlenecks("layer1", ["conv{}", "bn{}"], [f"{name}.0", f"{name}.1"])
    found = advised_renames(trained(source)[0], target)
    for old, new in [
        ("shortcut.convolution", f"{name}.0"),
        ("shortcut.normalization", f"{name}.1"),
        ("layer.2.convolution", "conv3"),
        ("layer.2.normalization", "bn3"),
    ]:
        assert found[f"stages.0.0.{old}"] == f"layer1.0.{new}"


def test_the_renames_also_place_what_is_split_or_joined():
    parts = {f"{x}_proj": nn.Linear(*SQUARE) for x in "qkv"}
    apart = tree({f"h.{at}.attn.{k}": nn.Linear(*SQUARE) for at in (1, 2) for k in parts})
    fused = tree({f"h.{at}.mixer.qkv": nn.Linear(WIDTH, 3 * WIDTH) for at in (0, 1)})
    for source, target in ((apart, fused), (fused, apart)):
        checkpoint = trained(source)[0]
        polyopt_torch.resume(checkpoint, target, rename=advised_renames(checkpoint, target))
        last = apart.get_submodule("h.2.attn")
        joined = torch.cat([last.get_submodule(name).weight for name in parts])
        assert torch.equal(fused.get_submodule("h.1.mixer.qkv").weight, joined)


def test_a_stock_attention_layer_pairs_with_ones_own():
    source = tree({"layer_0.self_attention": nn.MultiheadAttention(WIDTH, 2)})
    checkpoint, packed = trained(source)[0], source.layer_0.self_attention.in_proj_weight
    for parts in (["qkv"], ["query", "key", "value"]):
        layers = {f"h.0.attn.{x}": nn.Linear(WIDTH, 3 * WIDTH // len(parts)) for x in parts}
        polyopt_torch.resume(checkpoint, tree(layers | {"h.0.attn.proj": nn.Linear(*SQUARE)}))
        assert torch.equal(torch.cat([each.weight for each in layers.values()]), packed)


@pytest.mark.slow
def test_the_command_refuses_accepts_and_says_what_it_assumed():
    source, optimizer = (model := Chain("fc1 fc2 fc3")), trained(model)[1]
    torch.save({"model": source.state_dict(), "optimizer": optimizer.state_dict()}, "run.pt")
    torch.save(Chain("fc0 fc1 fc2").state_dict(), "fresh.pt")
    line = "convert", "run.pt", "--to", "torch", "--template", "fresh.pt", "-o"
    refusal = command(*line, "out", status=2)
    assert "--accept-pairing" in refusal
    stated = command(*line, "stated", *shlex.split(refusal[refusal.index("--rename") :]))
    assumed = command(*line, "assumed", "--accept-pairing")
    again = command("convert", "assumed", "--to", "polyopt", "-o", "again")
    assert "guess" not in stated
    for printed in (assumed, again, command("verify", "assumed")):
        assert "Assumed: the pairing of 'fc0', 'fc1', 'fc2'" in printed.splitlines()[0]
    for folder in ("stated", "assumed"):
        assert torch.equal(torch.load(f"{folder}/model.pt")["fc0.weight"], source.fc1.weight)
        assert "nor the pairing of its layers" in verify(folder)["scope"]


def test_diff_pairs_by_equal_values():
    source = Chain("fc1 fc2 fc3")
    (checkpoint := stepped(source, BATCH)).save("a")
    target = Chain("fc2 fc0 fc1")
    polyopt_torch.export(target, polyopt_torch.resume(checkpoint, target)).save("b")
    found = diff("a", "b")
    assert found["verdict"] == "equivalent"
    assert "fc2 -> fc0 (their equal values)" in found["paired"]
    stepped(Chain("fc0 fc1 fc2")).save("c")
    assert "--rename 'fc1=fc0'" in command("diff", "a", "c", status=2)


class Attending(nn.Module):
    """Blocks whose q, k and v have the `names`. They are defined and run alphabetically."""

    def __init__(self, names, normed=False):
        super().__init__()
        self.names = names
        self.h = nn.ModuleList(
            nn.ModuleDict(
                {x: nn.Linear(*SQUARE) for x in (*sorted(names), "out")}
                | {f"{x}n": nn.LayerNorm(WIDTH) for x in sorted(names) if normed}
            )
            for _ in range(3)
        )

    def forward(self, x):
        for block in self.h:
            parts = {name: block[name](x) for name in sorted(self.names)}
            q, k, v = (
                block[f"{n}n"](parts[n]) if f"{n}n" in block else parts[n] for n in self.names
            )
            x = x + block.out((q @ k.mT).softmax(-1) @ v)
        return x


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("names", ["xyz", "yzx", "zyx"])
def test_a_probe_tells_apart_layers_that_work_side_by_side(names, normed):
    checkpoint, target = stepped(Attending("abd", normed), BATCH), Attending(names, normed)
    pairs = list(zip("abd", names, strict=True))
    layers = [(f"h.{at}.{x}", f"h.{at}.{y}") for at in range(3) for x, y in pairs]
    assert_arrived(checkpoint, target, polyopt_torch.resume(checkpoint, target), layers)


def test_a_batch_that_cannot_show_an_exchange_confirms_nothing():
    checkpoint = stepped(Attending("abd"), BATCH[:, :1])  # One token attends only to itself.
    with pytest.raises(CheckpointError, match=r"h\.\*\.a -> .*batch does not show which"):
        polyopt_torch.resume(checkpoint, Attending("yxz"))
    with pytest.warns(MigrationWarning, match="Assumed: the pairing"):
        polyopt_torch.resume(checkpoint, Attending("yxz"), accept_pairing=True)


def test_layers_that_the_probe_does_not_run_stay_a_guess():
    checkpoint = stepped(Chain("a", "a spare1 spare2"), BATCH)
    with pytest.raises(CheckpointError, match="batch does not show which"):
        polyopt_torch.resume(checkpoint, Chain("b", "b left right"))


class Scaled(nn.Module):
    """Its parameters belong to no layer, so no hook sees them."""

    def __init__(self, names):
        super().__init__()
        self.names = names
        for name in sorted(names):
            self.register_parameter(name, nn.Parameter(torch.randn(WIDTH)))

    def forward(self, x):
        for name in self.names:
            x = (x * self.get_parameter(name)).sin()
        return x


def test_a_probe_pairs_bare_parameters_by_the_output():
    source, target = Scaled("abd"), Scaled("zxy")
    polyopt_torch.resume(stepped(source, BATCH), target)
    assert all(map(torch.equal, (source.a, source.b, source.d), (target.z, target.x, target.y)))


def test_equal_names_are_not_overruled_but_the_better_pairing_is_offered():
    checkpoint, target = stepped(Chain("a b"), BATCH), Chain("b a")
    assert advised_renames(checkpoint, target) == {"a": "b", "b": "a"}
    polyopt_torch.resume(checkpoint, target, rename={"a": "b", "b": "a"})


def test_a_failed_probe_suspects_the_pairing_and_then_names_the_layer():
    def model(names, activation):
        layers = nn.Linear(*SQUARE), nn.Linear(*SQUARE), activation, nn.Linear(*SQUARE)
        return nn.Sequential(OrderedDict(zip(names.split(), layers, strict=True)))

    checkpoint = stepped(model("fc1 fc2 act fc3", nn.GELU()), BATCH)
    with pytest.raises(CheckpointError, match=r"^The pairing .* 'gelu' .*GELU with tanh now"):
        polyopt_torch.resume(checkpoint, model("fc0 fc1 gelu fc2", nn.GELU("tanh")))


@dataclasses.dataclass
class Output:
    loss: torch.Tensor
    second: torch.Tensor
    first: torch.Tensor


def two_heads(forward):
    model = Chain("", "one other")
    model.forward = forward.__get__(model)
    return model


FORWARDS = [
    lambda self, x: (self.one(x), self.other(x)),
    lambda self, x: {"first": self.one(x), "second": self.other(x)},
    lambda self, pixels=None, labels=None, **more: [self.one(pixels), self.other(pixels), pixels],
    lambda self, inputs, extra=1: Output(inputs.sum(), self.other(inputs), self.one(inputs)),
]


@pytest.mark.parametrize("forward", FORWARDS)
def test_the_models_may_take_and_return_things_in_their_own_ways(forward):
    def own(self, image, labels=None):
        return {"first": self.one(image), "second": self.other(image)}

    checkpoint = stepped(two_heads(own), image=BATCH, labels=torch.zeros(2))
    checkpoint.save("run")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        polyopt_torch.resume(polyopt.load("run"), two_heads(forward))
