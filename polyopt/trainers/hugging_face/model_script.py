"""A script that describes the model of a config.json. It imports no polyopt.

It reads one line of JSON: the configuration or the name of a base model, perhaps a class or a
task, the keys of saved weights, and whether they have a head of their own.
It prints one: each tensor in order, and where it was saved. Its arguments are the module path.
"""

import contextlib
import gc
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

_TASKS = {
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "SEQ_2_SEQ_LM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES",
    "FEATURE_EXTRACTION": "MODEL_MAPPING_NAMES",
}
# Each is a Linear without a bias, of a class of its own.
_ROUTERS = ("MixtralTopKRouter", "Qwen2MoeTopKRouter", "Qwen3MoeTopKRouter")


def _without_implementations(settings: dict[str, Any]) -> dict[str, Any]:
    """Such a setting can name a kernel to be fetched and run."""
    return {key: value for key, value in settings.items() if "implementation" not in key}


def _settings(asked: dict[str, Any]) -> Any:
    import transformers
    from transformers.models.auto import modeling_auto

    settings = asked.get("config") or json.loads(
        Path(transformers.utils.cached_file(asked["base"], "config.json")).read_bytes(),  # type: ignore[attr-defined,arg-type]
        object_hook=_without_implementations,
    )
    if asked.get("class") or asked.get("task") in _TASKS:
        by_type = getattr(modeling_auto, _TASKS.get(asked.get("task", ""), "MODEL_MAPPING_NAMES"))
        settings["architectures"] = [asked.get("class") or by_type[settings["model_type"]]]
    return settings


def _model(settings: dict[str, Any], own_head: bool) -> Any:
    """transformers ties T5 whatever its configuration says, unless the files have another head."""
    import torch
    import transformers

    cls = getattr(transformers, settings["architectures"][0])
    if "auto_map" in settings or not issubclass(cls, transformers.PreTrainedModel):
        raise ValueError("it is not one of transformers' own models")
    config = cls.config_class(**json.loads(json.dumps(settings)))
    config._attn_implementation = "eager"
    with torch.device("meta"):
        model = cls(config)
        if own_head and hasattr(model, "lm_head"):
            model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.lm_head.weight))
    return model


def _tensors(model: Any) -> list[dict[str, Any]]:
    import torch
    import transformers
    from transformers.pytorch_utils import Conv1D

    layers = {torch.nn.Linear: "linear", Conv1D: "in-out", torch.nn.Embedding: "embedding"}
    trainer: Any = transformers.Trainer
    decayed = set(trainer.get_decay_parameter_names(None, model))
    found: dict[int, dict[str, Any]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        module = model.get_submodule(name.rpartition(".")[0])
        kinds = [layer for kind, layer in layers.items() if isinstance(module, kind)]
        kinds += ["linear"] if type(module).__name__ in _ROUTERS else []
        row = {
            "names": [],
            "shape": list(tensor.shape),
            "layer": kinds[0] if kinds and tensor is module.weight else "unstated",
            "decays": name in decayed,
            "parameter": isinstance(tensor, torch.nn.Parameter),
        }
        found.setdefault(id(tensor), row)["names"].append(name)
    return list(found.values())


def _places(model: Any, keys: list[str]) -> dict[str, Any]:
    """Return the live name of each saved tensor, and where it lies in that if it is a piece.

    Saving splits some tensors. With copying switched off, each piece is a view with an offset.
    """
    import torch

    live = model.state_dict()
    others = [key for key in keys if key not in live]
    if not (others and importlib.util.find_spec("transformers.core_model_loading")):
        return {}
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    class Views(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            copies = func in (torch.Tensor.contiguous, torch.Tensor.clone)
            return args[0] if copies else func(*args, **kwargs or {})

    changes = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in changes if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in changes if isinstance(each, loading.WeightConverter)]
    places, cut = dict[str, Any](), set()
    for key in others:
        name, converter = loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, live
        )
        if name in live and converter:
            cut.add(name)
        elif name in live:
            places[key] = [name]
    for name in cut:
        whole = torch.empty(live[name].shape, device="meta")
        with Views():
            pieces = loading.revert_weight_conversion(model, {name: whole})
        for key, piece in pieces.items():
            if piece._base is whole:
                places[key] = [name, piece.storage_offset(), piece.shape, piece.stride()]
    return places


def answer_to(question: str) -> str:
    """Answer a line of JSON with another."""
    try:
        asked = json.loads(question, object_hook=_without_implementations)
        model = _model(settings := _settings(asked), asked.get("own_head", False))
        places = _places(model, asked.get("keys", []))
        return json.dumps({"config": settings, "tensors": _tensors(model), "places": places})
    except Exception as error:
        return json.dumps({"error": f"{type(error).__name__}: {error}"[:300]})


if __name__ == "__main__":
    sys.path[:] = sys.argv[1:]
    gc.disable()  # Collecting takes a quarter of the time of these imports.
    with contextlib.suppress(Exception):  # The answer will meet the same error, and report it.
        import transformers.trainer  # noqa: F401  # It takes seconds, which the caller spends reading.
    print("\n" + answer_to(sys.stdin.readline()), flush=True)
    os._exit(0)  # Unloading torch takes most of a second.
