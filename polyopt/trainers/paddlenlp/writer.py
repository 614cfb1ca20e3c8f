"""Write a folder from which PaddleNLP's Trainer resumes, with `unified_checkpoint` or without.

LoRA and half precision are written in the unified layout alone. Where the arguments have no name
for a schedule, the printed code builds one, and the way back needs that as --schedule.
"""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.weights import Weight
from polyopt.errors import CheckpointError, listing
from polyopt.formats.arrays import Deferred, as_type, hollow
from polyopt.frameworks.catalogue import CLASSES
from polyopt.frameworks.codec import encode
from polyopt.frameworks.paddle.schedulers import SCALER_KEYS
from polyopt.frameworks.paddle.state_dict import layout_of
from polyopt.frameworks.raw import scaler_state
from polyopt.frameworks.run import OptimizerState
from polyopt.frameworks.snippet import Construction, call, literal
from polyopt.model.arrays import Spec
from polyopt.trainers import arguments
from polyopt.trainers.destination import JSON, File, Result, Template, TrainerDestination, config_of
from polyopt.trainers.inputs import CONFIG
from polyopt.trainers.model_comparison import library_of
from polyopt.trainers.model_config import Config, model_class_name, without_unused
from polyopt.trainers.model_settings import family_of
from polyopt.trainers.muon import has_muon
from polyopt.trainers.paddlenlp import layouts, models
from polyopt.trainers.paddlenlp.config import FUSE_KEYS, PADDLEFORMERS, PADDLENLP, model_code
from polyopt.trainers.paddlenlp.reader import LORA_CONFIG, LORA_KEYS, SCALER_FILE, SCHEDULER_FILE
from polyopt.trainers.paddlenlp.structures import IN_PADDLEFORMERS, structure

_SCHEDULES = {
    "linear": (),
    "cosine": ("num_cycles",),
    "polynomial": ("lr_end", "power"),
    "constant": (),
    "constant_with_warmup": (),
}
_SCALER_DEFAULTS = {
    "incr_ratio": 2.0,
    "decr_ratio": 0.5,
    "incr_every_n_steps": 2000,
    "incr_count": 0,
}
_SCALER_DEFAULTS |= {
    "decr_every_n_nan_or_inf": 1,
    "decr_count": 0,
    "use_dynamic_loss_scaling": True,
}
_HALVES = {"float16": "fp16", "bfloat16": "bf16"}
# PaddleFormers' Trainer would otherwise look for another layout, with transposed matrices.
_AS_PADDLENLP_SAVES: dict[str, Any] = {"convert_from_hf": False, "save_to_hf": False}
_AS_PADDLENLP_SAVES |= {f"{x}_checkpoint_format": "unified_checkpoint" for x in ("load", "save")}


def _stored(array: Any) -> Any:
    """PaddleNLP takes bfloat16 from a safetensors file as uint16."""
    if array.dtype.name != "bfloat16":
        return array
    return Deferred(array.shape, np.uint16, lambda: np.asarray(array).view(np.uint16))


def _indexed(index: str, tensors: dict[str, Any], **more: Any) -> dict[str, File]:
    name = index.replace(".safetensors.index.json", "-00001-of-00001.safetensors")
    size = {"total_size": sum(each.nbytes for each in tensors.values())}
    return {
        name: File(
            "safetensors", {key: _stored(x) for key, x in tensors.items()}, {"format": "np"}
        ),
        index: File(JSON, {"metadata": size, "weight_map": dict.fromkeys(tensors, name), **more}),
    }


class PaddleNLP(TrainerDestination):
    title = "PaddleNLP's Trainer"
    native, insists = CLASSES["paddle.AdamW"], True
    layouts = ("plain", "unified")

    def prepare(self, checkpoint: Checkpoint) -> Checkpoint:
        """Add master weights, without which PaddleNLP does not train in half precision."""
        if has_muon(checkpoint):
            raise self.refuse("its Muon needs a class that no release of Paddle up to 3.3 has")
        checkpoint, state = super().prepare(checkpoint), {}
        for name, each in checkpoint.state.items():
            if each.master is None and checkpoint.weights[name].dtype.name in _HALVES:
                state[name] = replace(each, master=as_type(checkpoint.weights[name], "float32"))
        if state:
            self.findings.synthesized.append(
                f"Master weights for {listing(state)}, so later steps round less than the saved "
                "run's did."
            )
        return replace(checkpoint, state=checkpoint.state | state)

    def _tabled(self, checkpoint: Checkpoint, given: Config) -> list[Weight]:
        """Return the model of the run's configuration."""
        family, model = family_of(library_of(given).neutral(given)), None
        if checkpoint.lora and self._library is PADDLEFORMERS:
            raise CheckpointError(
                f"PaddleFormers' {family} fuses its projections, and adapters cannot be joined. "
                "Merge them into the base model, and convert that with --drop-optimizer."
            )
        if family in self._library.families:
            self._config = self.compared(checkpoint, self._library).target_config(None)
            if self._library is PADDLEFORMERS:  # Its later releases have no other layout.
                self._config |= dict.fromkeys(FUSE_KEYS, True)
            model = structure(self._config, max(len(checkpoint.tensors), 1000))
        if model is None:
            known = sorted({*PADDLENLP.families, *IN_PADDLEFORMERS})
            raise CheckpointError(
                f"PaddleNLP's layers are known here for {listing(known, len(known))} with their "
                f"usual heads, and this is {model_class_name(given)!r}. Save a fresh PaddleNLP "
                "model with save_pretrained, and pass its folder as --template."
            )
        return model

    def _config_beside(self, checkpoint: Checkpoint, template: Template) -> dict[str, Any]:
        """A template without a configuration gets the run's, if its names are PaddleNLP's."""
        comparison = self.compared(checkpoint, self._library)
        if template.config:
            return comparison.target_config(template.config)
        run, keys = checkpoint.config or {}, [each.keys[0] for each in template.weights]
        family = family_of(library_of(run).neutral(run))
        root = "gpt." if family == "gpt2" else f"{family}."
        if family not in PADDLENLP.families or not any(key.startswith(root) for key in keys):
            self.note_uncompared(checkpoint)
            return {}
        fused = (
            any(part in key for key in keys) for part in (".qkv_proj.", ".gate_up_fused_proj.")
        )
        config = comparison.target_config(None) | dict(zip(FUSE_KEYS, fused, strict=True))
        for each in template.weights:
            each.fusion = each.fusion or models.fusion_of(each.keys[0], each.array.shape, config)
        return config

    def model(
        self, checkpoint: Checkpoint, template: Template | None
    ) -> tuple[Checkpoint, list[Weight]]:
        given = config_of(checkpoint, template, "PaddleNLP")
        family, saved_by = family_of(given), library_of(given)
        if family in IN_PADDLEFORMERS and family not in PADDLENLP.families:
            is_newer = True
        elif template:
            is_newer = bool(template.config) and saved_by is PADDLEFORMERS
        else:
            is_newer = family in IN_PADDLEFORMERS and saved_by is not PADDLENLP
        self._library = PADDLEFORMERS if is_newer else PADDLENLP
        if template:
            model, self._config = template.weights, self._config_beside(checkpoint, template)
        else:
            model = self._tabled(checkpoint, given)
        if checkpoint.lora and not any(models.ADAPTER.fullmatch(each.keys[0]) for each in model):
            model = models.with_adapters(model, checkpoint.lora.rank)
        # Its BERT has a pooler under every head, and does not load without.
        lacks_pooler = not (
            checkpoint.lora or any("pooler." in name for name in checkpoint.tensors)
        )
        self._unused = [each for each in model if lacks_pooler and "pooler." in each.keys[0]]
        if self._unused:
            self.findings.synthesized.append("The pooler, which this head does not use, is zero.")
        self._model = [each for each in model if each not in self._unused]
        return without_unused(checkpoint, model, self.findings), self._model

    def arrange(self, optimizer: OptimizerState, checkpoint: Checkpoint) -> None:
        rule: Any = optimizer.groups[0].rule
        obstacle = self.regrouped(optimizer, self._model, lambda each: not models.undecayed(each))
        if obstacle or rule.amsgrad:
            raise self.refuse(obstacle or "it has no amsgrad")
        optimizer.groups = [group for group in optimizer.groups if group.parameters]
        first = optimizer.groups[0]
        assert first.schedule
        found = arguments.named_schedule(
            first.schedule, first.base_lr, checkpoint.training.total_steps
        )
        self._named = found if found and found.kind in _SCHEDULES else None

    def _layouts(self, result: Result) -> list[str]:
        """Plain state is keyed by generated names, which a guess could hand to another tensor."""
        halves = any(each.spec.dtype in _HALVES for each in result.weights)
        certain = all(each.generated not in (None, *each.keys) for each in result.weights)
        wanted = self.request.layout
        safe = not result.optimizer or (certain and not halves)
        safe &= self._library is PADDLENLP
        safe &= not result.checkpoint.lora or certain
        if wanted == "plain" and not safe:
            raise CheckpointError(
                "The plain layout keys state by the names that Paddle generates, and those of this "
                "run are not known for certain. Leave out --layout."
            )
        if wanted:
            return [wanted]
        return ["unified", "plain"] if safe else ["unified"]

    def trainer_arguments(self, result: Result) -> dict[str, Any]:
        assert result.optimizer
        found = arguments.shared_arguments(result.checkpoint, result.optimizer, True)
        if self._named:
            kind, warmup, total, options = self._named
            found |= {"lr_scheduler_type": kind, "warmup_steps": warmup, **options}
            if total and found.setdefault("max_steps", total) != total:
                found["decay_steps"] = total
        for dtype in {
            each.param.spec.dtype for each in result.optimizer.param_states
        } & _HALVES.keys():
            found |= {_HALVES[dtype]: True, "fp16_opt_level": "O2"}
        if self._library is PADDLEFORMERS:
            return found | _AS_PADDLENLP_SAVES
        return found | ({} if "plain" in self._layouts(result) else {"unified_checkpoint": True})

    def _lora(self, result: Result, dtype: str) -> dict[str, Any]:
        keys = [each.keys[0] for each in result.weights]
        return {key: getattr(result.checkpoint.lora, name) for name, key in LORA_KEYS.items()} | {
            "target_modules": [
                re.escape(x.removesuffix(".lora_A")) for x in keys if x.endswith(".lora_A")
            ],
            "trainable_modules": [re.escape(x) for x in keys if not models.ADAPTER.fullmatch(x)]
            or None,
            "dtype": dtype,
            "tensor_parallel_degree": 1,
        }

    def _unified_state(self, optimizer: OptimizerState, values: dict[str, Any]) -> dict[str, File]:
        state, masters = dict[str, Any](), {}
        for group, entry in optimizer.pairs:
            fields = layout_of(group.rule, group.dialect, entry.param.spec, False).fields
            state |= {
                f"{entry.name}/{key}_0": x for key, x in encode(group.rule, fields, entry).items()
            }
            masters[entry.name] = values[entry.name] if entry.master is None else entry.master
        files = _indexed(layouts.UNIFIED_STATE, state, master_weights=optimizer.has_masters)
        return files | (_indexed(layouts.UNIFIED_MASTERS, masters) if optimizer.has_masters else {})

    def files(self, result: Result) -> dict[str, File]:
        checkpoint, _, optimizer = result
        values, kind, lora = result.values(), self.framework.name, checkpoint.lora
        dtype = max(values.values(), key=lambda each: each.size).dtype.name
        values |= {each.keys[0]: hollow(Spec(each.array.shape, dtype)) for each in self._unused}
        files = {CONFIG: File(JSON, self._config | {"dtype": dtype})} if self._config else {}
        if lora:
            files[LORA_CONFIG] = File(JSON, self._lora(result, dtype))
        if "unified" in self._layouts(result):
            if lora:
                files |= _indexed(layouts.UNIFIED_WEIGHTS[1], values, type="lora")
            else:
                files |= _indexed(layouts.UNIFIED_WEIGHTS[0], values)
            if optimizer:
                files |= self._unified_state(optimizer, values)
        if "plain" in self._layouts(result):
            trees = self.framework.state_dicts(values, result.weights + self._unused, optimizer)
            names = (
                "lora_model_state.pdparams" if lora else "model_state.pdparams",
                "optimizer.pdopt",
            )
            files |= {name: File(kind, tree) for name, tree in zip(names, trees, strict=False)}
        if optimizer is None:
            return files
        given = self.trainer_arguments(result)
        position = {"last_epoch": optimizer.position, "last_lr": optimizer.groups[0].rule.lr}
        files[SCHEDULER_FILE] = File(kind, position)
        files[arguments.ARGUMENTS_JSON] = File(JSON, given)
        files[arguments.TRAINER_STATE] = File(JSON, arguments.trainer_state(checkpoint, given))
        if scaler := checkpoint.scaler:
            scale = {"scale": np.array([scaler.scale], np.float32)}
            files[SCALER_FILE] = File(
                kind, _SCALER_DEFAULTS | scaler_state(scaler, SCALER_KEYS) | scale
            )
        return files

    def _loading_code(self, name: str, folder: str) -> list[str]:
        module = f"{self._library.package}.transformers"
        lines = [f"import {module}"]
        # Several configuration classes do not take these from their file.
        options: dict[str, Any] = dict.fromkeys(filter(self._config.get, FUSE_KEYS), True)
        if self._library is PADDLEFORMERS:
            options |= {"convert_from_hf": False, "load_checkpoint_format": "unified_checkpoint"}
            if family_of(self._config) in IN_PADDLEFORMERS and name.endswith("CausalLM"):
                lines.append(f"# In PaddleFormers 1.2, these tensors' class is {name}Deprecated.")
        return [*lines, f"model = {call(f'{module}.{name}.from_pretrained', options, folder)}"]

    def code(self, result: Result) -> list[str]:
        optimizer, folder = result.optimizer, literal(str(self.request.folder))
        lines, more, package = list[str](), "", self._library.package
        if result.checkpoint.lora:
            lines += [
                f"import {package}.peft",
                "# Load the base model as `model`. `polyopt convert --drop-optimizer` moves "
                "that too.",
                f"model = {package}.peft.LoRAModel(model, "
                f"{package}.peft.LoRAConfig.from_pretrained({folder}))",
                "model.mark_only_lora_as_trainable()",
            ]
        elif name := model_class_name(self._config):
            lines += self._loading_code(name, folder)
        lines += model_code(self._config)
        if optimizer is None:
            return lines
        if frozen := [each.keys[0] for each in result.frozen()]:
            lines += [
                "params = model.state_dict()",
                f"for name in {literal(frozen)}:",
                "    params[name].stop_gradient = True",
            ]
        if not self._named:
            first = optimizer.groups[0]
            scheduler = Construction(
                "paddle.optimizer.lr.LambdaDecay",
                {"learning_rate": first.base_lr, "lr_lambda": first.schedule},
            )
            lines += ["import paddle", f"scheduler = {literal(scheduler)}"]
            more = ", optimizers=(None, scheduler)"
        return lines + arguments.trainer_code(
            f"{package}.trainer", self.trainer_arguments(result), self.request.folder, more
        )
