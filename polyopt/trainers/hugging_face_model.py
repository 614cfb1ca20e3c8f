"""A script that prints the parameters of the model in a config.json. It imports no polyopt."""

import gc
import json
import os
import sys
from pathlib import Path
from typing import Any


def _parameters(settings: dict[str, Any]) -> list[tuple[list[str], str]]:
    import torch
    import transformers
    from transformers.pytorch_utils import Conv1D

    cls = getattr(transformers, settings["architectures"][0])
    if "auto_map" in settings or not issubclass(cls, transformers.PreTrainedModel):
        sys.exit("not one of transformers' own models")
    config = cls.config_class(**settings)
    config._attn_implementation = "eager"
    with torch.device("meta"):
        model = cls(config)
    layers = {torch.nn.Linear: "linear", Conv1D: "in-out", torch.nn.Embedding: "embedding"}
    found: dict[int, tuple[list[str], str]] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        module = model.get_submodule(name.rpartition(".")[0])
        kinds = [layer for kind, layer in layers.items() if isinstance(module, kind)]
        layer = kinds[0] if kinds and param is module.weight else "unstated"
        found.setdefault(id(param), ([], layer))[0].append(name)
    return list(found.values())


def _without_implementations(settings: dict[str, Any]) -> dict[str, Any]:
    """Such a setting can name a kernel to be fetched and run."""
    return {key: value for key, value in settings.items() if "implementation" not in key}


if __name__ == "__main__":
    gc.disable()  # Collecting takes a quarter of the time of these imports.
    given = json.loads(Path(sys.argv[1]).read_bytes(), object_hook=_without_implementations)
    print("\n" + json.dumps(_parameters(given)), flush=True)
    os._exit(0)  # Unloading torch takes most of a second.
