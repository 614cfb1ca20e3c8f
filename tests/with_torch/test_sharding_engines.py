"""Under the real sharding engines, on CPU processes, every rule gives the result of one process."""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys

import engine_ranks
import pytest
from engine_optimizers import OPTIMIZERS
from two_ranks import HAS_FSDP2

pytestmark = pytest.mark.integration

ON_FOUR_RANKS = ("HSDP", "rows and columns", "tensor parallel")
IN_TRAINERS = ("Accelerate", "Trainer")
EVERY_RULE = list(OPTIMIZERS)
# One for each way in which pieces are stepped, and for each sum over the model.
SOME_RULES = ["SOAP", "Lamb", "int8", "clipped Prodigy"]
OVER_STAGES = ["clipped Muon", "clipped Prodigy", "largest rows"]
CASES = {
    "ZeRO 1": ["clipped Muon", "schedule-free"],
    "ZeRO 2": EVERY_RULE,
    "ZeRO 3": EVERY_RULE,
    "ZeRO 1 in bfloat16": SOME_RULES,
    "ZeRO 2 offloaded": SOME_RULES,
    "ZeRO 3 offloaded": SOME_RULES,
    "ZeRO 2 evaluated first": ["Lamb"],
    "Accelerate": ["clipped Muon"],
    "Trainer": ["int8 Muon", "Prodigy"],
    "FSDP1": EVERY_RULE,
    "unsharded FSDP1": ["clipped Muon", "Lamb"],
    "FSDP1 thawed": ["Lamb", "Muon"],
    "FSDP1 flat": SOME_RULES,
    "FSDP2": EVERY_RULE,
    "FSDP2 in bfloat16": ["Muon", "int8", "int8 drop-in", "masters drop-in"],
    "FSDP2 offloaded": ["SOAP", "Adafactor drop-in"],
    "columns": [*SOME_RULES, "Adafactor drop-in", "int8 foreach"],
    "columns in bfloat16": ["int8 Muon", "bfloat16 state", "bfloat16 state foreach"],
    "ZeroRedundancyOptimizer": [*OVER_STAGES, "masters drop-in", "Lamb class"],
    "pipelining": OVER_STAGES,
    "by hand": OVER_STAGES,
    "HSDP": ["clipped Muon", "int8", "cautious"],
    "rows and columns": ["SOAP", "cautious", "Adafactor drop-in", "rows"],
    "tensor parallel": ["int8 Muon", "Adafactor drop-in", "clipped Prodigy"],
}
QUICK = [
    ("ZeRO 1", "clipped Muon"),
    ("ZeRO 2", "int8"),
    ("ZeRO 2", "clipped Prodigy"),
    ("ZeRO 2", "from blocks"),
    ("ZeRO 2", "split NorMuon"),
    ("ZeRO 2", "logged AdamW drop-in"),
    ("FSDP2", "logged Prodigy"),
    ("ZeRO 3", "Lamb"),
    ("ZeRO 3", "schedule-free"),
    ("FSDP1", "Muon"),
    ("FSDP2", "int8"),
    ("columns", "SOAP"),
    ("ZeroRedundancyOptimizer", "clipped Prodigy"),
    ("pipelining", "clipped Muon"),
    ("pipelining", "stages apart"),
    ("by hand", "clipped Prodigy"),
    ("HSDP", "clipped Muon"),
    ("tensor parallel", "int8 Muon"),
]


def marks(engine, name):
    found = [] if (engine, name) in QUICK else [pytest.mark.slow]
    if engine.startswith(("ZeRO", *IN_TRAINERS)):
        lacking = importlib.util.find_spec("deepspeed") is None
        found.append(pytest.mark.skipif(lacking, reason="needs DeepSpeed, of the dev extra"))
    elif engine.startswith(("FSDP2", "HSDP", "tensor")):
        found.append(pytest.mark.skipif(not HAS_FSDP2, reason="FSDP2 needs a GPU in this torch"))
    return found


def run_ranks(count, cases, folder):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "DS_ACCELERATOR": "cpu",
        "WORLD_SIZE": str(count),
    }
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in map(str, range(count)):
            arguments = [rank, str(count), folder, json.dumps(cases)]
            own = environment | {"RANK": rank, "LOCAL_RANK": rank}
            own["PYTHONHASHSEED"] = str(3 * int(rank))  # Their sets have different orders.
            ranks.append(
                subprocess.Popen([sys.executable, engine_ranks.__file__, *arguments], env=own)
            )
            stack.callback(ranks[-1].kill)
        assert [process.wait(3600) for process in ranks] == [0] * count
    found = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(count)]
    return dict(zip(cases, zip(*found, strict=True), strict=True))


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """Each rank's outcome of each case that was selected. Starting the ranks takes longest."""
    items = [each for each in request.session.items if each.path == request.path]
    items = [x for x in items if not any(mark.args[0] for mark in x.iter_markers("skipif"))]
    cases = [(each.callspec.params["engine"], each.callspec.params["name"]) for each in items]
    cases.sort(key=lambda case: case[0] in IN_TRAINERS)  # They change the environment for good.
    found = {}
    for count in (2, 4):
        if own := [case for case in cases if (case[0] in ON_FOUR_RANKS) == (count == 4)]:
            found |= run_ranks(count, own, tmp_path_factory.mktemp("ranks"))
    return found


@pytest.mark.parametrize(
    ("engine", "name"),
    [pytest.param(x, name, marks=marks(x, name)) for x, names in CASES.items() for name in names],
)
def test_a_run_is_that_of_one_process_and_resumes_exactly(outcomes, engine, name):
    for found in outcomes[engine, name]:
        assert found["weights"] < 2e-5
        assert found["state"] < 2e-5
        # ZeroRedundancyOptimizer drops our entry, which has Prodigy's step size in float64.
        assert found["resumed"] < 2e-5 if engine.startswith("ZeroRed") else found["resumed"] == 0
        # There are 10 parameters. SOAP is given buckets that hold one or two.
        assert found["collectives"] <= (12 if name == "SOAP" or engine in ON_FOUR_RANKS else 6)
        if engine.startswith(("ZeRO", "FSDP", "HSDP")) and name != "largest rows":
            assert found["share"] < 0.75


@pytest.mark.parametrize(
    ("engine", "name"),
    [pytest.param("ZeRO 2", x, marks=marks("ZeRO 2", x)) for x in ("from float32", "from blocks")],
)
def test_flat_state_loads_into_an_optimizer_that_keeps_it_piece_by_piece(outcomes, engine, name):
    for found in outcomes[engine, name]:
        assert found["weights"] < 0.03  # That leaves room for int8's own error.
        assert found["share"] < 0.4


CHANGES = [
    ("columns", "shards out of int8"),
    ("FSDP1", "pieces into int8"),
    ("FSDP1", "momentum turned on"),
]


@pytest.mark.parametrize(("engine", "name"), [pytest.param(*x, marks=marks(*x)) for x in CHANGES])
def test_a_change_of_options_is_that_of_one_process(outcomes, engine, name):
    for found in outcomes[engine, name]:
        assert found["weights"] < 2e-5


LOGGED = {
    "ZeRO 1 in bfloat16": ["Lamb"],
    "ZeRO 2": ["AdamW drop-in", "Muon"],
    "ZeRO 3": ["AdamW drop-in", "Prodigy"],
    "FSDP1": ["AdamW drop-in", "Muon"],
    "FSDP2": ["Prodigy", "Muon"],
    "FSDP2 in bfloat16": ["int8"],
    "ZeroRedundancyOptimizer": ["Lamb"],
    "pipelining": ["Lamb", "Prodigy"],
    "HSDP": ["Muon"],
}
LOGGED_CASES = [(engine, f"logged {name}") for engine, names in LOGGED.items() for name in names]


@pytest.mark.parametrize(
    ("engine", "name"), [pytest.param(*x, marks=marks(*x)) for x in LOGGED_CASES]
)
def test_the_update_norm_and_the_step_size_are_those_of_one_process(outcomes, engine, name):
    for found in outcomes[engine, name]:
        own, alone = found["logs"]
        assert [norm > 0 for norm in own[::2]] == [False, True, False, True, False]
        assert own == pytest.approx(alone, rel=2e-5)
        assert found["weights"] < 2e-5


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "name"), [("ZeroRedundancyOptimizer", "int8 drop-in")])
def test_a_rank_that_numbers_its_own_parameters_only_draws_other_bits(outcomes, engine, name):
    for found in outcomes[engine, name]:
        assert found["weights"] < 0.03  # That leaves room for int8's own error.
        assert found["resumed"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "name"), [("ZeroRedundancyOptimizer", "muon_groups")])
def test_groups_that_were_divided_beforehand_are_stepped_as_by_one_process(outcomes, engine, name):
    for found in outcomes[engine, name]:
        assert found["weights"] < 2e-5


CHAINS = [("ZeRO 2", "chain in stage 2"), ("ZeRO 3", "chain in stage 3")]


@pytest.mark.parametrize(("engine", "name"), [pytest.param(*x, marks=marks(*x)) for x in CHAINS])
def test_an_optimizer_that_has_only_some_of_the_partitions_steps_them(outcomes, engine, name):
    for found in outcomes[engine, name]:
        assert found["weights"] < 2e-5


@pytest.mark.parametrize(
    ("engine", "name"),
    [pytest.param("FSDP1", x, marks=marks("FSDP1", x)) for x in ("cleared", "deleted")],
)
def test_the_state_of_pieces_is_freed_at_once(outcomes, engine, name):
    for found in outcomes[engine, name]:
        assert found["held"] > found["left"] == 0


REFUSALS = {
    ("ZeRO 3", "pieces out of int8"): "Restore its group's earlier settings",
    ("ZeRO 3", "clipped chain"): "Give DeepSpeed this optimizer itself",
    ("ZeRO 3", "measured chain"): "track_update_norm needs all the weights",
    ("pipelining", "stages apart"): "only some of this rank's pipeline stages",
    ("ZeRO 1", "pipeline"): "Set gradient_clipping in DeepSpeed's configuration",
    ("ZeRO 2", "replaced Adagrad"): "would replace this Adagrad",
    ("Accelerate", "replaced for offload"): "would replace this Lion",
    ("ZeroRedundancyOptimizer", "divided groups"): "Give it muon_groups(model)",
    ("FSDP1", "export"): "Save the engine's own checkpoint",
}


@pytest.mark.parametrize(("engine", "name"), [pytest.param(*x, marks=marks(*x)) for x in REFUSALS])
def test_what_cannot_be_right_is_refused_on_every_rank(outcomes, engine, name):
    for found in outcomes[engine, name]:
        assert REFUSALS[engine, name] in found["message"]
        assert found["moved"] == 0
