"""Write a Universal checkpoint, which DeepSpeed resumes on any number of ranks.

Its loader passes over frozen parameters, so the printed code loads them first. A model with a
config.json also gets the files of Hugging Face's Trainer, unless it was trained with Muon.
"""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.weights import Weight
from polyopt.compiler.traits import traits
from polyopt.errors import CheckpointError, listing
from polyopt.formats.arrays import as_type, hollow
from polyopt.frameworks.run import OptimizerState
from polyopt.frameworks.snippet import literal, schedule_comment
from polyopt.frameworks.torch.optimizers import IMPLEMENTATION_FLAGS
from polyopt.frameworks.torch.snippet import optimizer_code
from polyopt.frameworks.torch.state_dict import layout_of
from polyopt.model.arrays import Spec, dtype_name, is_half
from polyopt.model.dialect import NativeClass
from polyopt.model.precision import FULL_PRECISION
from polyopt.trainers.deepspeed import muon
from polyopt.trainers.deepspeed.folder import LATEST_UNIVERSAL, MODEL_FILE, TITLE, UNIVERSAL
from polyopt.trainers.deepspeed.schedulers import POSITION
from polyopt.trainers.deepspeed.universal import MASTER, PARAM, SETTINGS_FILE, STEP
from polyopt.trainers.destination import (
    JSON,
    TEXT,
    Destination,
    File,
    Result,
    Template,
    TrainerDestination,
    with_masters_as_weights,
)
from polyopt.trainers.hugging_face.writer import Transformers, scheduler_state
from polyopt.trainers.inputs import CONFIG
from polyopt.trainers.muon import conform, has_muon

CONFIG_FILE = "ds_config.json"
_VERSION = "0.20.4"  # the release whose loader this follows
_EARLY_STAGES = "stages-1-2"
_ADAM = {STEP, "exp_avg", "exp_avg_sq"}
_FOLDER_NAME = re.compile(r"(?!\.*$)[^/\\\0:]{1,255}")
_HANDING_OVER = (
    "# Under DeepSpeed the Trainer drops the pair that it was given, and calls these instead.",
    "trainer.create_optimizer = lambda *_, **__: optimizer",
    "trainer.create_scheduler = lambda *_, **__: setattr(trainer, 'lr_scheduler', scheduler)",
)


def _live_name(key: str) -> str:
    """Return the name that a tensor of a peft adapter's file has in the live model."""
    layer, _, leaf = key.rpartition(".")
    return (
        f"{layer}.default.{leaf}" if ".lora_" in key else f"{layer}.modules_to_save.default.{leaf}"
    )


class DeepSpeed(Transformers):
    """A model that has a config.json also gets the files with which the Trainer resumes."""

    title = TITLE
    layouts = (_EARLY_STAGES,)

    def prepare(self, checkpoint: Checkpoint) -> Checkpoint:
        if not checkpoint.groups:
            raise CheckpointError(
                "A Universal checkpoint needs the optimizer. For the weights alone, convert --to "
                "torch or transformers."
            )
        # Muon's momentum needs lines of its own after loading, for which the Trainer has no place.
        self._has_muon = has_muon(checkpoint)
        self._for_trainer = self.may_sum = bool(checkpoint.config) and not self._has_muon
        if self._has_muon and checkpoint.lora:
            raise CheckpointError(
                "LoRA under Muon cannot be written for DeepSpeed. Convert --to transformers."
            )
        unknown = checkpoint.schedule_position and not any(x.schedule for x in checkpoint.groups)
        if self._for_trainer or not unknown:  # Otherwise the script builds its scheduler again.
            checkpoint = TrainerDestination.prepare(self, checkpoint)
        trained = [name for group in checkpoint.groups for name in group.parameters]
        self._dtype = dtype_name(checkpoint.weights[trained[0]].dtype)
        if any(checkpoint.weights[name].dtype.name == "float64" for name in trained):
            raise CheckpointError(
                "ZeRO keeps float32 weights, and the run's are float64. Convert --to torch."
            )
        checkpoint = with_masters_as_weights(checkpoint, self.findings)
        halves = [x for x in trained if is_half(dtype_name(checkpoint.weights[x].dtype))]
        if halves:
            self.findings.notes.append(
                f"{listing(halves)} gets float32 master weights, so later steps round less than "
                "the saved run's did."
            )
            training = replace(checkpoint.training, precision=cast(Any, self._dtype))
            upcast = {name: as_type(checkpoint.weights[name], "float32") for name in halves}
            checkpoint = replace(checkpoint, weights=checkpoint.weights | upcast, training=training)
        groups = [replace(group, precision=FULL_PRECISION) for group in checkpoint.groups]
        return replace(checkpoint, groups=groups)

    def model(
        self, checkpoint: Checkpoint, template: Template | None
    ) -> tuple[Checkpoint, list[Weight] | None]:
        if self._for_trainer or "architectures" in (checkpoint.config or ()):
            return super().model(checkpoint, template)
        self._config = dict(checkpoint.config or {})
        for each in template.weights if template else ():
            if is_half(each.spec.dtype):  # DeepSpeed casts the model itself.
                each.array = as_type(each.array, "float32")
        return Destination.model(self, checkpoint, template)

    def own_class(self, optimizer: OptimizerState, checkpoint: Checkpoint) -> NativeClass | None:
        if not self._has_muon:
            return None
        conform(optimizer, muon.MUON, muon.nearest, self.request)
        if limit := optimizer.max_grad_norm:
            self.findings.omit("clipping", f"The clipping at {limit:g}.", muon.CLIPS_UPDATES)
        for group in optimizer.groups:
            group.clipping = None
        return muon.MUON

    def _check_loadable(self, optimizer: OptimizerState) -> None:
        """The loader restores a count only beside Adam's two moments, and at stage 3 no more."""
        for group in optimizer.groups:
            spec = group.parameters[0].param.spec if self._has_muon else Spec((2, 2), "float32")
            rule = group.rule._for_trial_on(spec.shape)
            fields = layout_of(group.like(rule, group.parameters), spec).fields
            keys = {each.entry.key for each in fields}
            half_of_adam = bool(keys & _ADAM) and not keys >= _ADAM
            scalars = [x for x in fields if x.entry.key != STEP and x.spec.shape != spec.shape]
            elementwise = self._has_muon or traits(rule, spec).elementwise
            if optimizer.native is None or half_of_adam or scalars or not elementwise:
                raise CheckpointError(
                    f"DeepSpeed's Universal loader cannot restore {group.rule.name} with these "
                    f"options, whose state is {listing(sorted(keys), 9)}. It takes torch's Adam, "
                    "AdamW, RAdam and SGD, and its own Muon. Convert --to torch or transformers."
                )
            if (extra := keys - _ADAM) and self.request.layout != _EARLY_STAGES:
                raise CheckpointError(
                    f"ZeRO 3 would load {group.rule.name} without its {listing(sorted(extra))}. "
                    f"For a run at stage 1 or 2, pass --layout {_EARLY_STAGES}."
                )
            steps = {each.step if STEP in keys else each.started: each for each in group.parameters}
            if keys and len(steps) > 1:
                one, other, *_ = steps.values()
                raise CheckpointError(
                    f"ZeRO keeps one step count for a group, but {one.name!r} has taken {one.step} "
                    f"steps and {other.name!r} {other.step}. Convert --to torch or transformers."
                )

    def arrange(self, optimizer: OptimizerState, checkpoint: Checkpoint) -> None:
        if self._for_trainer:
            super().arrange(optimizer, checkpoint)
        # The engine removes empty groups.
        optimizer.groups = [group for group in optimizer.groups if group.parameters]
        self._check_loadable(optimizer)
        for name in (each.name for each in optimizer.param_states):
            if name == SETTINGS_FILE or not _FOLDER_NAME.fullmatch(name):
                raise CheckpointError(
                    f"A Universal checkpoint has a folder for each parameter, and none can be "
                    f"called {name!r:.300}. Give it another name with --rename."
                )

    def trainer_arguments(self, result: Result) -> dict[str, Any]:
        if not self._for_trainer:
            return {}
        path = self.request.folder / CONFIG_FILE
        return super().trainer_arguments(result) | {"deepspeed": str(path)}

    def _engine_config(self, checkpoint: Checkpoint, optimizer: OptimizerState) -> dict[str, Any]:
        training, scaler = checkpoint.training, checkpoint.scaler
        config: dict[str, Any] = {
            "train_micro_batch_size_per_gpu": training.batch_size or 1,
            "gradient_accumulation_steps": training.accumulation or 1,
            "gradient_clipping": optimizer.max_grad_norm or 0.0,
        }
        if self._for_trainer:
            config = dict.fromkeys(config, "auto")
        if training.precision:
            config["bf16" if training.precision == "bfloat16" else "fp16"] = {"enabled": True}
        if scaler and training.precision == "float16":
            config["fp16"]["initial_scale_power"] = max(math.floor(math.log2(scaler.scale)), 1)
            config["fp16"] |= {"loss_scale_window": scaler.interval} if scaler.interval else {}
        return config | {
            "zero_optimization": {"stage": 2},
            "zero_allow_untested_optimizer": True,
            "checkpoint": {"load_universal": True},
        }

    def _model_file(self, result: Result, live: Callable[[str], str]) -> dict[str, Any]:
        """As at stage 3, a trained weight is an empty tensor here, which tells its type."""
        checkpoint, _, optimizer = result
        assert optimizer
        empty = hollow(Spec((0,), self._dtype))
        trained = {key: empty for each in optimizer.param_states for key in each.param.keys}
        taken = max(optimizer.steps) if optimizer.counts_steps else checkpoint.training.step or 0
        steps = max(checkpoint.training.step or 0, taken)
        scheduler = None
        if optimizer.position is not None:  # Each kind of scheduler finds its own keys.
            known = bool(optimizer.schedules) and not (self._for_trainer and self._named)
            scheduler = scheduler_state(optimizer, known) | {POSITION: optimizer.position - 1}
        return {
            "module": {live(key): x for key, x in (result.values() | trained).items()},
            "param_shapes": [
                {live(each.name): each.param.array.shape for each in group.parameters}
                for group in optimizer.groups
            ],
            "shared_params": {live(k): live(x.keys[0]) for x in result.weights for k in x.keys[1:]},
            "lr_scheduler": scheduler,
            "global_steps": steps,
            "skipped_steps": steps - taken,
            "dp_world_size": 1,
            "mp_world_size": 1,
            "ds_version": _VERSION,
        }

    def _tag(self, result: Result) -> str:
        return f"global_step{result.checkpoint.training.step or 0}_universal"

    def files(self, result: Result) -> dict[str, File]:
        checkpoint, _, optimizer = result
        assert optimizer
        live = _live_name if checkpoint.lora and self._for_trainer else str
        saved, values = self.framework.state_dicts({}, [], optimizer)[1], result.values()
        trees: dict[str, Any] = {}
        for index, each in enumerate(optimizer.param_states):
            for key, x in ({MASTER: values[each.name]} | saved["state"].get(index, {})).items():
                trees[f"{UNIVERSAL}/{live(each.name)}/{key}.pt"] = x if key == STEP else {PARAM: x}
        # The loader overwrites each group's keys, so the script keeps its choice of kernel.
        for written, group in zip(saved["param_groups"], optimizer.groups, strict=True):
            written |= muon.settings_of(group.rule) if self._has_muon else {}
        unsaved = {"param_names", *IMPLEMENTATION_FLAGS}
        trees[f"{UNIVERSAL}/{SETTINGS_FILE}"] = {
            "param_groups": [
                {key: x for key, x in group.items() if key not in unsaved} | {"params": [number]}
                for number, group in enumerate(saved["param_groups"])
            ],
            "param_group_param_names": [
                list(map(live, x["param_names"])) for x in saved["param_groups"]
            ],
            "clip_grad": optimizer.max_grad_norm or 0.0,
            "ds_version": _VERSION,
        }
        trees[MODEL_FILE] = self._model_file(result, live)
        files = super().files(result) if self._for_trainer else {}
        files = {name: x for name, x in files.items() if name not in ("optimizer.pt", "scaler.pt")}
        if self._has_muon and self._config:
            files[CONFIG] = File(JSON, self._config)
        tag = self._tag(result)
        files |= {f"{tag}/{name}": File(self.framework.name, x) for name, x in trees.items()}
        return files | {
            LATEST_UNIVERSAL: File(TEXT, tag),
            CONFIG_FILE: File(JSON, self._engine_config(checkpoint, optimizer)),
        }

    def code(self, result: Result) -> list[str]:
        optimizer, folder = result.optimizer, self.request.folder
        assert optimizer
        stages = (
            "Stage 1 works too, and stage 3 does not" if self.request.layout else "Any stage works"
        )
        advice = [
            f"# {stages}. Check the batch size for your number of ranks.",
            "# Leave round_robin_gradients off, with which DeepSpeed loads into the wrong places.",
            "# To resume from what this run saves later, take load_universal out of its settings.",
        ]
        if self._for_trainer:
            *building, training = super().code(result)
            return [*advice, *building, *(() if self._named else _HANDING_OVER), training]
        lines = ["import deepspeed", "import json", "import torch", *advice]
        if frozen := [each.keys[0] for each in result.frozen()]:
            path = literal(str(folder / self._tag(result) / MODEL_FILE))
            lines += [
                "# The Universal loader passes over frozen parameters.",
                "tensors = model.state_dict(keep_vars=True)",
                f"untrained = torch.load({path})['module']",
                f"for name in {literal(frozen)}:",
                "    tensors[name].requires_grad_(False).copy_(untrained[name])",
            ]
        lines += [
            "params = dict(model.named_parameters(remove_duplicate=False))",
            *(
                muon.optimizer_code(optimizer)
                if self._has_muon
                else optimizer_code(optimizer, folder)
            ),
        ]
        if optimizer.schedules:
            built = f"torch.optim.lr_scheduler.LambdaLR(optimizer, {literal(optimizer.schedules)})"
            lines.append(f"scheduler = {built}")
        else:
            lines += [
                schedule_comment(optimizer),
                "scheduler = None  # Build it here, for this optimizer.",
            ]
        return [
            *lines,
            f"with open({literal(str(folder / CONFIG_FILE))}) as file:",
            "    config = json.load(file)",
            "engine, *_ = deepspeed.initialize(",
            "    model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config",
            ")",
            f"engine.load_checkpoint({literal(str(folder))})",
            *(muon.momentum_code(folder / self._tag(result) / UNIVERSAL) if self._has_muon else ()),
        ]
