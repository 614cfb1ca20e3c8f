"""`compare` names the right causes for every pair of namesakes."""

import itertools

import pytest

from command_line import invoke
from polyopt.frameworks.catalogue import CLASSES, namesakes
from polyopt.testing.comparison import compare

PAIRS = [
    pair for pair in itertools.combinations(CLASSES.values(), 2) if pair[1] in namesakes(pair[0])
]
# How each class departs from torch's namesake at its defaults, from the frameworks' formulas.
EARLY_EPS, INSIDE = {"eps_before_correction": True}, {"eps_inside_root": True}
RELATIVE = {"eps": 1e-30, "eps_added_to_squares": True}
DEPARTURES = {
    "mindspore.Adam": EARLY_EPS,
    "mindspore.experimental.Adam": EARLY_EPS,
    "mindspore.AdamWeightDecay": {"bias_correction": False, "eps": 1e-6, "weight_decay": 0},
    "paddle.Adamax": {"eps_added_to": "norm"},
    "mindspore.AdaMax": {"eps_added_to": "divisor"},
    "paddle.Adagrad": {"eps": 1e-6},
    "mindspore.Adagrad": INSIDE | {"eps": 1e-8, "initial_accumulator_value": 0.1},
    "paddle.Adadelta": {"rho": 0.95},
    "paddle.RMSProp": INSIDE | {"alpha": 0.95, "eps": 1e-6},
    "mindspore.RMSProp": INSIDE | {"alpha": 0.9, "eps": 1e-10, "initial_accumulator_value": 1},
    "paddle.Rprop": {"step_sizes": 1e-5},
    "torch.transformers.Adafactor": RELATIVE,
    "mindspore.AdaFactor": RELATIVE | {"beta1": 0.9},
}
VERDICTS = {"paddle.ASGD": "unrelated algorithm", "mindspore.Lamb": "no native kernel"}
VERDICTS |= {name: "no native kernel" for name in CLASSES if ".mint." in name}


def compared(workers, first, second, **settings):
    natives = [CLASSES[str(first)], CLASSES[str(second)]]
    return compare(natives, settings, [{}, {}], 50, [workers[each.framework] for each in natives])


@pytest.mark.parametrize(("first", "second"), PAIRS, ids=str)
@pytest.mark.slow(keep=11)
def test_the_causes_of_each_pair(workers, first, second):
    result = compared(workers, first, second, lr=0.01)
    one, other = (DEPARTURES.get(str(each), {}) for each in (first, second))
    expected = {option for option in one | other if one.get(option) != other.get(option)}
    if verdict := VERDICTS.get(str(first)) or VERDICTS.get(str(second)):
        assert result["verdict"] == verdict
    else:
        assert {each["option"] for each in result["causes"]} == expected
        assert result["verdict"] == ("different" if expected else "equivalent")
        assert (result["drift"] > 2e-5) == bool(expected)
    assert result["drift_with_constructor"] < 2e-5


def test_a_difference_that_needs_momentum_and_a_changing_lr(workers):
    result = compared(
        workers, "torch.RMSprop", "paddle.RMSProp", lr=0.01, momentum=0.9, rho=0.9, eps=1e-6
    )
    assert {each["option"] for each in result["causes"]} == {"lr_in_momentum", "eps_inside_root"}


def test_a_native_bug_is_distinguished_from_a_formula(workers):
    result = compared(workers, "paddle.Momentum", "mindspore.Momentum", use_nesterov=True)
    assert (result["verdict"], result["causes"]) == ("native bug", [])
    assert "esterov" in " ".join(result["bugs"]["mindspore.Momentum"])
    assert result["drift_with_constructor"] < 2e-5


def test_the_command(tmp_path):
    def run(*arguments):
        return invoke("compare", *arguments)

    result = run(
        "torch.RMSprop", "paddle.RMSProp", "--set", "lr=1e-3", "--plot", tmp_path / "drift.png"
    )
    assert result.exit_code == 1
    assert "epsilon is inside the square root" in result.stdout
    assert "the default decay differs" in result.stdout
    assert result.stdout.splitlines()[-1].strip().startswith("polyopt_paddle.Optimizer(")
    assert (tmp_path / "drift.png").read_bytes().startswith(b"\x89PNG")
    assert run("torch.AdamW", "paddle.AdamW", "--set", "betas=(0.8,0.9)").exit_code == 0
    assert run("torch.AdamW", "paddle.AdamW", "--set", "momentum=1").exit_code == 2
