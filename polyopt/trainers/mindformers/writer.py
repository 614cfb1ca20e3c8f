"""Write a folder that MindFormers' loader takes, and the settings for its YAML file."""

from functools import partial
from typing import Any

import yaml

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.weights import Weight
from polyopt.errors import CheckpointError, listing
from polyopt.frameworks.group_schedules import UNSUPPORTED
from polyopt.frameworks.mindspore.schedulers import formers_schedule
from polyopt.frameworks.run import OptimizerState
from polyopt.frameworks.snippet import Code, Construction, call, literal
from polyopt.model.dialect import NativeClass
from polyopt.trainers import arguments
from polyopt.trainers.destination import (
    JSON,
    TEXT,
    File,
    Result,
    Template,
    TrainerDestination,
    with_masters_as_weights,
)
from polyopt.trainers.inputs import CONFIG
from polyopt.trainers.mindformers import models, muon
from polyopt.trainers.mindformers.config import MINDFORMERS, SETTINGS, VERSION_KEY
from polyopt.trainers.mindformers.optimizer_config import ADAMW
from polyopt.trainers.mindformers.reader import COMMON
from polyopt.trainers.model_config import is_tied, without_unused
from polyopt.trainers.model_settings import family_of, without_keys
from polyopt.trainers.muon import conform, has_muon

_MODEL, _STATE = (f"{part}-0000000-0000001.safetensors" for part in ("model", "opt"))
_SETTINGS = "resume.yaml"
_CLASSES = {
    "constant": "ConstantWarmUpLR",
    "constant_with_warmup": "ConstantWarmUpLR",
    "linear": "LinearWithWarmUpLR",
    "cosine": "CosineWithWarmUpLR",
    "cosine_with_min_lr": "CosineWithWarmUpLR",
    "polynomial": "PolynomialWithWarmUpLR",
    "cosine_with_restarts": "CosineWithRestartsAndWarmUpLR",
    "warmup_stable_decay": "WarmUpStableDecayLR",
}


def _lr_schedule(optimizer: OptimizerState, total: int | None) -> dict[str, Any] | None:
    """Return the class and the arguments that give the run's schedule, if any do."""
    base, schedule = optimizer.groups[0].base_lr, optimizer.groups[0].schedule
    assert schedule
    found = arguments.closest_named_schedule(schedule, base, total)
    if not (found and found.kind in _CLASSES):
        return None
    given = {key: x for key, x in found.options.items() if key in ("num_cycles", "power", "lr_end")}
    given |= {"learning_rate": base, "warmup_steps": found.warmup}
    if found.warmup and schedule(0):
        given["warmup_lr_init"] = schedule(0) * base
    if found.total:
        given["total_steps"] = found.total
    for key in found.options.keys() & {"min_lr_rate", "min_lr_ratio"}:
        given["lr_end"] = found.options[key] * base
    if "num_stable_steps" in found.options:
        given["decay_start_steps"] = found.warmup + found.options["num_stable_steps"]
    try:
        built = formers_schedule(_CLASSES[found.kind], given)
    except UNSUPPORTED:
        return None
    last = max((total or found.total) - 1, 0)
    if not arguments.same_schedule(built, schedule, last):
        return None
    return {"type": _CLASSES[found.kind], **given}


class MindFormers(TrainerDestination):
    title = "MindFormers"
    native, insists = ADAMW, True
    _muon: dict[str, Any] | None = None  # the arguments of that class, if it is the one

    def prepare(self, checkpoint: Checkpoint) -> Checkpoint:
        return with_masters_as_weights(super().prepare(checkpoint), self.findings)

    def model(
        self, checkpoint: Checkpoint, template: Template | None
    ) -> tuple[Checkpoint, list[Weight] | None]:
        config = checkpoint.config or {}
        if checkpoint.lora and template is None:
            raise CheckpointError(
                "MindFormers' names for LoRA are not known here. Pass the adapters of a fresh "
                "model as --template."
            )
        comparison = self.compared(checkpoint, MINDFORMERS)
        is_known = family_of(config) in MINDFORMERS.families
        self._is_gpt = template is None and is_known
        if template is None and not is_known and checkpoint.framework != self.framework.name:
            found = f"this is {family_of(config)!r}" if config else f"the run has no {CONFIG}"
            raise CheckpointError(
                f"MindFormers' layers are known here for {listing(MINDFORMERS.families)}, and "
                f"{found}. Pass the weights of a fresh MindFormers model as --template, or convert "
                "--to mindspore for a model of your own."
            )
        stated = template and template.config
        if stated or (is_known and (template is None or models.is_gpt(template.weights))):
            self._config = comparison.target_config(stated)
        else:
            self._config = dict(config)
            if template:
                self.note_uncompared(checkpoint)
        if template:
            return checkpoint, models.completed(template.weights, self._config)
        if not is_known:
            return checkpoint, None
        self._config = without_keys(self._config, models.LAYOUT_KEYS)
        model = models.structure(self._config, checkpoint.tensors, is_tied(checkpoint, config))
        return without_unused(checkpoint, model, self.findings), model

    def own_class(self, optimizer: OptimizerState, checkpoint: Checkpoint) -> NativeClass | None:
        if not has_muon(checkpoint):
            return None
        if "kv_lora_rank" not in self._config:
            raise self.refuse(
                "its Muon takes only models with latent attention, and the configuration has no "
                "kv_lora_rank"
            )
        if len({(group.base_lr, group.schedule) for group in optimizer.groups}) > 1:
            raise self.refuse("its groups differ in 'lr'")
        if len({each.step for x, each in optimizer.pairs if hasattr(x.rule, "betas")}) > 1:
            raise self.refuse("its Muon keeps one step count for all parameters")
        self._muon = muon.arguments_of(optimizer, checkpoint.training.qk_clip)
        conform(optimizer, muon.MUON, partial(muon.nearest, self._muon, self._config), self.request)
        self.findings.retract("qk_clip")
        if checkpoint.training.qk_clip is None:
            self.findings.notes.append("The run has no QK-clip, so qk_clip_threshold is infinite.")
        return muon.MUON

    def arrange(self, optimizer: OptimizerState, checkpoint: Checkpoint) -> None:
        order = [entry.param for entry in optimizer.param_states]
        if not self._muon and (
            obstacle := self.regrouped(optimizer, order, lambda each: not models.undecayed(each))
        ):
            raise self.refuse(obstacle)
        optimizer.groups = [group for group in optimizer.groups if group.parameters]
        self._schedule = _lr_schedule(optimizer, checkpoint.training.total_steps)
        if self._schedule is None:
            self.findings.notes.append(
                f"MindFormers has no class for the schedule, so {_SETTINGS} lacks it. Hand its "
                "Trainer the optimizer that the code builds."
            )

    def _optimizer(self, optimizer: OptimizerState) -> dict[str, Any]:
        """Return the YAML file's section."""
        if self._muon:
            return {"type": "Muon", **self._muon}
        rule: Any = optimizer.groups[0].rule
        given = {"betas": list(rule.betas), "eps": rule.eps, "weight_decay": rule.weight_decay}
        return {"type": "AdamW", **given}

    def _settings(self, result: Result, optimizer: OptimizerState) -> dict[str, Any]:
        clipping = {"max_grad_norm": optimizer.max_grad_norm} if optimizer.max_grad_norm else {}
        own = self._config if VERSION_KEY in self._config else {}
        model = {key: own[key] for key in SETTINGS if key in own}
        return {
            **({"model": {"model_config": model}} if model else {}),
            "load_checkpoint": str(self.request.folder),
            "load_ckpt_format": "safetensors",
            "use_legacy_format": False,
            "resume_training": True,
            "optimizer": self._optimizer(optimizer),
            **({"lr_schedule": self._schedule} if self._schedule else {}),
            "runner_wrapper": {"use_clip_grad": bool(clipping), **clipping},
        }

    def files(self, result: Result) -> dict[str, File]:
        checkpoint, _, optimizer = result
        usual = None if self._muon else optimizer
        weights, *state = self.framework.state_dicts(result.values(), result.weights, usual)
        state = [muon.state_of(optimizer)] if optimizer and self._muon else state
        files = {_MODEL: File("safetensors", weights, {"format": "ms"})}
        if self._config:
            files[CONFIG] = File(JSON, self._config)
        if optimizer is None:
            return files
        training, step = checkpoint.training, max(optimizer.steps)
        batch = training.batch_size and training.batch_size * (training.accumulation or 1)
        common: dict[str, Any] = {
            "epoch_num": int(training.epoch or 0) + 1,
            "step_num": training.step,
            "global_step": step,
        }
        common |= {
            "loss_scale": checkpoint.scaler.scale if checkpoint.scaler else 1.0,
            "global_batch_size": batch,
        }
        self.findings.notes.append(
            f"MindFormers scales its step by the ratio of its global batch size to the one in "
            f"{COMMON}, which is {batch}, as on one device. Make the two agree."
        )
        return files | {
            _STATE: File(
                "safetensors",
                {k: x for k, x in state[0].items() if k not in weights},
                {"format": "ms"},
            ),
            COMMON: File(JSON, common),
            _SETTINGS: File(
                TEXT, yaml.safe_dump(self._settings(result, optimizer), sort_keys=False)
            ),
        }

    def code(self, result: Result) -> list[str]:
        optimizer, folder = result.optimizer, self.request.folder
        lines, files = ["import mindformers.checkpoint.checkpoint as loader"], [_MODEL]
        if optimizer:
            first: Any = optimizer.groups[0]
            given = dict(self._schedule or {})
            scheduler = (
                Construction(f"mindformers.core.lr.{given.pop('type')}", given)
                if given
                else Construction(
                    "polyopt_mindspore.ScheduledRate",
                    {"rate": first.base_lr, "schedule": first.schedule},
                )
            )
            options = {"learning_rate": Code("scheduler")} | self._optimizer(optimizer)
            options |= {"model": Code("model")} if self._muon else {}
            kind, decay = options.pop("type"), options.pop("weight_decay")
            frozen = [each.keys[0] for each in result.frozen()]
            files = [_MODEL, _STATE]
            lines += [
                f"import {scheduler.path.rpartition('.')[0]}",
                "import mindformers.core.optim",
                f"# For MindFormers' Trainer, copy {_SETTINGS} into your YAML file. Or else:",
            ]
            if frozen:
                lines += [
                    f"for name in {literal(frozen)}:",
                    "    model.parameters_dict()[name].requires_grad = False",
                ]
            lines += [
                "params = model.trainable_params()",
                "groups = [",
                f"    {{'params': [x for x in params if x.ndim != 1], 'weight_decay': {decay!r}}},",
                "    {'params': [x for x in params if x.ndim == 1], 'weight_decay': 0.0},",
                "]",
                "groups = [*(x for x in groups if x['params']), {'order_params': params}]",
                f"scheduler = {literal(scheduler)}",
                f"optimizer = {call(f'mindformers.core.optim.{kind}', options, 'groups')}",
            ]
            if optimizer.max_grad_norm:
                lines += [
                    f"# Clip the gradients by their global norm to {optimizer.max_grad_norm!r}, as "
                    "its Trainer does."
                ]
        more = ", optimizer" if optimizer else ""
        if self._is_gpt:
            return [*lines, f"loader.load_checkpoint({literal(str(folder))}, model{more})"]
        loads = [
            f"mindspore.load_checkpoint({literal(str(folder / x))}, format='safetensors')"
            for x in files
        ]
        return [
            *lines,
            "import mindspore",
            f"loader.load_parameters(model, {' | '.join(loads)}{more})",
        ]
