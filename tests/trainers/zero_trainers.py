"""Runs under trainers that use DeepSpeed. `zero_runs.launch` starts this file as each rank."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import zero_runs
from zero_runs import LAST, SAVED, Network

_AUTO = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
_ADAMW = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto") | {"torch_adam": True}
_WARMUP = dict.fromkeys(("warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
# A job of `trainer_jobs`, and what DeepSpeed's configuration has beside the usual.
JOBS = {
    "tied": ("qwen2", {"zero_optimization": {"stage": 3}}),
    "frozen": ("frozen", {"zero_optimization": {"stage": 1}}),
    "lora": ("lora", {"zero_optimization": {"stage": 3}}),
    "head": ("bert-lora", {"zero_optimization": {"stage": 2}}),
    "engine's own": (
        "llama",
        {
            "zero_optimization": {"stage": 2},
            "gradient_clipping": 0.7,
            "optimizer": {"type": "AdamW", "params": _ADAMW},
            "scheduler": {"type": "WarmupDecayLR", "params": _WARMUP},
        },
    ),
}


def _keep_losses(losses, path):
    if dist.get_rank() == 0:
        path.write_text(json.dumps(losses))
    dist.barrier()


def _dataset(name):
    from trainer_jobs import JOBS as MODELS
    from trainer_jobs import examples

    return examples(MODELS[JOBS[name][0]][0])


def _forget_the_last_trainer():
    from accelerate.state import AcceleratorState, GradientState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    unset_hf_deepspeed_config()
    AcceleratorState._reset_state(True)
    GradientState._reset_state()
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)


def under_the_trainer(name, folder):
    """Two ranks share each batch of 4."""
    import hf_jobs

    (job, config), folder = JOBS[name], Path(folder)
    model = hf_jobs.model_for(job, folder / str(dist.get_rank()))
    given = {"deepspeed": dict.fromkeys(_AUTO, "auto") | config, "per_device_train_batch_size": 2}
    given["average_tokens_across_devices"] = False  # It would double the loss of BERT.
    losses = hf_jobs.train(model, folder / "run", _dataset(name), 20, **given)
    _keep_losses(losses, folder / "whole.json")
    _forget_the_last_trainer()


def trainer_goes_on(name, folder):
    """One rank runs the code that was printed for the folder "moved"."""
    import hf_jobs

    job, folder = JOBS[name][0], Path(folder)
    code = json.loads((folder / "moved/report.json").read_text())["code"]
    code = code.replace("per_device_train_batch_size=2", "per_device_train_batch_size=4")
    base = {"model": hf_jobs.base_model(job, folder / "0")} if "lora" in job else {}
    _keep_losses(hf_jobs.go_on(code, folder / "last", _dataset(name), **base), folder / "last.json")
    _forget_the_last_trainer()


def _cosine(optimizer):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)


_CONFIG = {"train_micro_batch_size_per_gpu": 16, "gradient_clipping": 0.3}
_CONFIG |= {"zero_optimization": {"stage": 2}, "zero_allow_untested_optimizer": True}


def under_accelerate(folder):
    import accelerate

    plugin = accelerate.DeepSpeedPlugin(hf_ds_config=_CONFIG | {"gradient_accumulation_steps": 1})
    accelerator, model = accelerate.Accelerator(deepspeed_plugin=plugin), Network()
    optimizer = zero_runs.adamw(model.groups())
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, _cosine(optimizer))
    for step in range(LAST):
        if step == SAVED:
            accelerator.save_state(folder)
            saved = zero_runs.whole_state(model)
        accelerator.backward(model(step))
        optimizer.step()
        scheduler.step()
    zero_runs.keep({"saved": saved, "last": zero_runs.whole_state(model)}, f"{folder}.pt")
    _forget_the_last_trainer()


def under_lightning(folder):
    import lightning
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

    class OnCPU(DeepSpeedStrategy):
        """Lightning's own refuses any device but CUDA. The process group is already there."""

        setup_environment = DDPStrategy.setup_environment
        root_device = torch.device("cpu", 0)

        def setup_distributed(self):
            self.set_world_ranks()

    class Module(Network, lightning.LightningModule):
        def training_step(self, batch):
            if self.global_step == SAVED:
                held["saved"] = zero_runs.whole_state(self.trainer.strategy.deepspeed_engine)
            return self(self.global_step)

        def configure_optimizers(self):
            optimizer = zero_runs.adamw(self.groups())
            return [optimizer], [{"scheduler": _cosine(optimizer), "interval": "step"}]

    held = {}
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        Path(folder).parent, "{step}", every_n_train_steps=SAVED, save_top_k=-1
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=OnCPU(config=dict(_CONFIG), cluster_environment=TorchElasticEnvironment()),
        max_steps=LAST,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(range(100)))
    zero_runs.keep(
        held | {"last": zero_runs.whole_state(trainer.strategy.deepspeed_engine)}, f"{folder}.pt"
    )


if __name__ == "__main__":
    zero_runs.serve(globals(), *sys.argv[1:])
