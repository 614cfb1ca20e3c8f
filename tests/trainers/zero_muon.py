"""Runs of DeepSpeed's own Muon, on gradients that do not depend on the weights."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
import zero_runs
from torch import nn

import polyopt

SAVED, LAST = 3, 6
CONFIG = {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 12}
_BFLOAT16 = zero_runs.BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}
# The settings of ZeRO, of the optimizer, and of the engine
CASES = {
    "no ZeRO": ({"stage": 0}, {}, {"gradient_clipping": 0.5}),
    "stage 1": ({"stage": 1}, {"ns_method": "standard"}, {}),
    "by head": ({"stage": 2}, {"per_head_muon": True}, {}),
    "round robin": ({"stage": 2, "round_robin_gradients": True}, {}, {}),
    "offload": ({"stage": 2, **zero_runs.OFFLOAD}, {}, {}),
    "stage 3": ({"stage": 3, "reduce_scatter": False}, {"per_head_muon": True}, {}),
    "clipped": ({"stage": 2}, {}, {"gradient_clipping": 1.0}),
    "bfloat16": ({"stage": 1}, {}, _BFLOAT16),
}


class Network(nn.Module):
    """Two ranks cut one of its matrices. DeepSpeed's bfloat16 optimizer takes only two axes."""

    def __init__(self, seed=0, only_matrices=False):
        super().__init__()
        torch.manual_seed(seed)
        self.config = SimpleNamespace(**CONFIG)
        self.embed, self.lm_head = nn.Embedding(7, 12), nn.Linear(12, 7, bias=False)
        self.lm_head.weight = self.embed.weight
        self.k_proj, self.q_proj = nn.Linear(12, 6), nn.Linear(12, 12)
        self.up, self.o_proj = nn.Linear(12, 21), nn.Linear(12, 12, bias=False)
        if not only_matrices:
            self.conv, self.experts = nn.Conv2d(2, 9, 2), nn.Parameter(torch.randn(3, 5, 4))

    def forward(self, step):
        random = torch.Generator().manual_seed(step)
        rows = torch.randn(32, 12, generator=random).to(self.up.weight.dtype)
        outputs = [self.embed(torch.arange(7)), self.lm_head(rows)]
        outputs += [layer(rows) for layer in (self.k_proj, self.q_proj, self.up, self.o_proj)]
        if hasattr(self, "conv"):
            outputs += [self.conv(rows.view(-1, 2, 2, 3)), self.experts]
        return sum((x * torch.randn(x.shape, generator=random)).sum() / 8 for x in outputs)


def _weights(engine):
    from deepspeed.utils import safe_get_full_fp32_param

    whole = safe_get_full_fp32_param if engine.zero_optimization() else torch.Tensor.detach
    return {name: whole(x).clone() for name, x in engine.module.named_parameters()}


def _finish(engine, folder):
    start = _weights(engine)
    zero_runs._train(engine, SAVED, LAST)
    zero_runs.keep((start, _weights(engine)), Path(f"{folder}.pt"))
    engine.save_checkpoint(f"{folder} later")
    engine.destroy()


def train(name, folder):
    import deepspeed

    zero, own, more = CASES[name]
    rates = {"lr": 0.02, "adam_lr": 0.01, "weight_decay": 0.1, "momentum": 0.9}
    adam = {"betas": [0.8, 0.9], "eps": 1e-3, "torch_adam": True}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
        "optimizer": {"type": "Muon", "params": rates | adam | own},
        **zero_runs.scheduled("WarmupLR", warmup_num_steps=9, warmup_max_lr=[0.02, 0.01]),
        **more,
    }
    model = Network(only_matrices=name == "bfloat16")
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[
        0
    ]
    zero_runs._train(engine, 0, SAVED)
    engine.save_checkpoint(folder)
    _finish(engine, folder)


def resume(sources, folder, zero):
    """Move a run to torch and back, and go on by the printed code."""
    if dist.get_rank() == 0:
        polyopt.convert(polyopt.load(*sources), "torch", f"{folder} in torch")
        polyopt.convert(
            polyopt.load(f"{folder} in torch"), "deepspeed", folder, layout="stages-1-2"
        )
    dist.barrier()
    code, start = json.loads(Path(folder, "report.json").read_text())["code"], "engine, *_ ="
    edit = f"config.update(zero_optimization={zero!r}, zero_force_ds_cpu_optimizer=False)"
    variables = {"model": Network(seed=1)}
    exec(code.replace(start, f"{edit}\n{start}"), variables)
    _finish(variables["engine"], folder)


if __name__ == "__main__":
    torch.compiler.set_stance("force_eager")
    from deepspeed.runtime.zero.muon import original_muon

    original_muon.ns_compute_dtype = lambda method="gram": torch.float32
    zero_runs.serve(globals(), *sys.argv[1:])
