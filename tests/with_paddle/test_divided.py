"""Under fleet's engines a step gives what one process would, or is refused before it writes."""

import json

import divided_guards_rank
import divided_rank
import pytest
from paddle_ranks import run_ranks
from paddle_runs import since

pytestmark = [pytest.mark.integration, since("3.3", "what lets these engines run on a CPU")]

ALL = list(divided_rank.OPTIMIZERS)
# Where tensors are whole, only sums over the model and the saving of state can go wrong.
SOME = [
    "AdamW drop-in",
    "clipped drop-in",
    "Lamb drop-in",
    "ClipGradByGlobalNorm",
    "clipped Muon",
    "SOAP",
    "Adafactor",
    "clipped Prodigy",
    "lonely Prodigy",
    "schedule-free",
    "int8",
    "half Lamb with masters",
    "half drop-in with masters",
]
MIXED = ["max_grad_norm", "clipped Muon", "Adafactor", "clipped Prodigy"]


def check(cases, folder, count=2, refused={}):  # noqa: B006
    """`refused` has a word that each refusal must say, by the optimizer's name."""
    printed = run_ranks(divided_rank, [json.dumps(cases)] * count, folder, timeout=900)
    by_rank = [json.loads(each.splitlines()[-1]) for each in printed]
    for engine, name in [(key, x) for key, names in cases.items() for x in names]:
        outcomes = [each[engine][name] for each in by_rank]
        word = name if name == "ClipGradByGlobalNorm" and engine != "data" else refused.get(name)
        for outcome in outcomes:
            context = engine, name, outcome
            assert isinstance(outcome, str) == bool(word), context
            if word:
                assert word in outcome, context
                continue
            assert outcome["resumes"], context
            assert outcome.get("resumes from flex", "fusion" in engine), context
            # A stage numbers its own parameters, and so draws other random bits than one process.
            if not (name == "int8" and ("pipeline" in engine or engine == "by hand")):
                assert outcome["weights"] < 2e-5, context
                assert outcome["update norm"] < 2e-5, context
                assert outcome.get("state", 0.0) < 2e-5, context
        if "pipeline" in engine and "tensor" not in engine and not word:
            assert len({each["tied"] for each in outcomes}) == 1, (engine, name)


def test_whole_tensors_slices_and_flat_ranges(tmp_path):
    cases = {"V1": ["clipped Prodigy"], "tensor": ["clipped Muon"], "V2": ["clipped Muon"]}
    check(cases, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "names"),
    [
        ("data", ["ClipGradByGlobalNorm", "grad_clip", "clipped Prodigy"]),
        ("V1", [*SOME, "grad_clip", "Muon class"]),
        ("fusion", SOME),
        ("stage 2", SOME),
        ("pipeline", SOME),
        ("by hand", [name for name in SOME if "drop-in" not in name and "lonely" not in name]),
        ("tensor", ALL),
        ("V2", ALL),
        ("stage 3", ALL),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_engine_steps_as_one_process_and_resumes_exactly(tmp_path, engine, names):
    check({engine: names}, tmp_path)


@pytest.mark.slow
def test_two_ways_of_dividing_at_once(tmp_path):
    engines = "tensor+V1", "tensor+pipeline", "pipeline+V1", "pipeline+V2"
    check(dict.fromkeys(engines, MIXED), tmp_path, count=4)


@pytest.mark.slow
def test_flat_ranges_of_slices_can_only_be_clipped(tmp_path):
    refused = dict.fromkeys(MIXED[1:], "split_param")
    check({"tensor+V2": MIXED}, tmp_path, count=4, refused=refused)


@pytest.mark.slow
def test_refusals_and_rare_paths(tmp_path):
    run_ranks(divided_guards_rank, [""] * 2, tmp_path, timeout=600)
