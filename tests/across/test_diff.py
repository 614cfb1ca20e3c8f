"""`diff` on real pairs of frameworks: the right first cause for each fault, and no false alarm."""

import itertools

import numpy as np
import pytest
from ported_runs import STEPS, run, start

import polyopt
from command_line import diff
from polyopt.testing import assert_same_run

DECAY = {"weight_decay": 0.1}
TORCH, PADDLE = ("torch", "AdamW", DECAY, {}), ("paddle", "AdamW", DECAY, {})
OURS = ("mindspore", None, {}, {"rule": polyopt.AdamW(weight_decay=0.1), "decays_all": True})
MOMENTUM = {"momentum": 0.9}


def but(side, options=(), **job):
    return *side[:2], side[2] | dict(options), side[3] | job


@pytest.fixture(scope="module")
def record(workers, tmp_path_factory):
    made = {}

    def record(side):
        framework, name, options, job = side
        if (key := repr(side)) not in made:
            made[key] = tmp_path_factory.mktemp("record")
            workers[framework].call(run, framework, made[key], name, options, **job)
        return made[key]

    return record


START, LATE = start(), {"position": lambda step: max(step - 1, 0)}
SWAPPED = [0, 1, 2, 4, 3, *range(5, STEPS)]
EPS = {"eps": 1e-5}
# The two runs, the first cause's kind, step and stage, and some of its words.
PLANTED = {
    "weight": (
        TORCH,
        but(PADDLE, weights={"5.bias": START["5.bias"] * 1.01}),
        "weights",
        1,
        "start",
        "",
    ),
    "square": (
        TORCH,
        but(PADDLE, weights={"2.weight": START["2.weight"].T}),
        "transposed",
        1,
        "start",
        "",
    ),
    "exchange": (
        TORCH,
        but(PADDLE, weights={"0.bias": START["2.bias"], "2.bias": START["0.bias"]}),
        "exchanged",
        1,
        "start",
        "'0.bias' is B's '2.bias'",
    ),
    "sum": (TORCH, but(PADDLE, scale=40), "scale", 1, "gradient", "B's gradients are 40 times"),
    "order": (TORCH, but(PADDLE, order=SWAPPED), "batch", 4, "gradient", "step 4 is B's at step 5"),
    "loop clips": (
        but(TORCH, clip=0.5),
        PADDLE,
        "clipping",
        1,
        "gradient",
        "A clips all gradients by one norm to 0.5. B does not",
    ),
    "groups clip": (
        but(TORCH, clip=0.5),
        but(PADDLE, {"clip": 0.5}),
        "clipping",
        1,
        "gradient",
        "B clips each group",
    ),
    "optimizer clips": (
        but(TORCH, decays_all=True),
        but(OURS, {"max_grad_norm": 0.5}),
        "clipping",
        1,
        "update",
        "B clips all",
    ),
    "late": (
        TORCH,
        but(PADDLE, **LATE),
        "schedule_shift",
        2,
        "update",
        "B's schedule is one step behind",
    ),
    "by epoch": (
        but(TORCH, decays_all=True, position=lambda step: step // 4),
        OURS,
        "schedule_unit",
        2,
        "update",
        "A's schedule moves once in 4 steps",
    ),
    "decayed biases": (
        TORCH,
        OURS,
        "weight_decay",
        1,
        "update",
        "biases and norms differs: 0.0 in A, 0.1 in B",
    ),
    "coupled": (
        ("torch", "Adam", DECAY, {}),
        PADDLE,
        "decoupled_weight_decay",
        1,
        "update",
        "in B, but not in A",
    ),
    "epsilon": (
        TORCH,
        but(PADDLE, {"epsilon": 1e-6}),
        "eps",
        1,
        "update",
        "paddle.AdamW epsilon=1e-08",
    ),
    "epsilon's place": (
        ("torch", "Adam", EPS, {}),
        ("mindspore", "Adam", EPS, {}),
        "eps_before_correction",
        1,
        "update",
        "polyopt_mindspore.Optimizer",
    ),
    "uncorrected": (
        but(TORCH, {"eps": 1e-6}),
        ("mindspore", "AdamWeightDecay", DECAY, {}),
        "bias_correction",
        1,
        "update",
        "in A, but not in B",
    ),
    "betas": (TORCH, but(PADDLE, {"beta2": 0.98}), "betas", 2, "update", "beta2=0.999"),
    "frozen": (TORCH, but(PADDLE, frozen=["0.weight", "0.bias"]), "frozen", 1, "gradient", "B has"),
    "fresh state": (
        but(TORCH, earlier=4),
        but(PADDLE, earlier=4, forgets=True),
        "state",
        1,
        "start",
        "B starts with fresh",
    ),
    "skip": (PADDLE, but(TORCH, skip=5), "skipped_step", 6, "gradient", "B ran a batch"),
    "fused skip": (
        PADDLE,
        but(TORCH, {"fused": True}, skip=5),
        "skipped_step",
        6,
        "gradient",
        "B ran a batch",
    ),
    "own skip": (
        but(OURS, skip=2),
        but(TORCH, decays_all=True),
        "skipped_step",
        3,
        "gradient",
        "A ran a batch",
    ),
    "bfloat16": (PADDLE, but(TORCH, bfloat16=True), "precision", 1, "update", "B keeps bfloat16"),
    "activation": (
        TORCH,
        but(PADDLE, relu=True),
        "activation",
        1,
        "forward",
        "A applies tanh, and B ReLU",
    ),
    "clamp": (TORCH, but(PADDLE, clamp=True), "outside", 2, "update", "B's weights"),
    "algorithm": (TORCH, ("paddle", "Momentum", MOMENTUM, {}), "rule", 1, "update", ""),
    "unknown epsilon": (
        PADDLE,
        but(TORCH, EPS, unknown=True),
        "eps",
        1,
        "update",
        "1e-08 in A, 1e-05 in B",
    ),
    "unknown betas": (
        but(PADDLE, {"beta1": 0.8}, unknown=True),
        TORCH,
        "betas",
        2,
        "update",
        "(0.8, 0.999) in A",
    ),
    "unknown, fresh": (
        but(PADDLE, earlier=4),
        but(TORCH, earlier=4, forgets=True, unknown=True),
        "state",
        1,
        "start",
        "as if",
    ),
    "unknown, odd": (
        PADDLE,
        but(TORCH, {"eps": 3.7e-4}, unknown=True),
        "unknown",
        1,
        "update",
        "cannot tell",
    ),
    "both unknown": (
        but(PADDLE, unknown=True),
        but(TORCH, {"eps": 1e-3}, unknown=True),
        "unknown",
        1,
        "update",
        "cannot tell",
    ),
}


@pytest.mark.parametrize("case", PLANTED)
def test_the_first_cause_is_the_planted_one(record, case):
    first, second, *expected, words = PLANTED[case]
    found = diff(record(first), record(second))
    assert found["verdict"] == "different"
    (cause,) = found["causes"][: 1 if "skip" in case else None]  # A schedule goes on during a skip.
    assert [cause["kind"], found["step"], found["stage"]] == expected
    assert words in f"{cause['cause']} {cause['fix']}"
    assert found["tensors"]


def test_only_the_tensors_at_fault_are_named(record):
    def tensors(case):
        return diff(*map(record, PLANTED[case][:2]))["tensors"]

    assert tensors("square") == ["2.weight"]
    assert tensors("frozen") == ["0.weight", "0.bias"]
    assert tensors("decayed biases") == ["0.bias", "2.bias", "3.weight", "3.bias", "5.bias"]


@pytest.mark.parametrize(
    ("second", "kinds"),
    [
        (but(PADDLE, {"epsilon": 1e-5}, scale=40), ["scale", "eps"]),
        (
            but(PADDLE, {"beta1": 0.8}, weights={"2.weight": START["2.weight"].T}),
            ["transposed", "betas"],
        ),
        (but(PADDLE, order=SWAPPED, **LATE), ["schedule_shift", "batch"]),
        (but(PADDLE, {"beta2": 0.9}, decays_all=True), ["weight_decay", "betas"]),
        (but(PADDLE, scale=40, frozen=["5.bias"]), ["frozen", "scale"]),
        (but(PADDLE, {"clip": 0.5}, **LATE), ["clipping", "schedule_shift"]),
    ],
    ids=lambda each: "+".join(each) if isinstance(each, list) else "",
)
def test_two_at_once(record, second, kinds):
    assert [x["kind"] for x in diff(record(TORCH), record(second))["causes"]] == kinds


ALL = {"decays_all": True}
SGD = [
    (x, y, MOMENTUM, {})
    for x, y in (("torch", "SGD"), ("paddle", "Momentum"), ("mindspore", "Momentum"))
]
LION = [(each, None, {}, {"rule": polyopt.Lion()}) for each in ("torch", "mindspore")]
LAMB = [(each, None, {}, {"rule": polyopt.Lamb()}) for each in ("torch", "paddle")]
CORRECT = [
    *((but(TORCH, seed=n, relu=True), but(PADDLE, seed=n, relu=True)) for n in range(6)),
    *((but(TORCH, seed=n, relu=True, **ALL), but(OURS, seed=n, relu=True)) for n in (6, 7)),
    *itertools.combinations(SGD, 2),
    LION,
    LAMB,
    (but(TORCH, clip=0.5, **ALL), but(OURS, {"max_grad_norm": 0.5})),
    (but(TORCH, clip=0.5, **ALL), but(OURS, clip=0.5)),
    (but(TORCH, clip=-0.5), but(PADDLE, {"clip": 0.5})),
    (but(TORCH, drop_in=True), but(PADDLE, drop_in=True)),
    (but(TORCH, earlier=4), but(PADDLE, earlier=4)),
    (but(TORCH, frozen=["0.weight"]), but(PADDLE, frozen=["0.weight"])),
    (but(TORCH, clamp=True), but(PADDLE, clamp=True)),
    (but(TORCH, unknown=True), PADDLE),
    (but(TORCH, unknown=True), but(PADDLE, unknown=True)),
    (SGD[0], but(SGD[2], unknown=True)),
    (but(TORCH, skip=5), but(TORCH, {"fused": True}, skip=5)),
]


@pytest.mark.parametrize("pair", CORRECT, ids=range(len(CORRECT)))
def test_a_correct_pair_raises_no_alarm(record, pair):
    assert_same_run(*map(record, pair))


@pytest.mark.parametrize("side", [TORCH, PADDLE, OURS, SGD[2]], ids=lambda side: side[0])
def test_recording_changes_no_bit(workers, tmp_path, side):
    framework, name, options, job = side
    np.testing.assert_equal(
        *(
            workers[framework].call(run, framework, x, name, options, **job)
            for x in (None, tmp_path)
        )
    )
