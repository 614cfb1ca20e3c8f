"""Runs under the real DeepSpeed, on CPU processes. `launch` starts this file as each rank.

Every rank sees the same batch, so that the number of ranks changes no gradient.

DeepSpeed's own optimizers take minutes to compile, so their runs are kept in tests/fixtures:
`python tests/trainers/zero_runs.py` writes those again.
"""

import contextlib
import datetime
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

import polyopt
import polyopt_torch

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures/deepspeed"
SAVED, LAST = 4, 9


class Network(nn.Module):
    """It has tied, frozen, square and odd tensors, a buffer, and one too small for two ranks."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.gain = nn.Parameter(torch.ones(1))
        self.words, self.frozen = nn.Embedding(7, 5), nn.Linear(5, 5).requires_grad_(False)
        self.square, self.up, self.down = nn.Linear(5, 5), nn.Linear(5, 3), nn.Linear(3, 5)
        self.head = nn.Linear(5, 7, bias=False)
        self.head.weight = self.words.weight
        self.register_buffer("shift", torch.randn(5))

    def forward(self, step):
        words = torch.randint(7, (2, 16), generator=torch.Generator().manual_seed(step))
        hidden = self.words(words[0]) + self.shift.to(self.gain.dtype)
        hidden = self.square(self.frozen(hidden).tanh())
        scores = self.head(self.down(self.up(hidden).tanh())) * self.gain
        return nn.functional.cross_entropy(scores.float(), words[1])

    def groups(self):
        trained = [x for x in self.parameters() if x.requires_grad and x is not self.gain]
        return [
            {"params": [x for x in trained if x.ndim == 2], "weight_decay": 0.1},
            {"params": [x for x in trained if x.ndim == 1], "weight_decay": 0.0},
            {"params": [self.gain], "weight_decay": 0.0, "lr": 0.02},
        ]


def adamw(groups):
    return torch.optim.AdamW(groups, 0.03, (0.8, 0.95), 1e-4)


def ours(rule, **settings):
    return lambda groups: polyopt_torch.Optimizer(groups, rule, **settings)


class Case(NamedTuple):
    """Without a scheduler in `config`, the script builds one of torch's."""

    stage: int
    optimizer: object = adamw
    config: dict = {}  # noqa: RUF012
    zero: dict = {}  # noqa: RUF012


def scheduled(kind, **arguments):
    return {"scheduler": {"type": kind, "params": arguments}}


def built(kind, **arguments):
    return {"optimizer": {"type": kind, "params": {"lr": 0.03, **arguments}}}


BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 16, "loss_scale_window": 50}}
OFFLOAD = {"offload_optimizer": {"device": "cpu", "pin_memory": False}}
_DECAY = {"total_num_steps": 8, "warmup_num_steps": 6}
_CYCLE = {"cycle_min_lr": 0.01, "cycle_max_lr": 0.04, "cycle_momentum": False}
CASES = {
    "stage 1": Case(1, config=scheduled("WarmupLR", warmup_num_steps=7)),
    "stage 2": Case(2),
    "round robin": Case(2, zero={"round_robin_gradients": True}),
    "stage 3": Case(3, zero={"sub_group_size": 15}),
    "no ZeRO": Case(0),
    "offload": Case(
        2,
        config=scheduled(
            "WarmupDecayLR", warmup_min_lr=0.01, warmup_max_lr=[0.03, 0.03, 0.05], **_DECAY
        ),
        zero=OFFLOAD,
    ),
    "default clipping": Case(
        3,
        config=scheduled("WarmupCosineLR", warmup_type="linear", warmup_min_ratio=0.2, **_DECAY)
        | {"gradient_clipping": None},
    ),
    "SGD": Case(
        2,
        lambda groups: torch.optim.SGD(groups, 0.3, momentum=0.9),
        scheduled("OneCycle", cycle_first_step_size=5, cycle_second_step_size=2, **_CYCLE),
    ),
    "our AdamW": Case(2, ours(polyopt.AdamW(lr=0.03, eps=1e-4))),
    "our ADOPT": Case(3, ours(polyopt.ADOPT(lr=0.03)), zero={"sub_group_size": 15}),
    "our SOAP": Case(2, ours(polyopt.SOAP(lr=0.03, eps=1e-4))),
    "our Lamb": Case(1, ours(polyopt.Lamb(lr=0.03, eps=1e-4))),
    "our Prodigy": Case(3, ours(polyopt.Prodigy(eps=1e-4, d0=0.01))),
    "our Adafactor": Case(3, polyopt_torch.Adafactor, zero={"sub_group_size": 15}),
    "bfloat16 2": Case(2, config=BF16),
    "bfloat16 3": Case(3, config=BF16),
    "bfloat16 1": Case(1, config=BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
    "float16": Case(2, config=FP16),
    "elastic": Case(2, zero={"elastic_checkpoint": True}),
    "Adafactor": Case(2, torch.optim.Adafactor),
}
COMPILED = {
    "cpu-adam": Case(3, None, built("AdamW", eps=1e-4), OFFLOAD),
    "fused-adam": Case(2, None, built("Adam", eps=1e-4, adam_w_mode=False)),
    "lion": Case(2, None, built("Lion"), OFFLOAD),
    "adagrad": Case(2, None, built("Adagrad", eps=1e-4), OFFLOAD),
}


def _train(engine, first, last):
    for step in range(first, last):
        engine.backward(engine(step))
        engine.step()


def whole_state(engine):
    """Ask the engine for the masters and the state, by its own functions."""
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    inner = getattr(engine.optimizer, "optimizer", None)
    trained = {k: x for k, x in engine.module.named_parameters() if x.requires_grad}
    if inner is None:
        state = {
            key: {"exp_avg": engine.optimizer.state[x]["exp_avg"].clone()}
            for key, x in trained.items()
        }
        return {"masters": {k: x.detach().clone() for k, x in trained.items()}, "state": state}
    if hasattr(engine.optimizer, "_hp_optimizer_states_linked"):  # It has linked one group only.
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    keys = {"exp_avg", "exp_avg_sq", "momentum_buffer"} & set().union(*inner.state.values())
    if type(inner).__name__ == "DeepSpeedCPULion":  # It never uses this one.
        keys.discard("exp_avg_sq")
    return {
        "masters": {name: safe_get_full_fp32_param(x).clone() for name, x in trained.items()},
        "state": {
            name: {key: safe_get_full_optimizer_state(x, key).clone() for key in sorted(keys)}
            for name, x in trained.items()
        },
    }


def keep(value, path):
    if dist.get_rank() == 0:
        torch.save(value, path)
    dist.barrier()


def _engine(case, **more):
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 16,
        "gradient_clipping": 0.3,
        "zero_optimization": {"stage": case.stage, **case.zero},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    config = {key: x for key, x in (config | case.config | more).items() if x is not None}
    model = Network()
    groups, names = model.groups(), {x: name for name, x in model.named_parameters()}
    for group in groups if case.stage == 0 else ():  # Only ZeRO saves the names.
        group["params"] = [(names[x], x) for x in group["params"]]

    def cosine(optimizer):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)

    return deepspeed.initialize(
        model=model,
        optimizer=case.optimizer and case.optimizer(groups),
        model_parameters=None if case.optimizer else groups,
        lr_scheduler=None if "scheduler" in config else cosine,
        config=config,
    )[0]


def train(name, folder):
    """Save a checkpoint on the way, and what the engine held then and at the end."""
    engine = _engine((CASES | COMPILED)[name])
    _train(engine, 0, SAVED)
    engine.save_checkpoint(folder)
    found = {"saved": whole_state(engine), "skipped": engine.skipped_steps}
    found["scale"] = getattr(engine.optimizer, "cur_scale", None)
    found["lrs"] = []
    for step in range(SAVED, LAST):
        found["lrs"].append(engine.get_lr())
        _train(engine, step, step + 1)
    keep(found | {"last": whole_state(engine)}, Path(f"{folder}.pt"))
    engine.destroy()


def train_compact(stage, dtype, folder):
    """Keep compact state of tensors that are large enough for it, here and in one process."""
    import deepspeed

    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(70, 61), nn.Linear(61, 128), nn.Linear(128, 64))
        return model, polyopt_torch.Optimizer(
            model.parameters(), polyopt.AdamW(), state_dtype=dtype
        )

    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0}
    config |= {"zero_optimization": {"stage": stage}, "zero_allow_untested_optimizer": True}
    (model, optimizer), (alone, single) = build(), build()
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    for batch in torch.randn(3, 4, 70):
        engine.backward(engine(batch).square().sum())
        engine.step()
        single.zero_grad()
        alone(batch).square().sum().backward()
        single.step()
    engine.save_checkpoint(folder)
    keep(polyopt_torch.export(alone, single), Path(f"{folder}.pt"))
    engine.destroy()


def make_universal(folder, output):
    """Run DeepSpeed's own converter."""
    from deepspeed.checkpoint import ds_to_universal

    if dist.get_rank() == 0:
        sys.argv[1:] = [
            "--input_folder",
            f"{folder}/global_step{SAVED}",
            "--output_folder",
            f"{output}/moved",
        ]
        sys.argv += ["--num_extract_workers", "1", "--num_merge_workers", "1"]
        ds_to_universal.main(ds_to_universal.parse_arguments())
    dist.barrier()


def _convert(source, folder, **options):
    if dist.get_rank() == 0:
        polyopt.convert(polyopt.load(source), "deepspeed", folder, **options)
    dist.barrier()


def resume(source, folder, stage, layout=None):
    """Convert a run, and go on at a stage by the printed code, with a model of other values."""
    _convert(source, folder, layout=layout)
    code = json.loads(Path(folder, "report.json").read_text())["code"]
    start = "engine, *_ ="
    variables = {"model": Network(seed=1)}
    exec(code.replace(start, f"config['zero_optimization']['stage'] = {stage}\n{start}"), variables)
    _finish(variables["engine"], folder)


def resume_as_before(source, folder, name):
    """Go on with the script and the configuration of a case, which has its own scheduler."""
    _convert(source, folder)
    engine = _engine((CASES | COMPILED)[name], checkpoint={"load_universal": True})
    engine.load_checkpoint(folder)
    _finish(engine, folder)


def _finish(engine, folder):
    assert engine.global_steps == SAVED
    _train(engine, SAVED, LAST)
    keep(whole_state(engine), Path(f"{folder}.pt"))
    engine.save_checkpoint(f"{folder} later")
    engine.destroy()


def launch(ranks, jobs, script=__file__):
    """Have some new processes make each call, given as a function's name and its arguments."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "DS_ACCELERATOR": "cpu",
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
    }
    with contextlib.ExitStack() as stack:
        store, started = stack.enter_context(tempfile.TemporaryDirectory()), []
        for rank in map(str, range(ranks)):
            command = [sys.executable, script, store, json.dumps(jobs, default=str)]
            started.append(
                subprocess.Popen(command, env=environment | {"RANK": rank, "LOCAL_RANK": rank})
            )
            stack.callback(started[-1].kill)
        assert [process.wait(900) for process in started] == [0] * ranks


def serve(functions, store, jobs):
    import deepspeed

    # It would compile an extension, and wait for ever on the lock of an interrupted build.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    # It asks for a processor with float16 instructions, but torch does without them.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    torch.set_num_threads(1)
    place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    dist.init_process_group(
        "gloo", f"file://{store}/store", datetime.timedelta(seconds=120), **place
    )
    for name, *arguments in json.loads(jobs):
        functions[name](*arguments)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1:]:
        serve(globals(), *sys.argv[1:])
    else:
        shutil.rmtree(FIXTURES, ignore_errors=True)
        launch(2, [("train", name, FIXTURES / name) for name in COMPILED])
        for script in FIXTURES.rglob("*.py"):  # These are DeepSpeed's own.
            script.unlink()
