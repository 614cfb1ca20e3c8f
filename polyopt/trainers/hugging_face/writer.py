"""Write a folder from which the Trainer resumes.

On resuming, the Trainer takes the intervals of logging and saving from this folder.
"""

import re
from typing import Any

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.weights import Weight
from polyopt.errors import CheckpointError
from polyopt.frameworks.catalogue import CLASSES
from polyopt.frameworks.raw import scaler_state
from polyopt.frameworks.run import OptimizerState
from polyopt.frameworks.snippet import literal
from polyopt.frameworks.torch.schedulers import SCALER_KEYS
from polyopt.frameworks.torch.snippet import optimizer_code
from polyopt.trainers import arguments
from polyopt.trainers.destination import (
    JSON,
    File,
    Result,
    Template,
    TrainerDestination,
    config_of,
    planned,
    with_masters_as_weights,
)
from polyopt.trainers.hugging_face.model import (
    ADAPTER_CONFIG,
    ADAPTER_PREFIX,
    ModelBuildError,
    fusions,
    model_describer,
    with_adapters,
)
from polyopt.trainers.inputs import CONFIG
from polyopt.trainers.model_comparison import TRANSFORMERS
from polyopt.trainers.model_config import (
    Config,
    is_tied,
    model_class_name,
    without_unused,
)

_TASKS = {
    "ForCausalLM": "CAUSAL_LM",
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
}
_SCALER_DEFAULTS = {
    "growth_factor": 2.0,
    "backoff_factor": 0.5,
    "growth_interval": 2000,
    "_growth_tracker": 0,
}
_BATCH_SIZE = 8  # The Trainer's default. It cannot resume from a state without one.
# The Trainer saves a callback's state only over an entry that is there.
_CALLBACKS: dict[str, Any] = {
    x: {"args": {}, "attributes": {}} for x in ("TrainerControl", "EarlyStoppingCallback")
}
# What the Trainer exempts from weight decay, for a model that transformers cannot build.
_UNDECAYED = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)")


def scheduler_state(optimizer: OptimizerState, with_functions: bool) -> dict[str, Any]:
    """Return the state dict of a `LambdaLR`, which saves our schedules but no plain function."""
    return {
        "base_lrs": [group.base_lr for group in optimizer.groups],
        "last_epoch": optimizer.position,
        "_step_count": (optimizer.position or 0) + 1,
        "_last_lr": [group.rule.lr for group in optimizer.groups],
        "lr_lambdas": [vars(x.schedule) if with_functions else {} for x in optimizer.groups],
    }


class Transformers(TrainerDestination):
    may_sum = True
    title = "The Trainer"
    native = CLASSES["torch.AdamW"]

    def prepare(self, checkpoint: Checkpoint) -> Checkpoint:
        return with_masters_as_weights(super().prepare(checkpoint), self.findings)

    def model(
        self, checkpoint: Checkpoint, template: Template | None
    ) -> tuple[Checkpoint, list[Weight] | None]:
        config_of(checkpoint, template, "transformers")
        config = self.compared(checkpoint, TRANSFORMERS).target_config(template and template.config)
        try:
            self._model = self._described(config, checkpoint)
        except ModelBuildError as reason:
            if template is None or not template.ordered:
                raise CheckpointError(
                    f"The Trainer knows parameters by their order, which is not known: {reason}. "
                    "Pass as --template a fresh model's state dict, saved with torch.save."
                ) from None
            self._model, self._config = template.weights, config
            self._decayed = {
                x
                for x in self._model
                if x.layer != "norm" and not _UNDECAYED.search(x.keys[0].lower())
            }
        return without_unused(checkpoint, self._model, self.findings), self._model

    def _described(self, config: Config, checkpoint: Checkpoint) -> list[Weight]:
        if not config.get("architectures"):
            raise ModelBuildError(f"no {CONFIG} names the model's class")
        own_head = "lm_head.weight" in checkpoint.tensors and not is_tied(checkpoint, config)
        with model_describer() as describe:
            self._config, tensors, _ = describe({"config": config, "own_head": own_head})
        lora = checkpoint.lora
        fused = fusions(config, [each.names[0] for each in tensors])
        tensors = list(with_adapters(tensors, lora.rank)) if lora else tensors
        prefix = ADAPTER_PREFIX if lora else ""
        model = [
            planned(
                [prefix + name for name in each.names],
                each.shape,
                each.layer,
                names=each.names,
                fusion=fused.get(each.names[0]),
                optional=bool(lora) or not each.parameter,
            )
            for each in tensors
        ]
        self._decayed = {x for x, each in zip(model, tensors, strict=True) if each.decays}
        return model

    def arrange(self, optimizer: OptimizerState, checkpoint: Checkpoint) -> None:
        first, total = optimizer.groups[0], checkpoint.training.total_steps
        assert first.schedule
        found = self._named = arguments.named_schedule(first.schedule, first.base_lr, total)
        rule: Any = first.rule
        obstacle: str | None
        if not found or (total and found.total != total):
            obstacle = "it has no name for the schedule"
        elif optimizer.native != self.native or rule.amsgrad or rule.maximize:
            obstacle = "the optimizer is not its own AdamW"
        else:
            obstacle = self.regrouped(optimizer, self._model, self._decayed.__contains__)
        if obstacle:
            self._named = None
            self.findings.notes.append(
                f"The Trainer's arguments cannot describe this run, since {obstacle}. The code "
                "builds the optimizer and the schedule."
            )

    def trainer_arguments(self, result: Result) -> dict[str, Any]:
        assert result.optimizer
        found = arguments.shared_arguments(result.checkpoint, result.optimizer, bool(self._named))
        if self._named:
            kind, warmup, total, options = self._named
            found |= {"optim": "adamw_torch", "lr_scheduler_type": kind, "warmup_steps": warmup}
            if options:
                found["lr_scheduler_kwargs"] = dict(options)
            if total:
                found["max_steps"] = total
        return found

    def _adapter(self, result: Result) -> dict[str, Any]:
        lora = result.checkpoint.lora
        names = [each.names[0] for each in result.weights]
        assert lora
        head = self._config["architectures"][0]
        whole = {name.rpartition(".")[0]: None for name in names if ".lora_" not in name}
        return {
            "peft_type": "LORA",
            "task_type": next((task for end, task in _TASKS.items() if head.endswith(end)), None),
            "base_model_name_or_path": lora.base,
            "r": lora.rank,
            "lora_alpha": lora.alpha,
            "lora_dropout": lora.dropout,
            "use_rslora": lora.rank_stabilized,
            "target_modules": [x.removesuffix(".lora_A.weight") for x in names if ".lora_A." in x],
            "modules_to_save": list(whole) or None,
        }

    def files(self, result: Result) -> dict[str, File]:
        checkpoint, _, optimizer = result
        values, lora = result.values(), checkpoint.lora
        # transformers ties a model again as it loads one of the names.
        weights = {each.keys[0]: values[each.keys[0]] for each in result.weights}
        dtype = max(weights.values(), key=lambda each: each.size).dtype.name
        name = "adapter_model.safetensors" if lora else "model.safetensors"
        files = {name: File("safetensors", weights, {"format": "pt"})}
        if self._config:
            files[CONFIG] = File(JSON, self._config | ({} if lora else {"dtype": dtype}))
        if lora:
            files[ADAPTER_CONFIG] = File(JSON, self._adapter(result))
        if optimizer is None:
            return files
        given, kind = self.trainer_arguments(result), self.framework.name
        state = self.framework.state_dicts({}, [], optimizer)[1]
        if lora:  # In the live model, the names also contain the adapter's name.
            for group in state["param_groups"]:
                del group["param_names"]
        progress = arguments.trainer_state(checkpoint, given) | {"stateful_callbacks": _CALLBACKS}
        # A resumed Trainer takes these from the state, whatever its arguments say.
        every = {key: getattr(checkpoint.training, x) for x, key in arguments.INTERVALS.items()}
        progress |= {key: x for key, x in every.items() if x}
        files |= {
            "optimizer.pt": File(kind, state),
            "scheduler.pt": File(kind, scheduler_state(optimizer, with_functions=not self._named)),
            arguments.TRAINER_STATE: File(
                JSON, progress | {"train_batch_size": checkpoint.training.batch_size or _BATCH_SIZE}
            ),
            arguments.ARGUMENTS_JSON: File(JSON, given),
        }
        if checkpoint.scaler and checkpoint.training.precision == "float16":
            files["scaler.pt"] = File(
                kind, _SCALER_DEFAULTS | scaler_state(checkpoint.scaler, SCALER_KEYS)
            )
        elif checkpoint.scaler:
            self.findings.dropped.append("The loss scaler, which the Trainer has only in float16.")
        return files

    def code(self, result: Result) -> list[str]:
        optimizer, folder = result.optimizer, literal(str(self.request.folder))
        lines, more = ["import transformers"], ""
        if result.checkpoint.lora:
            lines += ["import peft", "# Load the base model as `model`, then:"]
            lines += [f"model = peft.PeftModel.from_pretrained(model, {folder}, is_trainable=True)"]
        elif name := model_class_name(self._config):
            lines += [f"model = transformers.{name}.from_pretrained({folder})"]
        if optimizer is None:
            return lines
        if frozen := [each.keys[0] for each in result.frozen()]:
            lines += [
                f"for name in {literal(frozen)}:",
                "    model.get_parameter(name).requires_grad = False",
            ]
        if not self._named:
            lines += [
                "import torch",
                "params = dict(model.named_parameters(remove_duplicate=False))",
            ]
            if result.checkpoint.lora:
                lines.append(_SAVED_NAMES)
            lines += [
                *optimizer_code(optimizer, self.request.folder),
                "scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, "
                f"{literal(optimizer.schedules)})",
            ]
            more = ", optimizers=(optimizer, scheduler)"
        return lines + arguments.trainer_code(
            "transformers", self.trainer_arguments(result), self.request.folder, more
        )


_SAVED_NAMES = (
    "params = {name.replace('.modules_to_save', '').replace('.default', ''): x for name, x in "
    "params.items()}"
)
