"""Where a process holds a part of the model, a step is that of one process, or is refused."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys

import divided_ranks
import pytest
import torch
from torch_runs import assert_same, parameters, train

import polyopt
import polyopt_torch
from manual import ROOT

SUMS_OVER_THE_MODEL = {"Prodigy": "Prodigy", "clipped": "max_grad_norm"}
SUMS_OVER_THE_MODEL |= {"clipped drop-in": "max_grad_norm"}
SUMS_OVER_A_TENSOR = {"Lamb": "Lamb", "SOAP": "SOAP", "Adafactor drop-in": "Adafactor"}


def run_ranks(engine, folder, *paths):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([*sys.path, *map(str, paths)]),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "DS_ACCELERATOR": "cpu",
        "WORLD_SIZE": "2",
    }
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in "01":
            command = [sys.executable, divided_ranks.__file__, engine, rank, folder]
            own = environment | {"RANK": rank, "LOCAL_RANK": rank}
            ranks.append(subprocess.Popen(command, env=own))
            stack.callback(ranks[-1].kill)
        assert [process.wait(600) for process in ranks] == [0, 0]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


def test_a_pipeline_stage_refuses_only_the_sums_over_the_model(tmp_path):
    for found in run_ranks("pipelining", tmp_path):
        for name, named in SUMS_OVER_THE_MODEL.items():
            assert found[name].startswith(named)
            assert "a pipeline gives each stage" in found[name]
        for name in ("AdamW", "Lamb", "Adafactor drop-in"):
            assert found[name] < 2e-5


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("stage", [2, 1, 3])
def test_deepspeeds_zero_takes_only_elementwise_rules(stage, tmp_path):
    library = ROOT / ".venv" / "deepspeed"
    if not library.is_dir() or torch.__version__ < "2.13":
        pytest.skip("needs DeepSpeed, which `make test` installs for the present torch")
    for found in run_ranks(f"ZeRO {stage}", tmp_path, library):
        assert found["AdamW"] < 2e-5
        for name, named in (SUMS_OVER_THE_MODEL | SUMS_OVER_A_TENSOR).items():
            assert found[name].startswith(named)
        assert "gradient_clipping" in found["clipped"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecayingMatrices(polyopt.Rule):
    def update(self, xp, param, grad, state, step):
        return (0.9 * param if param.ndim > 1 else param) - self.lr * grad, {}


@pytest.mark.parametrize(
    "rule", [polyopt.SOAP(), polyopt.MARS(), polyopt.Muon(), DecayingMatrices()], ids=repr
)
def test_a_flat_buffer_in_place_of_matrices_is_refused_by_a_rule_that_would_notice(rule):
    optimizer = polyopt_torch.Optimizer(parameters([(4, 4), (3, 5)]), rule)
    flat = optimizer.param_groups[0]["params"] = parameters([(31,)])
    with pytest.raises(RuntimeError, match=f"{rule.name} needs the whole .* a flat buffer"):
        train(optimizer, 1)
    assert_same(flat, parameters([(31,)]))
    assert not optimizer.state


def test_other_replacements_of_parameters_go_on():
    shapes = [(4, 6), (4,)]
    optimizer = polyopt_torch.Optimizer(parameters([(3, 6), (3,)]), polyopt.Lamb())
    grown = optimizer.param_groups[0]["params"] = parameters(shapes)
    train(optimizer, 2)
    expected = parameters(shapes)
    train(polyopt_torch.Optimizer(expected, polyopt.Lamb()), 2)
    assert_same(grown, expected)
