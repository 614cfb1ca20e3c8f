"""Ask transformers what a safetensors file has lost: the order, the ties and the kinds of layer.

The model is built without weights, offline, in a process of its own. Only transformers' own
classes are used, never code that comes with a model.
"""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

_PATIENCE = 120  # seconds
_OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}


def describe(config: Path) -> list[tuple[list[str], Any]] | None:
    """Return each parameter's names and kind of layer, in order, or None if that fails."""
    if importlib.util.find_spec("transformers") is None:
        return None
    # -I keeps this folder, and the user's, off the module path.
    command = [sys.executable, "-I", __file__, str(config.resolve())]
    try:
        done = subprocess.run(
            command, env=os.environ | _OFFLINE, capture_output=True, check=True, timeout=_PATIENCE
        )
    except subprocess.SubprocessError:
        return None
    return [(names, layer) for names, layer in json.loads(done.stdout.splitlines()[-1])]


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
    given = json.loads(Path(sys.argv[1]).read_bytes(), object_hook=_without_implementations)
    print("\n" + json.dumps(_parameters(given)))
