"""A checkpoint as the plain data that its pickle holds. The keys are a stored format."""

from dataclasses import asdict
from typing import Any

from polyopt.checkpoint.compact import Coded
from polyopt.checkpoint.findings import Omission
from polyopt.checkpoint.info import Fusion, Lora, Scaler, TensorInfo, Training
from polyopt.checkpoint.probe import Call, Probe, Sample
from polyopt.errors import CheckpointError
from polyopt.model.groups import Clipping, ParamGroup, Preprocessing, SavedGroup
from polyopt.model.precision import Precision
from polyopt.model.state import ParamState
from polyopt.old_pickles import upgrade_checkpoint

FORMAT_VERSION = 1
Record = dict[str, Any]


def _plain_group(group: SavedGroup) -> Record:
    return {
        "rule": group.rule,
        "parameters": group.parameters,
        "preprocessing": asdict(group.preprocessing),
        "lazy": group.lazy,
        "precision": asdict(group.precision),
        "base_lr": group.base_lr,
        "schedule": group.schedule,
        "clipping": group.clipping and asdict(group.clipping),
    }


def _group(record: Record) -> SavedGroup:
    return ParamGroup(
        record["rule"],
        record["parameters"],
        preprocessing=Preprocessing(**record["preprocessing"]),
        lazy=record["lazy"],
        precision=Precision(**record["precision"]),
        base_lr=record["base_lr"],
        schedule=record["schedule"],
        clipping=record["clipping"] and Clipping(**record["clipping"]),
    )


def _plain_array(array: Any) -> Any:
    if isinstance(array, Coded):
        return {"blocks": array.blocks, "shape": array.shape, "transposed": array.transposed}
    return array


def _array(saved: Any) -> Any:
    if isinstance(saved, dict):
        return Coded(saved["blocks"], saved["shape"], saved["transposed"])
    return saved


def _plain_state(state: ParamState) -> Record:
    return {
        "step": state.step,
        "arrays": {key: _plain_array(array) for key, array in state.arrays.items()},
        "scalars": state.scalars,
        "master": state.master,
        "stream": state.stream,
    }


def _state(record: Record) -> ParamState:
    arrays = {key: _array(saved) for key, saved in record["arrays"].items()}
    return ParamState.saved(
        record["step"], arrays, record["scalars"], record["master"], record["stream"]
    )


def _tensor_info(record: Record) -> TensorInfo:
    fusion = record["fusion"] and Fusion(**record["fusion"])
    return TensorInfo(record["role"], record["layer"], record["aliases"], fusion)


def _call(record: Record) -> Call:
    given = record["given"] and Sample(**record["given"])
    outputs = [Sample(**each) for each in record["outputs"]]
    return Call(record["layer"], record["kind"], record["settings"], given, outputs)


def _probe(record: Record) -> Probe:
    return Probe(record["arguments"], record["keywords"], list(map(_call, record["calls"])))


def pickled_state(attributes: Record) -> Record:
    """Return a checkpoint's attributes as plain data."""
    return attributes | {
        "format": FORMAT_VERSION,
        "tensors": {name: asdict(info) for name, info in attributes["tensors"].items()},
        "groups": [_plain_group(group) for group in attributes["groups"]],
        "state": {name: _plain_state(state) for name, state in attributes["state"].items()},
        "scaler": attributes["scaler"] and asdict(attributes["scaler"]),
        "training": asdict(attributes["training"]),
        "lora": attributes["lora"] and asdict(attributes["lora"]),
        "probe": attributes["probe"] and asdict(attributes["probe"]),
        "omissions": [asdict(each) for each in attributes["omissions"]],
    }


def unpickled_attributes(state: Record) -> Record:
    """Undo `pickled_state`."""
    saved = dict(upgrade_checkpoint(state))
    version = saved.pop("format")
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"The pickled checkpoint has format version {version}, but this polyopt reads "
            f"versions up to {FORMAT_VERSION}. Upgrade polyopt."
        )
    return saved | {
        "tensors": {name: _tensor_info(each) for name, each in saved["tensors"].items()},
        "groups": [_group(each) for each in saved["groups"]],
        "state": {name: _state(each) for name, each in saved["state"].items()},
        "scaler": saved["scaler"] and Scaler(**saved["scaler"]),
        "training": Training(**saved["training"]),
        "lora": saved["lora"] and Lora(**saved["lora"]),
        "probe": saved["probe"] and _probe(saved["probe"]),
        "omissions": tuple(Omission(**each) for each in saved["omissions"]),
    }
