"""A sound file may hold anything in any place. It then loads, or is refused with a reason."""

import copy
import json
import traceback
from pathlib import Path

import numpy as np
import pytest

import polyopt
from polyopt.errors import CheckpointError
from polyopt.formats.arrays import Foreign
from polyopt.formats.pickle_parser import Call
from polyopt.formats.pickle_writer import Pickler
from polyopt.frameworks import files
from polyopt.frameworks.raw import FileContents

ABSENT = object()
ODD_VALUES = [ABSENT, None, "text", -1, 0, 0.5, float("nan"), [], [1], {}, {0: None}, {"a": "b"}]
ODD_VALUES += [np.zeros(()), np.zeros(0, np.int64), np.ones((2, 5), np.float32)]


def weights():
    return {"0.weight": np.ones((2, 3), np.float32), "0.bias": np.ones(2, np.float32)}


def adamw(**more):
    options = {"lr": 0.05, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.1}
    options |= {"amsgrad": False, "decoupled_weight_decay": True, "initial_lr": 0.1}
    state = {
        at: {"step": np.array(4, np.float32), "exp_avg": x, "exp_avg_sq": x}
        for at, x in enumerate(weights().values())
    }
    return {"state": state, "param_groups": [options | more | {"params": [0, 1]}]}


def step_lr():
    return {"step_size": 3, "gamma": 0.5, "base_lrs": [0.1], "last_epoch": 4, "_last_lr": [0.05]}


def script():
    scaler = {"scale": 8.0, "growth_factor": 2.0, "backoff_factor": 0.5}
    return {
        "model": weights(),
        "optimizer": adamw(param_names=list(weights())),
        "scheduler": {"_schedulers": [step_lr()], "_last_lr": [0.05]},
        "scaler": scaler | {"growth_interval": 10, "_growth_tracker": 4},
        "ema": {"decay": 0.9, "num_updates": 4, "shadow_params": list(weights().values())},
        "epoch": 1,
    }


def flattened():
    tree = adamw()
    (group,) = tree["param_groups"]
    options = {key: x for key, x in group.items() if key != "params"} | {"param_names": []}
    flat = {}
    for name, state in zip(weights(), tree["state"].values(), strict=True):
        flat |= {f"state.{name}.{key}": x for key, x in state.items()}
        flat |= {f"param_groups.{name}.{key}": x for key, x in options.items()}
    return {"model": weights(), "optimizer": flat}


def lightning():
    progress = {"total": {"processed": 4}, "current": {"processed": 2}, "is_last_batch": True}
    return {
        "pytorch-lightning_version": "2.5",
        "epoch": 1,
        "global_step": 4,
        "state_dict": weights(),
        "current_model_state": weights(),
        "averaging_state": {"n_averaged": 2},
        "loops": {"fit_loop": {"epoch_loop.batch_progress": progress}},
        "callbacks": {"SWA": {"latest_update_epoch": 1}},
        "optimizer_states": [adamw()],
        "lr_schedulers": [step_lr()],
    }


def timm():
    given = {"sched": "step", "decay_epochs": 1, "decay_rate": 0.5, "warmup_epochs": 0}
    return {
        "arch": "mlp",
        "version": 2,
        "epoch": 1,
        "args": Foreign("argparse.Namespace", given),
        "state_dict": weights(),
        "optimizer": adamw(lr_scale=1.0),
    }


def mmengine():
    scheduler = {"param_name": "lr", "begin": 0, "end": 100, "by_epoch": False, "_global_step": 4}
    hub = {"runtime_info": {"max_iters": 8, "max_epochs": 2}, "log_scalars": {}}
    return {
        "meta": {"mmengine_version": "0.10", "iter": 4, "epoch": 1, "cfg": "seed = 0"},
        "message_hub": hub,
        "state_dict": weights(),
        "ema_state_dict": {f"module.{key}": x for key, x in weights().items()} | {"steps": 4},
        "optimizer": adamw(),
        "param_schedulers": [scheduler | {"step_size": 3, "gamma": 0.5}],
    }


def places(tree, place=()):
    yield place
    if isinstance(tree, dict | list):
        for key, inner in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from places(inner, (*place, key))


def changed(tree, place, value):
    if not place:
        return None if value is ABSENT else value
    tree, (key, *rest) = copy.copy(tree), place
    if rest or value is not ABSENT:
        tree[key] = changed(tree[key], rest, value)
    else:
        del tree[key]
    return tree


def odd_versions(tree, values=ODD_VALUES):
    for place in places(tree):
        for value in values:
            yield f"{place} = {value!r:.30}", changed(tree, place, value)


def escapes(attempts):
    """Return a case for each line that raised anything but a `CheckpointError`."""
    found = {}
    for case, attempt in attempts:
        try:
            attempt()
        except CheckpointError:
            pass
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            line = [f"{x.filename}:{x.lineno}" for x in frames if "polyopt/" in x.filename][-1]
            found.setdefault(line, f"{case}: {error!r:.100}")
    return "\n".join(f"{line} {case}" for line, case in found.items())


@pytest.fixture
def load_trees(monkeypatch):
    """Return a function that loads files whose contents are given, by name."""

    def load(trees, **options):
        monkeypatch.setattr("polyopt.trainers.inputs.read", lambda path: trees[path.name])
        return polyopt.load(*trees, **options)

    return load


def as_torch(tree):
    return {"run.pt": FileContents("torch", tree, {})}


@pytest.mark.parametrize("make", [script, flattened, lightning, timm, mmengine])
@pytest.mark.slow(keep=3)
def test_a_torch_file(load_trees, make):
    assert load_trees(as_torch(make())).state
    found = escapes(
        (case, lambda tree=tree: load_trees(as_torch(tree))) for case, tree in odd_versions(make())
    )
    assert not found, found


@pytest.mark.parametrize("rule", ["AdamW", "Lion"])
@pytest.mark.parametrize("to", ["paddle", "mindspore", "torch"])
@pytest.mark.slow(keep=6)
def test_converted_files_and_their_report(load_trees, monkeypatch, tmp_path, to, rule):
    run = load_trees(as_torch(script()))
    if rule == "Lion":  # No framework has that class, so the files have our own entry.
        run.groups[0].rule = polyopt.rule.to_record(polyopt.Lion(lr=0.05))
        for state in run.state.values():
            state.arrays = {"gradient_average": state.arrays["first_moment"]}
    layers = {"0": "linear"}
    report = polyopt.convert(run, to, tmp_path / "out", target_layer=layers, approximate=True)
    monkeypatch.chdir(tmp_path / "out")
    trees = {name: files.read(name) for name in report["files"] if not name.startswith("average")}
    options = {"optimizer": report["target"]["optimizer"]} if rule == "AdamW" else {}
    options["set"] = {"learning_rate" if to == "paddle" else "lr": 0.05}
    assert load_trees(trees, **options).state

    def with_report(text):
        Path("report.json").write_text(text)
        load_trees(trees | {"report.json": None})

    def attempts():
        for name, contents in trees.items():
            for case, tree in odd_versions(contents.tree):
                # A .ckpt file is a flat table of tensors and texts.
                is_flat = isinstance(tree, dict) and all(
                    isinstance(key, str) and isinstance(x, np.ndarray | str)
                    for key, x in tree.items()
                )
                if is_flat or to != "mindspore":
                    odd = trees | {name: contents._replace(tree=tree)}
                    yield f"{name} {case}", lambda odd=odd: load_trees(odd, **options)
        read_again = {key: report[key] for key in ("target", "tensors")}
        for case, parts in odd_versions(read_again, [ABSENT, None, "text", 0, [], ["text"]]):
            if isinstance(parts, dict):
                yield case, lambda parts=parts: with_report(json.dumps(report | parts))

    found = escapes(attempts())
    assert not found, found


JSON_VALUES = [ABSENT, None, "text", -1, 0, 7, [], [7], [0, 0, 0], {}]
WHOLE = np.arange(8, dtype=np.float32).reshape(4, 2)


def check_shards(folder, write_index, index):
    """The folder gives `WHOLE` under its own index, and no traceback under an odd one."""

    def load(tree):
        write_index(tree)
        return polyopt.load(folder, drop_optimizer=True)

    assert load(index).weights["table"].tolist() == WHOLE.tolist()
    versions = odd_versions(index, JSON_VALUES)
    found = escapes((case, lambda tree=tree: load(tree)) for case, tree in versions)
    assert not found, found


def test_the_metadata_of_mindformers_shards(tmp_path):
    names = [f"model-{rank:07d}-0000002.safetensors" for rank in range(2)]
    for name, half in zip(names, np.split(WHOLE, 2), strict=True):
        files.write("safetensors", tmp_path / name, {"table": half}, {"format": "ms"})
    chunks = [{"global_offset": [rank], "local_shape": [2, 2]} for rank in range(2)]
    index = {
        "state_dict_metadata": {
            "table": {"global_shape": [4, 2], "axis_fragmentations": [2, 1], "chunk": chunks}
        },
        "storage_data": {str(("table", (at,))): [{"file_name": x}] for at, x in enumerate(names)},
    }
    check_shards(
        tmp_path, lambda tree: (tmp_path / "metadata.json").write_text(json.dumps(tree)), index
    )


def test_the_metadata_of_a_flex_checkpoint(tmp_path):
    """One rank has the first two rows, and two others a flattened range each of the rest."""
    (folder := tmp_path / "model_state").mkdir()
    arrays = [WHOLE[:2], WHOLE[2], WHOLE[3]]
    pieces = [{"global_offset": (0, 0), "is_flattened": False, "flattened_range": None}]
    for start in (0, 2):
        span = Call("builtins.slice", (start, start + 2, None))
        pieces.append({"global_offset": (2, 0), "is_flattened": True, "flattened_range": span})
    for rank, array in enumerate(arrays):
        files.write("paddle", folder / f"{rank}_0.distcp", {"table": array})
    index = {
        "records": [each | {"local_shape": (2, 2), "global_shape": (4, 2)} for each in pieces],
        "places": [each | {"tensor_key": "table"} for each in pieces],
    }

    def record(name, state):
        return Call(f"paddle.distributed.metadata.{name}", (), state)

    def write_index(tree):
        tree = tree if isinstance(tree, dict) else {}
        records, places = (tree[key] if isinstance(tree.get(key), list) else [] for key in index)
        state = {
            "state_dict_metadata": {"table": [record("LocalTensorMetadata", x) for x in records]},
            "storage_metadata": {
                record("LocalTensorIndex", x): f"{rank}_0.distcp" for rank, x in enumerate(places)
            },
        }
        (folder / "0.metadata").unlink(missing_ok=True)
        with (folder / "0.metadata").open("wb") as file:
            Pickler(file, None).dump(record("Metadata", state), protocol=4)

    check_shards(tmp_path, write_index, index)


@pytest.mark.parametrize("error", [KeyError, TypeError, ValueError, AttributeError])
@pytest.mark.parametrize("where", ["zlib.crc32", "polyopt.conversion.load.read_weights"])
def test_a_bug_of_ours_is_not_blamed_on_the_file(monkeypatch, tmp_path, where, error):
    def broken(*arguments):
        raise error("a bug")

    files.write("torch", tmp_path / "run.pt", script())
    files.write("torch", tmp_path / "odd.pt", lightning() | {"global_step": "four"})
    with pytest.raises(CheckpointError, match=r"odd\.pt', global_step must be an integer"):
        polyopt.load(tmp_path / "odd.pt")
    monkeypatch.setattr(where, broken)
    with pytest.raises(error, match="a bug") as caught:
        polyopt.load(tmp_path / "run.pt")
    assert type(caught.value) is error


SHARED_COUNT = adamw()["state"] | {"k": np.array([4])}  # as MADGRAD keeps it


def unscheduled_timm():
    return changed(timm(), ("optimizer", "param_groups", 0, "initial_lr"), ABSENT)


def mmengine_with_a_wrapper():
    return changed(mmengine(), ("meta", "cfg"), "optim_wrapper = dict(type='OptimWrapper')")


@pytest.mark.parametrize(
    ("make", "place", "value", "options"),
    [
        (unscheduled_timm, ("optimizer", "param_groups", 0, "lr"), None, {"drop_optimizer": True}),
        (timm, ("optimizer", "param_groups", 0, "weight_decay"), None, {"drop_optimizer": True}),
        (unscheduled_timm, ("optimizer", "param_groups", 0, "lr"), np.array([0.05]), {}),
        (timm, ("optimizer", "param_groups", 0, "lr"), np.array([0.05]), {}),
        (mmengine, ("meta", "cfg"), {"seed": 0}, {"drop_optimizer": True}),
        (mmengine_with_a_wrapper, ("optimizer", "state", 0, "step"), np.array([4.0]), {}),
        (mmengine_with_a_wrapper, ("optimizer", "state"), SHARED_COUNT, {"ignore": "*"}),
        (lightning, ("epoch",), None, {}),
        (lightning, ("epoch",), 1.5, {}),
    ],
)
def test_a_trainers_file_is_not_refused_for_a_harmless_value(
    load_trees, make, place, value, options
):
    run = load_trees(as_torch(changed(make(), place, value)), **options)
    assert list(run.weights) == list(weights())
    assert bool(run.state) != ("drop_optimizer" in options)


def test_a_dictionary_gives_the_order_by_its_keys(load_trees):
    run = load_trees(as_torch({"model": weights(), "optimizer": adamw()}), order=weights())
    assert list(run.state) == list(weights())


def test_a_file_of_names_may_have_the_escapes_of_json(load_trees, tmp_path):
    model = {f"a/\U0001d703{key}": x for key, x in weights().items()}
    (path := tmp_path / "names.json").write_text(json.dumps(list(model)).replace("/", r"\/"))
    run = load_trees(as_torch({"model": model, "optimizer": adamw()}), names=path)
    assert list(run.state) == list(model)
