"""Refusals are met, their advice is read from the message, and it is followed to the letter."""

import ast
import inspect
import re
import shlex

import numpy as np
import pytest
import torch
import typer.main
from torch import nn

import polyopt
import polyopt_torch
from command_line import invoke
from polyopt import CheckpointError, MigrationWarning, advice
from polyopt.adapter import ResumeOptions
from polyopt.cli.commands import app
from polyopt.frameworks.files import write
from polyopt.frameworks.load_options import LoadOptions

pytestmark = pytest.mark.usefixtures("in_a_new_folder")
COMMANDS = typer.main.get_command(app).commands
# A keyword with its value, and the function that takes it if that is not the refusing one.
KEYWORD = re.compile(
    r"(?P<other>polyopt\.load\(\.\.\., )?(?<![\w'])(?P<name>[a-z_]+)="
    r"(?P<value>\{[^{}]*\}|\[[^]]*\]|'[^']*'|True|\d+|[A-Z]+|(?=[ .,)]))"
)
OPTION = re.compile(r"(?<!\S)--(?P<name>[a-z-]+)(?: (?P<value>'[^']*'\S*|[\w.=*-]*\w))?")


def model(**more):
    layers = {"table": nn.Embedding(6, 4), "mix": nn.Linear(4, 4), "head": nn.Linear(4, 3)}
    return nn.ModuleDict(layers | more)


def stepped(network, cls=torch.optim.AdamW, params=None):
    optimizer = cls(params or network.parameters())
    for param in network.parameters():
        param.grad = torch.ones_like(param)
    optimizer.step()
    return optimizer


def save(network=None, optimizer=None, **more):
    network = network or model()
    parts = {
        "model": network.state_dict(),
        "optimizer": (optimizer or stepped(network)).state_dict(),
    }
    torch.save(parts | more, "run.pt")
    return parts


# Each of these writes run.pt. It returns the arguments of `convert`, and what only the user knows.


def layers_unknown():
    save()
    return {"to": "paddle"}, {}


def layers_unknown_under_new_names():
    save()
    return {"to": "mindspore", "rename": {"table": "words"}}, {}


def template_without_layer_types():
    save()
    fresh = {
        k: np.zeros(x.shape[::-1] if "head" in k else x.shape, "f")
        for k, x in model().state_dict().items()
    }
    write("paddle", "fresh.pdparams", fresh, None, None)
    return {"to": "paddle", "template": "fresh.pdparams"}, {}


def only_weights():
    torch.save(model().state_dict(), "run.pt")
    return {"to": "torch"}, {}


def unknown_key_and_missing_setting():
    parts = save()
    (group,) = parts["optimizer"]["param_groups"]
    group["mode"] = 1
    del group["amsgrad"]
    torch.save(parts, "run.pt")
    return {"to": "torch"}, {}


def two_sets_of_weights():
    save(teacher=model().state_dict())
    return {"to": "torch"}, {"model_key": "model"}


def lost_schedule():
    network = model()
    optimizer = stepped(network)
    torch.optim.lr_scheduler.StepLR(optimizer, 1).step()
    save(network, optimizer)
    return {"to": "torch"}, {}


def factored_rule_on_packed_attention():
    network = nn.MultiheadAttention(4, 2)
    save(network, stepped(network, torch.optim.Adafactor))
    return {"to": "paddle"}, {}


def buffer_that_the_target_lacks():
    network = model()
    network.register_buffer("positions", torch.arange(4))
    save(network)
    torch.save(model().state_dict(), "fresh.pt")
    return {"to": "torch", "template": "fresh.pt"}, {"skip": "positions"}


def layers_that_only_their_order_pairs():
    networks = [nn.ModuleDict({f"fc{at + x}": nn.Linear(4, 4) for at in range(3)}) for x in (1, 0)]
    save(networks[0])
    torch.save(networks[1].state_dict(), "fresh.pt")
    return {"to": "torch", "template": "fresh.pt"}, {}


def earlier_result():
    save()
    polyopt.convert(polyopt.load("run.pt"), "torch", "out")
    return {"to": "torch"}, {}


def other_update():
    network = model()
    save(network, stepped(network))
    given = {"to": "mindspore", "target_optimizer": "mindspore.AdamWeightDecay"}
    return given, {}


CASES = [
    layers_unknown,
    layers_unknown_under_new_names,
    template_without_layer_types,
    only_weights,
    unknown_key_and_missing_setting,
    two_sets_of_weights,
    lost_schedule,
    factored_rule_on_packed_attention,
    buffer_that_the_target_lacks,
    layers_that_only_their_order_pairs,
    earlier_result,
    other_update,
]


def follow(attempt, read):
    """Apply what `read` finds in each refusal, until `attempt` returns none."""
    seen = []
    while message := attempt():
        assert message not in seen, "The advice was followed, and changed nothing."
        seen.append(message)
        assert read(message), f"Nothing can be followed in: {message}"
    assert seen, "Nothing was refused."


def follow_in_python(calls, known):
    """`calls` has each function with the keywords that it takes. It gets the last one's result."""
    given, failed = [{} for _ in calls], [0]

    def attempt():
        result = None
        for failed[0], (call, _) in enumerate(calls):
            try:
                result = call(result, **given[failed[0]])
            except CheckpointError as refusal:
                return str(refusal)
        return None

    def read(message):
        assert "--" not in message
        applied = False
        for found in KEYWORD.finditer(message):
            name, at = found["name"], 0 if found["other"] else failed[0]
            assert name in calls[at][1], f"{name} is not taken: {message}"
            try:
                value = ast.literal_eval(found["value"])
            except (SyntaxError, ValueError):
                value = known.get(name)
            # Of alternatives, the first that the user can fill in is taken.
            if value not in (None, {...}, [...]) and not (applied and name == "approximate"):
                own = given[at].get(name)
                given[at][name] = own | value if isinstance(own, dict) else value
                applied = True
        return applied

    follow(attempt, read)


@pytest.mark.parametrize("via_own_file", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_a_python_caller_gets_through(case, via_own_file):
    arguments, known = case()

    def convert(checkpoint, **options):
        if via_own_file:  # It has no files to read again, like the result of `export`.
            checkpoint.save("run.safetensors")
            checkpoint = polyopt.load("run.safetensors")
        polyopt.convert(checkpoint, output="out", **arguments | options)

    load = lambda _, **options: polyopt.load("run.pt", **options)  # noqa: E731
    takes = LoadOptions.__annotations__, inspect.signature(polyopt.convert).parameters
    follow_in_python(list(zip((load, convert), takes, strict=True)), known)


@pytest.mark.parametrize("case", CASES)
def test_a_user_of_the_command_gets_through(case):
    arguments, known = case()
    words = ["convert", "run.pt", "-o", "out"]
    for name, value in arguments.items():
        value = "=".join(*value.items()) if isinstance(value, dict) else value
        words += [f"--{name.replace('_', '-')}", value]
    options = {name: each for each in COMMANDS["convert"].params for name in each.opts}

    def read(message):
        before = len(words)
        for found in OPTION.finditer(message):
            name, value = f"--{found['name']}", found["value"] or ""
            stated = known.get(found["name"].replace("-", "_"))
            if options[name].is_flag:
                words.extend([name] if len(words) == before else [])
            elif stated:
                words.extend([name, stated])
            elif name == "--without" or (re.search("[='.]", value) and not value.isupper()):
                words.extend([name, *shlex.split(value.rstrip(".,"))])
        return len(words) > before

    def attempt():
        result = invoke(*words)
        assert result.exit_code in (0, 2), result.output
        return result.exit_code and result.stderr

    follow(attempt, read)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(4))


def square_of_a_paddle_file():
    """The file does not tell that the matrix is a Linear's, and so stored as (in, out)."""
    network = nn.Sequential(nn.Linear(4, 4))
    checkpoint = polyopt_torch.export(network, stepped(network))
    checkpoint.framework, checkpoint.provenance = "paddle", None
    checkpoint.tensors["0.weight"] = polyopt.checkpoint.info.TensorInfo("parameter", "unknown")
    return checkpoint, nn.Sequential(nn.Linear(4, 4)), {}


def square_outside_a_linear():
    network = nn.Sequential(nn.Linear(4, 4, bias=False))
    checkpoint = polyopt_torch.export(network, stepped(network), transposed={"0.weight": True})
    checkpoint.framework = "paddle"
    return checkpoint, nn.Sequential(Mixer()), {}


def buffer_that_the_model_lacks():
    _, known = buffer_that_the_target_lacks()
    return polyopt.load("run.pt"), model(), known


def rule_that_a_join_changes():
    arguments, _ = factored_rule_on_packed_attention()
    polyopt.convert(polyopt.load("run.pt"), output="out", approximate=True, **arguments)
    checkpoint = polyopt.load("out")
    checkpoint.provenance = None
    return checkpoint, nn.MultiheadAttention(4, 2), {}


def pending_gradients():
    checkpoint = polyopt_torch.export(network := model(), stepped(network))
    checkpoint.omissions = (polyopt.checkpoint.findings.Omission("pending_gradients", "Some."),)
    return checkpoint, model(), {}


@pytest.mark.filterwarnings("ignore::polyopt.MigrationWarning")
@pytest.mark.parametrize("restores", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        square_of_a_paddle_file,
        square_outside_a_linear,
        buffer_that_the_model_lacks,
        rule_that_a_join_changes,
        pending_gradients,
    ],
)
def test_a_live_model_gets_through(case, restores):
    checkpoint, network, known = case()

    def call(_, **options):
        if restores:
            optimizer = getattr(torch.optim, checkpoint.groups[0].rule["name"])(
                network.parameters()
            )
            polyopt_torch.restore(checkpoint, network, optimizer, **options)
        else:
            polyopt_torch.resume(checkpoint, network, **options)

    follow_in_python([(call, ResumeOptions.__annotations__)], known)
    if case is square_of_a_paddle_file:
        assert np.array_equal(network[0].weight.detach().T, checkpoint.weights["0.weight"])


def test_convert_takes_the_schedule_of_an_exported_run():
    optimizer = stepped(network := model())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: 1 - at / 10)
    optimizer.step()
    scheduler.step()
    checkpoint = polyopt_torch.export(network, optimizer, scheduler=scheduler)
    with pytest.raises(CheckpointError, match=r"but the run had 0\.0009"):
        polyopt.convert(checkpoint, "torch", "out", schedule="Linear(length=20)")
    report = polyopt.convert(checkpoint, "torch", "out", schedule="Linear(length=10)")
    assert report["target"]["groups"][0]["schedule"]["name"] == "Linear"
    assert checkpoint.groups[0].schedule is None


def test_an_option_of_load_is_advised_with_its_function():
    parts = save()
    torch.save({**parts["model"], "best": torch.ones(1), "optimizer": parts["optimizer"]}, "run.pt")
    with pytest.warns(MigrationWarning) as said:
        polyopt_torch.resume(polyopt.load("run.pt"), model())
    assert "name it with polyopt.load(..., frozen=)" in " ".join(str(x.message) for x in said)


def test_options_that_would_not_reach_the_file_are_not_advised():
    save()
    torch.save({"one": model().state_dict(), "other": model().state_dict()}, "two.pt")
    for words in ("convert run.pt --to torch -o out --template two.pt", "diff two.pt run.pt"):
        message = invoke(*words.split()).stderr
        assert "'one', 'other'" in message
        assert "--model-key" not in message


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("Pass --rename 'a.*=b.*' --rename '0'='1'.", "Pass rename={'a.*': 'b.*', '0': '1'}."),
        ("As in --set betas=(0.9, 0.99), or", "As in set={'betas': (0.9, 0.99)}, or"),
        ("Try --group '*.bias:lr=0.1'.", "Try group={'*.bias': {'lr': 0.1}}."),
        ("--step takes a count.", "step= takes a count."),
        ("The run's '--force' isn't \"a's --to b\".", "The run's '--force' isn't \"a's --to b\"."),
    ],
)
def test_wording(written, expected):
    assert str(CheckpointError(written)) == expected


def test_every_flag_is_known_as_one():
    flags = {each.name for each in COMMANDS["convert"].params if getattr(each, "is_flag", False)}
    assert flags - {"as_json"} <= advice.FLAGS
