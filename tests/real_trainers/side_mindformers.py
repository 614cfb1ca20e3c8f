"""What runs in MindFormers' environment. Its models are built on a CPU, but cannot run there."""

import json
from pathlib import Path
from types import SimpleNamespace

import mindformers.core.lr
import mindspore
import numpy as np
from mindformers import MindFormerConfig
from mindformers.checkpoint.checkpoint import CommonInfo, save_checkpoint
from mindformers.checkpoint.metadata import save_metadata
from mindformers.checkpoint.sharded_tensor import get_sharded_tensor_from_strategy_metadata
from mindformers.core.context import build_context
from mindformers.core.optim import AdamW
from mindformers.models.build_config import merge_model_config
from mindformers.models.qwen3.configuration_qwen3 import Qwen3Config
from mindformers.models.qwen3.modeling_qwen3_train import TrainingQwen3ForCausalLM
from mindformers.trainer.base_trainer import BaseTrainer
from mindformers.trainer.optimizer_grouped_parameters import get_optimizer_grouped_parameters
from mindformers.trainer.utils import check_runner_config

from trainer_jobs import JOBS, muon_gradients

build_context(
    MindFormerConfig(
        use_legacy=False,
        run_mode="train",
        use_parallel=False,
        context={"device_target": "CPU", "mode": 1},
        parallel={},
    )
)


def _model(folder):
    """Build the model as its Trainer does, from config.json and the YAML file's section."""
    section = MindFormerConfig(f"{folder}/resume.yaml").model.model_config
    given = merge_model_config(folder, section)
    return TrainingQwen3ForCausalLM(Qwen3Config(**given, seq_length=32, params_dtype="float32"))


def _as_it_joins(model, arrays):
    """Return Hugging Face's tensors as MindFormers' own functions rename and join them."""
    config, named = JOBS["qwen3"][1], {model.convert_name(key): x for key, x in arrays.items()}
    for key in [each for each in named if each.endswith("linear_q.weight")]:
        parts = [named.pop(key.replace("linear_q", f"linear_{x}")) for x in "qkv"]
        sizes = config["head_dim"], config["num_key_value_heads"], config["num_attention_heads"]
        named |= model.concat_qkv_interleaved(*parts, key, *sizes)
    for key in [each for each in named if each.endswith("gating.weight")]:
        parts = named.pop(key), named.pop(key.replace("gating", "hidden"))
        named |= model.concat_linear_fc1_interleaved(*parts, key, config["intermediate_size"])
    return named


def _step(optimizer, grads):
    optimizer(tuple(mindspore.Tensor(grads[each.name]) for each in optimizer.parameters))


def go_on(folder, gradients, expected, output):
    """Run the printed code, step on the gradients, and save. Return the gap from `expected`."""
    scope = {"model": (model := _model(folder))}
    exec(json.loads(Path(folder, "report.json").read_text())["code"], scope)
    start = {each.name: each.asnumpy().copy() for each in model.trainable_params()}
    for file in gradients:
        _step(scope["optimizer"], _as_it_joins(model, np.load(file)))
    settings = MindFormerConfig(f"{folder}/resume.yaml")
    schedule = mindformers.core.build_lr(settings.lr_schedule)
    groups = get_optimizer_grouped_parameters(model, settings.optimizer.weight_decay)
    save_checkpoint(
        20,
        model,
        scope["optimizer"],
        common_info=CommonInfo(1, 20, 20, 1.0, 4),
        save_checkpoint_path=output,
    )
    wanted = _as_it_joins(model, np.load(expected))
    return {
        "gaps": {
            x.name: float(
                np.linalg.norm(x.asnumpy() - wanted[x.name])
                / np.linalg.norm(wanted[x.name] - start[x.name])
            )
            for x in model.trainable_params()
        },
        "settings": {
            key: getattr(model.model.config, key)
            for key in ("rotary_base", "layernorm_epsilon", "hidden_dropout", "kv_channels")
        },
        "rates": [float(schedule(mindspore.Tensor(at))) for at in range(30)],
        "decays": {x.name: group["weight_decay"] for group in groups for x in group["params"]},
    }


def small_run(fused, output):
    """Save after 3 steps, and return the weights after 3 more. The fused class cannot step here."""
    mindspore.set_seed(0)
    model = mindspore.nn.SequentialCell(mindspore.nn.Dense(3, 4))
    optimizer = AdamW(model.trainable_params(), 0.01, use_fused=fused)
    grads = {x.name: np.full(x.shape, 1e-7, np.float32) for x in model.trainable_params()}
    for _ in range(3):
        optimizer.assignadd(
            optimizer.global_step, optimizer.global_step_increase_tensor
        ) if fused else _step(optimizer, grads)
    save_checkpoint(
        3, model, optimizer, common_info=CommonInfo(1, 3, 3, 1024.0, 4), save_checkpoint_path=output
    )
    for _ in range(0 if fused else 3):
        _step(optimizer, grads)
    return {x.name: x.asnumpy().tolist() for x in model.trainable_params()}


def cut_for_ranks(whole, output):
    """Save as four ranks would, with MindFormers' own metadata and its own choice of slices."""
    from mindformers.checkpoint.reshard import infer_slice_area_by_rank

    tensors = {
        k: x
        for file in Path(whole).glob("*.safetensors")
        for k, x in mindspore.load_checkpoint(str(file), format="safetensors").items()
    }
    layout, layouts = mindspore.Layout((2, 2), ("dp", "tp")), {}
    for key, x in tensors.items():
        axes = (
            ("tp", "dp")
            if x.ndim == 2
            else ("tp",)
            if x.ndim == 1 and x.size > 1
            else ("None",) * x.ndim
        )
        layouts[key] = (layout(*axes), x.dtype, x.shape) if x.ndim else None
    known, metas, places = {k: x for k, x in layouts.items() if x}, {}, []
    for rank in range(4):
        metas[rank], own, name = (
            get_sharded_tensor_from_strategy_metadata(known, rank),
            {},
            f"model-{rank:07d}-0000004.safetensors",
        )
        for key, x in tensors.items():
            area = (
                infer_slice_area_by_rank(
                    (2, 2), known[key][0].to_dict()["tensor_map"], rank, x.shape
                )
                if key in known
                else ()
            )
            own[key] = mindspore.Parameter(
                x.asnumpy()[(*(slice(*each) for each in area), ...)].copy(), name=key
            )
            places += [(name, rank, (key, metas[rank][key].global_offset))] if key in known else []
        mindspore.save_checkpoint(own, f"{output}/{name}", format="safetensors")
    save_metadata(metas, places, f"{output}/metadata.json")


def schedules(cases):
    """Return each class's own rates, and those of the schedule that is recognized in it."""
    from polyopt.frameworks.mindspore.schedulers import recognize

    cells = [
        getattr(mindformers.core.lr, name)(learning_rate=0.5, **given) for name, given in cases
    ]
    return [
        [
            [float(cell(mindspore.Tensor(at))) for at in range(40)],
            [0.5 * recognize(cell, 0.5)(at) for at in range(40)],
        ]
        for cell in cells
    ]


def shipped_configurations():
    """Return the YAML files for training that come with the package."""
    folder = Path(mindformers.__file__).parents[1] / "configs"
    return [
        str(x) for x in sorted(folder.rglob("*.yaml")) if "lr_schedule:" in x.read_text("utf-8")
    ]


def configured_rates(files, epoch_length):
    """Return the learning rates of each YAML file's whole run, from the Trainer's own code."""
    found = []
    for file in files:
        trainer = BaseTrainer.__new__(BaseTrainer)
        config = trainer.config = MindFormerConfig(file)
        trainer.train_dataset = mindspore.dataset.NumpySlicesDataset(np.zeros(epoch_length))
        config.set_value("train_dataset.batch_size", config.runner_config.batch_size)
        check_runner_config(config, trainer.train_dataset)
        cell = trainer.create_lr_scheduler(
            config.lr_schedule, config.lr_scale, config.lr_scale_factor
        )
        found.append(
            [float(cell(mindspore.Tensor(at))) for at in range(config.lr_schedule.total_steps)]
        )
    return found


def _latent_model(config):
    """Return a DeepSeek-V3, and let Muon step it on one CPU in float32."""
    from mindformers.core.optim import muon
    from mindformers.models.deepseek3.configuration_deepseek_v3 import DeepseekV3Config
    from mindformers.models.deepseek3.modeling_deepseek_v3_train import (
        TrainingDeepseekV3ForCausalLM,
    )

    muon.get_rank, muon.create_group = lambda: 0, lambda name, ranks: None
    muon.mstype = SimpleNamespace(float32=mindspore.float32, bfloat16=mindspore.float32)
    given = {"seq_length": 8, "params_dtype": "float32", "track_max_attention_logit": True}
    return TrainingDeepseekV3ForCausalLM(DeepseekV3Config(**config, **given))


def _muon_steps(optimizer, model, first, last, output):
    for step in range(first, last):
        shapes = {x.name: x.shape for x in optimizer.parameters}
        _step(optimizer, muon_gradients(shapes, step))
    info = CommonInfo(1, last, last, 1.0, 4)
    save_checkpoint(last, model, optimizer, common_info=info, save_checkpoint_path=output)


def muon_run(settings, output):
    """Build Muon from a YAML file as the Trainer does, and save after 3 steps and after 6."""
    settings = MindFormerConfig(settings)
    model, given = _latent_model(settings.model.model_config), settings.optimizer
    groups = get_optimizer_grouped_parameters(model, given.weight_decay)
    schedule = mindformers.core.build_lr(settings.lr_schedule)
    more = {"params": groups, "learning_rate": schedule, "model": model}
    optimizer = mindformers.core.build_optim(given, default_args=more)
    for first in (0, 3):
        _muon_steps(optimizer, model, first, first + 3, output)


def muon_go_on(folder, config, output):
    scope = {"model": _latent_model(config)}
    exec(json.loads(Path(folder, "report.json").read_text())["code"], scope)
    _muon_steps(scope["optimizer"], scope["model"], 3, 6, output)


def choosing(choices):
    from choosing_in_mindformers import outcome

    return {choice: outcome(choice) for choice in choices}
