"""A Hugging Face Trainer's folder, whose safetensors file has lost order, ties and kinds of layer.

transformers builds the model without weights, offline, in a process of its own. Only its own
classes are used, never code that comes with a model.
"""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from polyopt.checkpoint.weights import Weight
from polyopt.frameworks.parts import different_steps

# Waits for each parameter's names and kind of layer, in order. The list is empty if that fails.
Describe = Callable[[], list[tuple[list[str], Any]]]

_CONFIG, _STATE, _SCALER = COMPANIONS = "config.json", "trainer_state.json", "scaler.pt"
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
    script = Path(__file__).with_name("hugging_face_model.py")
    command = [sys.executable, "-I", str(script), str(configs[-1].resolve())]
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


def described(weights: list[Weight], describe: Describe) -> list[Weight] | None:
    """Return the weights in the model's order, with its ties and layers, if it has them all."""
    by_key, parameters = {key: each for each in weights for key in each.keys}, describe()
    if not parameters or not all(by_key.keys() & names for names, _ in parameters):
        return None
    ordered: dict[Weight, None] = {}
    for names, layer in parameters:
        present = [by_key[name] for name in names if name in by_key]
        ordered |= dict.fromkeys(present)
        if len(set(present)) == 1:
            present[0].keys, present[0].names = list(names), list(names)
        if layer != "unstated":
            present[0].layer, present[0].evidence = layer, _CONFIG
    return list(ordered | dict.fromkeys(weights))


def check_step(companions: Mapping[str, Path], taken: int, read: Callable[[Path], Any]) -> None:
    """Raise unless the optimizer has taken the Trainer's steps, less any that a scaler skipped."""
    state = read(companions[_STATE]) if _STATE in companions else None
    total = state.get("global_step") if isinstance(state, dict) else None
    # float32 stops counting at 2^24.
    if type(total) is int and (
        total < taken or (taken < min(total, 2**24) and _SCALER not in companions)
    ):
        raise different_steps(f"the Trainer is at step {total} and the optimizer at {taken}")
