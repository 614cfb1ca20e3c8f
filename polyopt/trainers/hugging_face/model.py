"""A model's order, ties and kinds of layer, which its safetensors file has lost.

transformers builds the model without weights, offline, in a process of its own. Only its own
classes are used, never code that comes with a model.
"""

import contextlib
import importlib.util
import json
import os
import site
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from polyopt.checkpoint.info import Fusion, Layer
from polyopt.model.arrays import Shape
from polyopt.trainers.model_config import Config, attention_rows, by_key_head

ADAPTER_CONFIG, ADAPTER_PREFIX = "adapter_config.json", "base_model.model."
_TIMEOUT_SECONDS = 120
_OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}


class ModelTensor(NamedTuple):
    """One tensor of the model. It has several names if it is tied."""

    names: list[str]
    shape: Shape
    layer: Layer
    decays: bool
    parameter: bool


class ModelInfo(NamedTuple):
    """`places` maps a saved key to its live name, with a slice's offset, shape and strides."""

    config: dict[str, Any]
    tensors: list[ModelTensor]
    places: dict[str, list[Any]]


class ModelBuildError(Exception):
    """transformers could not build the model, for the reason given."""


def description_of(answer: Mapping[str, Any]) -> ModelInfo:
    if "error" in answer:
        raise ModelBuildError(f"transformers cannot build the model ({answer['error']!r})")
    tensors = [ModelTensor(**each | {"shape": tuple(each["shape"])}) for each in answer["tensors"]]
    return ModelInfo(answer["config"], tensors, answer["places"])


def _module_path(inputs: Iterable[Path]) -> list[str]:
    """Return this process's module path, without the working directory and the run's folders.

    A module that came with a checkpoint must not be imported in the place of a library. Such a
    folder stays only if this process has imported transformers from it.
    """
    avoided = {Path.cwd(), *((x if x.is_dir() else x.parent).resolve() for x in inputs)}
    if imported := getattr(sys.modules.get("transformers"), "__file__", None):
        avoided.discard(Path(imported).parents[1].resolve())
    entries = [Path(each).resolve() for each in sys.path if isinstance(each, str)]
    return [str(each) for each in entries if each not in avoided]


@contextlib.contextmanager
def model_describer(
    inputs: Iterable[Path] = (),
) -> Iterator[Callable[[Mapping[str, Any]], ModelInfo]]:
    """Start the process, and yield a function to query it once. `inputs` are the run's paths."""

    def describe(query: Mapping[str, Any]) -> ModelInfo:
        if process is None:
            raise ModelBuildError("transformers is not installed here")
        try:
            printed, _ = process.communicate(json.dumps(query).encode() + b"\n", _TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise ModelBuildError(f"transformers took more than {_TIMEOUT_SECONDS} s") from None
        if process.returncode:
            return description_of({"error": "it crashed"})
        return description_of(json.loads(printed.splitlines()[-1]))

    if importlib.util.find_spec("transformers") is None:
        process = None
        yield describe
        return
    # -E ignores PYTHONPATH, which may name the working directory. The script sets its own path.
    flags = ["-E"] if site.ENABLE_USER_SITE else ["-E", "-s"]
    script = Path(__file__).with_name("model_script.py")
    command = [sys.executable, *flags, str(script), *_module_path(inputs)]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | _OFFLINE, **pipes) as process:
        try:
            yield describe
        finally:
            process.kill()


def fusions(config: Config, keys: Iterable[str]) -> dict[str, Fusion]:
    """Return the fused qkv layouts of the models whose tensor names do not show them."""
    kind = config.get("model_type")
    if kind not in ("phi3", "gpt_neox"):
        return {}
    fusion = Fusion(attention_rows(config)) if kind == "phi3" else by_key_head(config)
    return {
        key: fusion for key in keys if key.endswith((".qkv_proj.weight", ".query_key_value.weight"))
    }


def with_adapters(tensors: Iterable[ModelTensor], rank: int) -> Iterator[ModelTensor]:
    """Yield the tensors with those that LoRA could add, in the order in which peft lists them."""
    waiting: list[ModelTensor] = []
    for each in tensors:
        layer = each.names[0].rpartition(".")[0]
        if waiting and not waiting[0].names[0].startswith(f"{layer}.lora_"):
            yield from waiting
            waiting = []
        yield each
        if each.layer in ("linear", "in-out"):
            rows, columns = each.shape[::-1] if each.layer == "in-out" else each.shape
            shapes = {"A": (rank, columns), "B": (rows, rank)}
            waiting = [
                ModelTensor([f"{layer}.lora_{part}.weight"], shape, "linear", each.decays, True)
                for part, shape in shapes.items()
            ]
    yield from waiting
