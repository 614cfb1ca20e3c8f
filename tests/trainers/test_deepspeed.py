"""Folders that the real DeepSpeed saves and loads, against runs that never moved."""

import importlib.util
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import zero_runs
from zero_runs import CASES, COMPILED, FIXTURES, LAST, SAVED, Network

import polyopt
import polyopt_torch
from command_line import diff, verify
from command_line import polyopt as command
from polyopt import CheckpointError

pytestmark = pytest.mark.integration

TOLERANCE = 2e-5  # of the distance moved
QUICK = ("stage 1", "stage 2", "stage 3", "bfloat16 3")
REFUSED = {"elastic": "elastic_checkpoint", "Adafactor": "Adafactor needs whole tensors"}
READ = [name for name in CASES if name not in (*REFUSED, "round robin")]
COMPACT = [(2, "int8"), (3, "int8"), (3, "bfloat16")]
# The stage at which each run goes on. With None, its own script and scheduler do.
MOVES = {"stage 1": None, "stage 2": 3, "stage 3": 1, "bfloat16 3": 2, "bfloat16 2": 3, "SGD": 1}
MOVES |= {"offload": 3, "default clipping": None, "no ZeRO": 2, "our AdamW": 3, "float16": 1}
MOVES |= {"cpu-adam": 2, "fused-adam": 3, "bfloat16 1": None}
UNIVERSAL = ("stage 2", "stage 3")
KEYS = {"exp_avg": 0, "momentum_buffer": 0, "exp_avg_sq": -1}  # the place among a rule's state


def cases(names):
    return [
        pytest.param(x, marks=() if x in (*QUICK, *COMPILED) else pytest.mark.slow) for x in names
    ]


def _move(name, root, ranks):
    source, folder = root / name, root / f"{name} on {ranks}"
    if MOVES[name] is None:
        return "resume_as_before", source, folder, name
    return "resume", source, folder, MOVES[name], "stages-1-2" if name == "SGD" else None


@pytest.fixture(scope="module")
def root(request, tmp_path_factory):
    """Each run's checkpoint is a folder here, beside a file of what the engine held."""
    if importlib.util.find_spec("deepspeed") is None:
        pytest.skip("needs DeepSpeed, which `make test` installs")
    root, quick = tmp_path_factory.mktemp("zero"), request.config.option.quick
    shutil.copytree(FIXTURES, root, dirs_exist_ok=True)
    names = QUICK if quick else CASES
    jobs = [("train", name, root / name) for name in names]
    jobs += [_move(name, root, 2) for name in MOVES if name in (*names, *COMPILED)]
    if not quick:
        jobs += [
            ("make_universal", root / x, root / f"universal {x}")
            for x in (*UNIVERSAL, "round robin")
        ]
        jobs += [("train_compact", *x, root / f"{x[1]} state {x[0]}") for x in COMPACT]
    zero_runs.launch(2, jobs)
    return root


@pytest.fixture(scope="module")
def on_one_rank(root):
    zero_runs.launch(1, [_move(name, root, 1) for name in MOVES])


def held(root, name):
    return torch.load(root / f"{name}.pt")


def gap(found, run):
    """Return the largest gap in a tensor, over the distance that it moved."""
    start, end = run["saved"]["masters"], run["last"]["masters"]
    return max(((found[k] - x).norm() / (x - start[k]).norm()).item() for k, x in end.items())


def assert_holds(checkpoint, expected):
    assert checkpoint.state.keys() == expected["masters"].keys()
    for name, state in checkpoint.state.items():
        master = checkpoint.weights[name] if state.master is None else state.master
        np.testing.assert_array_equal(master, expected["masters"][name], strict=True)
        for key, x in expected["state"][name].items():
            np.testing.assert_array_equal(list(state.arrays.values())[KEYS[key]], x, strict=True)
    assert checkpoint.tensors["words.weight"].aliases == ("head.weight",)
    for name in ("frozen.weight", "frozen.bias", "shift"):
        found, first = checkpoint.weights[name], Network().state_dict()[name].numpy()
        np.testing.assert_array_equal(found, first.astype(found.dtype))


@pytest.mark.parametrize("name", cases([*READ, *COMPILED]))
def test_a_folder_is_read_as_the_engine_held_it(root, name):
    checkpoint, run = polyopt.load(root / name), held(root, name)
    assert_holds(checkpoint, run["saved"])
    assert checkpoint.training.step == SAVED
    assert {each.step for each in checkpoint.state.values()} == {SAVED - run["skipped"]}
    assert checkpoint.weights["gain"].dtype.name == (
        name.split()[0] if "float" in name else "float32"
    )
    positions = checkpoint.schedule_position + np.arange(LAST - SAVED)
    lrs = [group.base_lr * group.schedule.factors(positions) for group in checkpoint.groups]
    np.testing.assert_allclose(np.transpose(lrs), run["lrs"], rtol=1e-12, atol=1e-17)
    assert checkpoint.groups[0].clipping.limits == (1.0 if name == "default clipping" else 0.3,)


def gone_on(checkpoint, **options):
    """Return the weights that torch alone comes to, by the printed code."""
    report = polyopt.convert(checkpoint, "torch", "moved", **options)
    variables = {"model": (model := Network(seed=1))}
    exec(report["code"], variables)
    for step in range(SAVED, LAST):
        model.zero_grad()
        model(step).backward()
        variables["optimizer"].step()
        variables["scheduler"].step()
    return model.state_dict()


@pytest.mark.parametrize("name", cases(x for x in [*READ, *COMPILED] if "float" not in x))
def test_a_run_goes_on_without_deepspeed(root, name):
    """DeepSpeed's Lion differs only where a gradient is zero, and here none is."""
    without = ["formula_term"] if name == "lion" else []
    assert gap(gone_on(polyopt.load(root / name), without=without), held(root, name)) < TOLERANCE


def assert_goes_on(root, name, ranks):
    run, found = held(root, name), held(root, f"{name} on {ranks}")
    assert gap(found["masters"], run) < TOLERANCE
    for tensor, state in run["last"]["state"].items():
        for key, x in state.items():
            assert (found["state"][tensor][key] - x).norm() < TOLERANCE * x.norm()
    later = polyopt.load(root / f"{name} on {ranks} later")
    assert later.schedule_position == LAST - run["skipped"]
    assert all(group.schedule for group in later.groups)


@pytest.mark.parametrize("name", cases(MOVES))
def test_the_engine_goes_on_at_another_stage(root, name):
    assert_goes_on(root, name, 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", MOVES)
def test_the_engine_goes_on_with_one_rank(root, on_one_rank, name):
    assert_goes_on(root, name, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", UNIVERSAL)
def test_what_deepspeeds_converter_made_is_read(root, name):
    assert_holds(polyopt.load(root / f"universal {name}"), held(root, name)["saved"])
    assert diff(root / name, root / f"universal {name}/moved")["verdict"] == "equivalent"


@pytest.mark.slow
def test_round_robin_gradients_reorder_the_partitions(root):
    """DeepSpeed's own converter and accessors overlook that."""
    assert diff(root / "stage 2", root / "round robin")["verdict"] == "equivalent"
    with pytest.raises(CheckpointError, match="round_robin_gradients"):
        polyopt.load(root / "universal round robin")


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "dtype"), COMPACT)
def test_compact_state_is_that_of_one_process(root, stage, dtype):
    folder = root / f"{dtype} state {stage}"
    found, expected = polyopt.load(folder), torch.load(f"{folder}.pt", weights_only=False)
    assert found.groups[0].precision == expected.groups[0].precision
    np.testing.assert_equal(found.weights, expected.weights)
    for name, state in expected.state.items():
        assert found.state[name].stream == state.stream
        for key, x in state.arrays.items():
            own = found.state[name].arrays[key]
            np.testing.assert_array_equal(
                getattr(own, "blocks", own), getattr(x, "blocks", x), strict=True
            )


@pytest.mark.slow
def test_the_loss_scale_is_carried(root):
    run, checkpoint = held(root, "float16"), polyopt.load(root / "float16")
    assert run["skipped"] > 0
    assert (checkpoint.scaler.scale, checkpoint.scaler.interval) == (run["scale"], 50)
    assert polyopt.load(root / "float16 on 2 later").scaler.scale == run["scale"]


@pytest.mark.slow
@pytest.mark.parametrize("name", REFUSED)
def test_other_kinds_of_run_are_refused_by_name(root, name):
    with pytest.raises(CheckpointError, match=REFUSED[name]):
        polyopt.load(root / name)
    assert len(polyopt.load(root / name, drop_optimizer=True).weights) == 11


@pytest.mark.parametrize("name", ["stage 2", "bfloat16 3"])
def test_the_commands(root, name):
    found = command("inspect", root / name / f"global_step{SAVED}", "--json")
    assert (found["optimizer"], found["step"], found["needs"]) == ("torch.AdamW", SAVED, None)
    for _ in range(2):
        command("convert", root / name, "--to", "deepspeed", "-o", "moved", "--force")
    assert_holds(polyopt.load("moved"), held(root, name)["saved"])
    assert diff(root / name, "moved")["verdict"] == "equivalent"
    assert diff(root / name, root / f"{name} on 2 later")["verdict"] != "equivalent"
    weights = polyopt.load(root / name, drop_optimizer=True).weights
    np.testing.assert_equal(weights, polyopt.load(root / name).weights)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["deepspeed", "torch", "polyopt"])
@pytest.mark.parametrize("name", ["stage 3", "bfloat16 2", "cpu-adam"])
def test_verify(root, name, target):
    command("convert", root / name, "--to", target, "-o", "moved")
    assert verify("moved")["verdict"] == "equivalent"


def optimizer_file(folder, rank):
    (found,) = Path(folder).glob(f"*/*_rank_{rank}_mp_rank_00_optim_states.pt")
    return found


def refusal(folder):
    message = command("convert", folder, "--to", "deepspeed", "-o", "out", status=2)
    assert not Path("out").exists()
    return message


@pytest.mark.parametrize("name", ["stage 2", "stage 3"])
def test_a_file_of_another_step_or_run_is_refused(root, name):
    later = root / {"stage 2": "stage 3", "stage 3": "stage 2"}[name]
    shutil.copytree(root / name, "run")
    own = optimizer_file("run", 1)
    shutil.copy(optimizer_file(f"{later} on 2 later", 1), own)
    assert "rank_1_mp_rank_00_optim_states.pt' does not belong" in refusal("run")
    shutil.copy(optimizer_file(later, 1), own)
    assert "of another stage" in refusal("run")


def test_ranks_that_agree_with_each_other_but_not_with_the_model_file(root):
    shutil.copytree(root / "stage 1", "run")
    for rank in range(2):
        shutil.copy(optimizer_file(root / "stage 1 on 2 later", rank), optimizer_file("run", rank))
    assert "different steps" in refusal("run")
    assert polyopt.load("run", mixed_steps=True).state["gain"].step == LAST


@pytest.mark.slow
def test_a_file_of_another_number_of_ranks_is_refused(root, on_one_rank):
    shutil.copytree(root / "stage 1", "run")
    shutil.copy(optimizer_file(root / "stage 1 on 1 later", 0), optimizer_file("run", 0))
    assert "one of 1 ranks, and they by 2" in refusal("run")


def _swap(tag):
    first, second = (optimizer_file(tag.parent, rank) for rank in range(2))
    first.rename(tag / "aside")
    second.rename(first)
    (tag / "aside").rename(second)


def _cut(path):
    path.write_bytes(path.read_bytes()[:-200])


RANK_1 = "zero_pp_rank_1_mp_rank_00"
DAMAGE = {
    "lacks that of rank 1": lambda tag: (tag / f"{RANK_1}_optim_states.pt").unlink(),
    "optim_states.pt' is cut short": lambda tag: _cut(tag / f"{RANK_1}_optim_states.pt"),
    "the run had 2 ranks": lambda tag: (tag / "zero_pp_rank_2_mp_rank_00_optim_states.pt").touch(),
    "that rank's too": lambda tag: (tag / f"bf16_{RANK_1}_optim_states.pt").touch(),
    "tensor or pipeline parallelism": lambda tag: (tag / "mp_rank_01_model_states.pt").touch(),
    "of pipeline parallelism": lambda tag: (tag / "layer_01-model_states.pt").touch(),
    "expert parallelism": lambda tag: (tag / "expp_rank_0_mp_rank_00_optim_states.pt").touch(),
    "NVMe": lambda tag: (tag / "offloaded_tensors").mkdir(),
    "no such folder": lambda tag: (tag.parent / "latest").write_text("global_step9"),
}


@pytest.mark.parametrize("run", ["fused-adam", "cpu-adam"])
@pytest.mark.parametrize("sign", DAMAGE)
def test_a_damaged_folder_is_refused(run, sign):
    DAMAGE[sign](Path(shutil.copytree(FIXTURES / run, "run"), f"global_step{SAVED}"))
    assert sign in refusal("run")


def test_swapped_ranks_and_a_missing_model_file_are_refused():
    _swap(Path(shutil.copytree(FIXTURES / "fused-adam", "two"), f"global_step{SAVED}"))
    assert "does not belong" in refusal("two")
    tag = Path(shutil.copytree(FIXTURES / "cpu-adam", "three"), f"global_step{SAVED}")
    (tag / f"{RANK_1}_model_states.pt").unlink()
    assert "the model files of 1 of the run's 2 ranks" in refusal("three")


@pytest.mark.parametrize("file", ["fp32.pt", "exp_avg.pt", "step.pt"])
def test_a_damaged_universal_folder_is_refused(file):
    polyopt.convert(polyopt.load(FIXTURES / "cpu-adam"), "deepspeed", "run")
    (path,) = Path("run").glob(f"*/zero/up.weight/{file}")
    _cut(path)
    assert f"{file}' is cut short" in refusal("run")
    path.unlink()
    assert f"lacks '{file}'" in refusal("run")


def edited(name, **entries):
    """Copy a fixture, with other entries in its model files."""
    for path in Path(shutil.copytree(FIXTURES / name, "run")).glob("*/*model_states.pt"):
        torch.save(torch.load(path) | entries, path)
    return "run"


def test_a_configuration_that_was_given_as_a_path_is_asked_for():
    folder = edited("cpu-adam", ds_config="configs/zero3.json")
    assert "Name its file too ('configs/zero3.json')" in refusal(folder)
    Path("zero3.json").write_text(json.dumps({"gradient_clipping": 0.3, "train_batch_size": 32}))
    checkpoint = polyopt.load(folder, "zero3.json", set={"adam_w_mode": False})
    assert (checkpoint.groups[0].clipping.limits, checkpoint.training.batch_size) == ((0.3,), 16)
    assert not checkpoint.groups[0].rule["options"]["decoupled_weight_decay"]
    settings = command("inspect", folder, "zero3.json", "--json")["settings"]
    assert {"name": "adam_w_mode", "value": True, "origin": "assumed"} in settings


def test_an_older_release_did_not_clip_by_default():
    folder = edited("cpu-adam", ds_config={"train_batch_size": 2}, ds_version="0.19.2")
    assert not polyopt.load(folder).groups[0].clipping


def test_a_scheduler_of_deepspeeds_without_a_formula_is_named():
    config = {"scheduler": {"type": "LRRangeTest"}}
    folder = edited("fused-adam", ds_config=config, lr_scheduler={"last_batch_iteration": 3})
    assert "LRRangeTest" in refusal(folder)


def test_a_schedule_whose_function_is_unknown_is_left_to_the_script():
    checkpoint = polyopt.load(FIXTURES / "fused-adam")
    checkpoint.groups = [replace(group, schedule=None) for group in checkpoint.groups]
    assert "scheduler = None  # Build" in polyopt.convert(checkpoint, "deepspeed", "out")["code"]
    saved = torch.load(next(Path("out").glob("*/*model_states.pt")))["lr_scheduler"]
    assert (saved["last_epoch"], saved["base_lrs"]) == (SAVED, [0.03, 0.03, 0.02])


def test_a_parameter_that_stage_3_did_not_save_is_listed():
    module = torch.load(next(FIXTURES.glob("cpu-adam/*/*model_states.pt")))["module"]
    found = command(
        "inspect", edited("cpu-adam", module=module | {"idle": torch.empty(0)}), "--json"
    )
    assert "'idle', which stage 3 did not save" in found["dropped"][0]
    assert len(found["tensors"]) == 11


def test_force_keeps_what_deepspeed_saved_inside_the_folder():
    checkpoint = polyopt.load(FIXTURES / "cpu-adam")
    polyopt.convert(checkpoint, "deepspeed", "run")
    (next(Path("run").glob("*/zero")) / "notes.txt").touch()
    with pytest.raises(CheckpointError, match=r"zero/notes.txt', which no report"):
        polyopt.convert(checkpoint, "deepspeed", "run", force=True)


def exported(make, steps=2, dtype=torch.float32):
    model = Network().to(dtype)
    optimizer = make([x for x in model.parameters() if x.requires_grad])
    for step in range(steps):
        optimizer.zero_grad()
        model(step).backward()
        optimizer.step()
    checkpoint = polyopt_torch.export(model, optimizer)
    return replace(checkpoint, training=replace(checkpoint.training, step=steps))


@pytest.mark.parametrize(
    ("make", "sign"),
    [
        (zero_runs.ours(polyopt.Lion()), "cannot restore Lion"),
        (zero_runs.ours(polyopt.SOAP()), "cannot restore SOAP"),
        (torch.optim.Adagrad, "cannot restore Adagrad"),
        (torch.optim.NAdam, "cannot restore NAdam"),
        (lambda x: torch.optim.SGD(x, momentum=0.9), "without its 'momentum_buffer'.*stages-1-2"),
        (lambda x: torch.optim.Adam(x, amsgrad=True), "without its 'max_exp_avg_sq'"),
    ],
)
def test_what_the_loader_cannot_restore_is_refused_by_name(make, sign):
    with pytest.raises(CheckpointError, match=sign):
        polyopt.convert(exported(make), "deepspeed", "out")
    assert not Path("out").exists()


def test_uneven_counts_and_names_that_leave_the_folder_are_refused():
    checkpoint = exported(torch.optim.AdamW)
    with pytest.raises(CheckpointError, match=r"none can be called '\.\./gain'"):
        polyopt.convert(checkpoint, "deepspeed", "out", rename={"gain": "../gain"})
    checkpoint.state["gain"] = replace(checkpoint.state["gain"], step=1)
    with pytest.raises(CheckpointError, match="one step count for a group, but 'gain' has taken 1"):
        polyopt.convert(checkpoint, "deepspeed", "out")


def test_half_precision_weights_and_compact_state_are_upcast():
    checkpoint = exported(
        zero_runs.ours(polyopt.AdamW(), state_dtype="bfloat16"), dtype=torch.bfloat16
    )
    polyopt.convert(checkpoint, "deepspeed", "out")
    assert json.loads(Path("out/ds_config.json").read_text())["bf16"] == {"enabled": True}
    found = polyopt.load("out")
    for name, state in checkpoint.state.items():
        np.testing.assert_array_equal(
            found.state[name].master, checkpoint.weights[name].astype("f"), strict=True
        )
        for key, x in state.arrays.items():
            np.testing.assert_array_equal(
                found.state[name].arrays[key], np.asarray(x, "f"), strict=True
            )
