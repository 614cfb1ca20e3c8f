"""Run one batch through the models of two trainers' folders, each in its own library."""

import importlib
import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from polyopt.adapter.probe import run_probe
from polyopt.adapter.probe_comparison import difference, layer_names
from polyopt.adapter.transfer import Transfer
from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.fit import TargetModel, fit
from polyopt.checkpoint.probe import Call, Probe
from polyopt.conversion.assembly import source_of
from polyopt.conversion.load import open_run
from polyopt.testing.worker import Worker
from polyopt.trainers.model_builders import BUILDERS, random_batch


def outputs(
    trainer: str, paths: Sequence[str], options: Mapping[str, Any], batch: Any
) -> list[Call]:
    """Run the batch. The weights come through our own reader, so the files run no code."""
    run = open_run(paths, {**options, "drop_optimizer": True})
    transfer: Transfer = importlib.import_module(f"polyopt_{run.framework}.transfer").TRANSFER
    model = transfer.live_model(BUILDERS[trainer](run.config or {}))
    target = TargetModel(model.framework.naming, model.weights(), ())
    fitted, placed, _ = fit(run, source_of(run), target, Findings())
    with model.backend.stepping():
        for each in placed:
            model.backend.write(each.target.tensor, np.asarray(each.values(fitted)))
    return run_probe(model, Probe([], batch, []))


def compare_outputs(report: Mapping[str, Any], calls: Sequence[list[Call]]) -> str | None:
    rows = [row for row in report["tensors"] if row["neutral_names"] and not row["neutral_cut"]]
    return difference(
        calls[0], calls[1], layer_names((x["neutral_names"][0], x["names"][0]) for x in rows)
    )


def check_model(
    report: Mapping[str, Any], source: Checkpoint, folder: Path, workers: Sequence[Worker]
) -> dict[str, Any]:
    """Return whether the models were `checked`, and their `difference` or the `reason` why not."""
    trainers = [source.training.trainer or "", report["target"].get("trainer", "")]
    if not (source.config and set(trainers) <= BUILDERS.keys()) or source.lora:
        return {"checked": False, "reason": None}
    if absent := [name for name in trainers if not importlib.util.find_spec(name)]:
        return {"checked": False, "reason": f"{absent[0]} is not installed."}
    options = {k: x for k, x in report["source"]["options"].items() if k in ("layer", "model_key")}
    sides = zip(
        workers, trainers, (report["source"]["files"], [str(folder)]), (options, {}), strict=True
    )
    try:
        batch = random_batch(source.config)
        calls = [
            worker.call(outputs, name, paths, own_options, batch)
            for worker, name, paths, own_options in sides
        ]
    except Exception as error:  # The models are other libraries' code, and may raise anything.
        return {"checked": False, "reason": f"A model could not be run ({error!r:.300})."}
    return {"checked": True, "difference": compare_outputs(report, calls)}
