"""Ask transformers what a safetensors file has lost: the order, the ties and the kinds of layer.

The model is built without weights, offline, in a process of its own. Only transformers' own
classes are used, never code that comes with a model.
"""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

# Waits for each parameter's names and kind of layer, in order. The list is empty if that fails.
Describe = Callable[[], list[tuple[list[str], Any]]]

_CONFIG = "config.json"
_PATIENCE = 120  # seconds
_OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}


@contextlib.contextmanager
def describing(paths: Iterable[Path]) -> Iterator[Describe]:
    """Start on the config.json among these files or folders, so that it overlaps their reading."""
    configs = [each / _CONFIG if each.is_dir() else each for each in paths]
    configs = [each for each in configs if each.name == _CONFIG and each.is_file()]
    if not configs or importlib.util.find_spec("transformers") is None:
        yield list
        return
    # -I keeps this folder, and the user's, off the module path.
    command = [sys.executable, "-I", __file__, str(configs[-1].resolve())]
    with subprocess.Popen(
        command, env=os.environ | _OFFLINE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:

        def describe() -> Any:
            try:
                printed, _ = process.communicate(timeout=_PATIENCE)
            except subprocess.TimeoutExpired:
                return []
            return [] if process.returncode else json.loads(printed.splitlines()[-1])

        try:
            yield describe
        finally:
            process.kill()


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
    print("\n" + json.dumps(_parameters(given)), flush=True)
    os._exit(0)  # Unloading torch takes most of a second.
