"""The checkpoint file keeps everything, refuses what it cannot trust, and is never half written."""

import dataclasses
import json
import pickle
import resource
import shutil
import signal
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import polyopt
from polyopt.checkpoint.compact import Coded
from polyopt.checkpoint.findings import Omission
from polyopt.checkpoint.info import Fusion, Lora, Scaler, TensorInfo, Training
from polyopt.checkpoint.probe import Call, Probe, Sample
from polyopt.model.groups import Clipping, Preprocessing, SavedGroup
from polyopt.model.precision import Precision
from polyopt.model.state import ParamState
from polyopt.rule import from_record

FIXTURES = Path(__file__).parents[1] / "fixtures"
FORMAT_1, FORMAT_2, FORMAT_3, FORMAT_4, FORMAT_5 = (
    FIXTURES / f"checkpoint-format-{at}.safetensors" for at in "12345"
)
ODD_NAME = 'couche "é"/1.weight'


def example():
    """Return what the fixtures of formats 1 and 2 hold: something in each of their fields."""
    matrix = np.arange(6, dtype=np.float32).reshape(3, 2).T / 7
    rule = {"name": "NAdam", "version": 1, "options": {"lr": 0.003, "betas": (0.8, 0.99)}}
    moments = {"first_moment": matrix + 1, "second_moment": matrix + 2}
    preprocessing = Preprocessing(loss_scale=8.0, l1=0.1, l2=0.2, centralize=True)
    plain = {"name": "SGD", "version": 1, "options": {"lr": 0.5}}
    return polyopt.Checkpoint(
        framework="paddle",
        weights={
            ODD_NAME: matrix.astype(ml_dtypes.bfloat16),
            "empty": np.zeros((0, 3), np.float16),
            "count": np.array(2**40),
        },
        tensors={
            ODD_NAME: TensorInfo("parameter", "linear", ("tied.weight",)),
            "empty": TensorInfo("frozen", "embedding"),
            "count": TensorInfo("buffer", "unknown"),
        },
        groups=[
            SavedGroup(
                rule,
                (ODD_NAME,),
                preprocessing,
                True,
                base_lr=0.01,
                clipping=Clipping("value", (2.0, -1.0), 0),
            ),
            SavedGroup(plain, ("empty",), base_lr=0.5),
        ],
        state={ODD_NAME: ParamState.saved(2**33 + 1, moments, {"momentum_product": 1 / 3}, matrix)},
        schedule_position=12,
        evaluating=True,
    )


def with_recipe():
    """Return what the fixture of format 3 holds."""
    run, s = example(), polyopt.schedules
    parts = (s.Table(values=(0.1, 0.5)), s.Cosine(length=30, end=0.1))
    schedule = s.Sequence(parts=parts, milestones=(2,), unit="epoch")
    run.groups[0] = dataclasses.replace(run.groups[0], schedule=schedule)
    run.tensors[ODD_NAME] = dataclasses.replace(run.tensors[ODD_NAME], fusion=Fusion((1, 1)))
    output = Sample((2,), np.array([3, 4], np.float32), 5.0)
    return dataclasses.replace(
        run,
        average={ODD_NAME: np.full((2, 3), 0.25, np.float32)},
        scaler=Scaler(1024.0, 2.0, 0.5, 100, 7),
        training=Training("timm", 12, 1.5, 80, 8, 4, 2, -1, 5, 6, 7, "bfloat16", 0.9, 3),
        config={"model_type": "llama", "rope": {"theta": 1e4}},
        lora=Lora(4, 8.0, 0.1, True, "base"),
        probe=Probe([np.arange(3), None], {"flags": [True]}, [Call("", "Net", {}, None, [output])]),
    )


def with_compact_state():
    """Return what the fixture of format 4 holds."""
    run = with_recipe()
    run.groups[0] = dataclasses.replace(run.groups[0], precision=Precision("int8", "stochastic", 5))
    codes = np.zeros((1, 68), np.int8)
    codes[0, :6], codes[0, 64:] = [112, -16, 120, 96, 0, 126], np.float32([0.25]).view(np.int8)
    halves = np.full((2, 3), 0.5, ml_dtypes.bfloat16)
    run.state[ODD_NAME].arrays = {"first_moment": Coded(codes, (2, 3)), "second_moment": halves}
    run.state[ODD_NAME].stream = 2**32 - 1
    return run


OF_FORMAT_5 = {
    "omissions": (Omission("pending_gradients", "Two batches.", "Step first."),),
    "sparse_gradients": {ODD_NAME: True},
    "tensors": example().tensors | {ODD_NAME: TensorInfo("parameter", "bilinear")},
}


def with_omissions():
    """Return what the fixture of format 5 holds."""
    return dataclasses.replace(example(), **OF_FORMAT_5)


def flat(value):
    if isinstance(value, Coded):
        return flat([value.blocks, np.asarray(value)])
    if dataclasses.is_dataclass(value):
        names = [each.name for each in dataclasses.fields(value) if each.name != "provenance"]
        return flat({name: getattr(value, name) for name in names})
    if isinstance(value, dict):
        return {key: flat(each) for key, each in value.items()}
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return [flat(each) for each in value] if isinstance(value, list) else value


def rewritten(path, change):
    with safetensors.safe_open(FORMAT_1, "numpy") as file:
        description = json.loads(file.metadata()["polyopt"])
    arrays = safetensors.numpy.load_file(FORMAT_1)
    change(description, arrays)
    safetensors.numpy.save_file(arrays, path, {"polyopt": json.dumps(description)})
    return path


def test_stored_codes_keep_their_meaning():
    values = np.asarray(polyopt.load(FORMAT_4).state[ODD_NAME].arrays["first_moment"])
    assert values.tolist() == [[0.25, -0.25, 0.375], [0.125, 0, np.inf]]


def test_everything_survives(tmp_path):
    with_recipe().save(tmp_path / "run.safetensors")
    assert flat(polyopt.load(tmp_path / "run.safetensors")) == flat(with_recipe())
    assert [each.name for each in tmp_path.iterdir()] == ["run.safetensors"]


@pytest.mark.parametrize(
    ("file", "held"),
    [
        (FORMAT_1, example),
        (FORMAT_2, example),
        (FORMAT_3, with_recipe),
        (FORMAT_4, with_compact_state),
        (FORMAT_5, with_omissions),
    ],
    ids="12345",
)
def test_every_format_opens_whole(file, held):
    checkpoint = polyopt.load(file)
    assert flat(checkpoint) == flat(held())
    rule = from_record(checkpoint.groups[0].rule, [polyopt.NAdam])
    assert rule == polyopt.NAdam(lr=0.003, betas=(0.8, 0.99))


@pytest.mark.parametrize("field", [None, *OF_FORMAT_5])
def test_format_5_is_written_only_where_a_reader_of_format_4_would_go_wrong(tmp_path, field):
    run = dataclasses.replace(example(), **{field: OF_FORMAT_5[field]} if field else {})
    run.save(tmp_path / "run.safetensors")
    with safetensors.safe_open(tmp_path / "run.safetensors", "numpy") as file:
        assert json.loads(file.metadata()["polyopt"])["format"] == (5 if field else 4)


def test_a_state_dict_with_lazy_groups_has_format_3(tmp_path):
    run = polyopt.load(FIXTURES / "state-dict-format-3", set={"learning_rate": 0.1})
    assert [(x.parameters, x.lazy) for x in run.groups] == [(("weight",), True)]
    polyopt.convert(run, "paddle", tmp_path / "out")
    for folder in (FIXTURES / "state-dict-format-3", tmp_path / "out"):
        assert b'{"format":3,' in (folder / "optimizer.pdopt").read_bytes()


def test_a_full_disk_leaves_the_earlier_file(tmp_path):
    path, larger = tmp_path / "run.safetensors", example()
    larger.save(path)
    larger.weights["count"] = np.zeros(2**17)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            larger.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert list(tmp_path.iterdir()) == [path]
    assert flat(polyopt.load(path)) == flat(example())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text, arrays: text.update(format=6), "format version 6.*Upgrade"),
        (lambda text, arrays: arrays.pop("weights/count"), "damaged.*weights/count"),
        (lambda text, arrays: arrays.update(stray=np.zeros(1)), "does not describe.*stray"),
        (lambda text, arrays: text["state"][ODD_NAME].update(step=-1), r"weight'\].step must be"),
        (lambda text, arrays: text["groups"].pop(0), "name different parameters"),
        (
            lambda text, arrays: text["groups"][0]["treatment"].update(loss_scale=0),
            "loss scale",
        ),
    ],
)
def test_a_description_that_does_not_fit_is_refused(tmp_path, change, message):
    with pytest.raises(polyopt.CheckpointError, match=message):
        polyopt.load(rewritten(tmp_path / "run.safetensors", change))


def test_a_cut_file_is_refused(tmp_path):
    whole, path = FORMAT_1.read_bytes(), tmp_path / "run.safetensors"
    for length in [*range(0, len(whole), 97), len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(polyopt.CheckpointError, match=r"run\.safetensors"):
            polyopt.load(path)


def test_every_flipped_bit_is_refused(tmp_path):
    whole, path = FORMAT_3.read_bytes(), tmp_path / "run.safetensors"
    random = np.random.default_rng(0)
    for at in range(len(whole)):
        path.write_bytes(
            whole[:at] + bytes([whole[at] ^ 1 << random.integers(8)]) + whole[at + 1 :]
        )
        with pytest.raises(polyopt.CheckpointError, match=r"run\.safetensors"):
            polyopt.load(path)


def test_a_changed_tensor_is_named(tmp_path):
    whole, path = FORMAT_2.read_bytes(), tmp_path / "run.safetensors"
    path.write_bytes(whole.replace(np.array(2**40).tobytes(), np.array(2**41).tobytes()))
    with pytest.raises(
        polyopt.CheckpointError, match="'weights/count' does not match its checksum"
    ):
        polyopt.load(path)


def test_a_pickled_checkpoint_of_the_first_release_opens():
    assert flat(pickle.loads((FIXTURES / "checkpoint-0.1.0.pickle").read_bytes())) == flat(
        example()
    )


def test_a_folder_of_the_first_release_opens_and_can_be_replaced(tmp_path):
    folder = shutil.copytree(FIXTURES / "folder-format-1", tmp_path / "out")
    checkpoint = polyopt.load(folder)
    assert from_record(checkpoint.groups[0].rule, [polyopt.Adadelta]) == polyopt.Adadelta(rho=0.5)
    assert (checkpoint.state["norm.weight"].step, list(checkpoint.weights)) == (
        7,
        ["norm.weight", "norm.bias"],
    )
    assert checkpoint.state["norm.bias"].arrays["delta_average"].tolist() == [2, 3, 4]
    polyopt.convert(example(), "polyopt", folder, force=True)
    assert {each.name for each in folder.iterdir()} == {"run.safetensors", "report.json"}


def test_a_rule_is_never_imported_by_name(tmp_path):
    def name_a_module(text, arrays):
        text["groups"][0]["rule"]["name"] = "tabnanny.check"

    checkpoint = polyopt.load(rewritten(tmp_path / "run.safetensors", name_a_module))
    with pytest.raises(polyopt.CheckpointError, match=r"rules=\[\.\.\.\]"):
        from_record(checkpoint.groups[0].rule, polyopt.rules.BUILT_IN)
    assert "tabnanny" not in sys.modules
