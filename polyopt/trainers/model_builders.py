"""Build a model from its config.json, with a model library's own class. The library is imported."""

import importlib
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from polyopt.trainers.hugging_face import reader as hugging_face
from polyopt.trainers.model_config import Config, model_class_name
from polyopt.trainers.paddlenlp import reader as paddlenlp


def _configured(module: str, base: str, config: Config) -> tuple[Any, Any]:
    library = importlib.import_module(module)
    cls = getattr(library, model_class_name(config) or "")
    if "auto_map" in config or not issubclass(cls, getattr(library, base)):
        raise ValueError("it is not one of the library's own models")
    # An implementation can name a kernel to be fetched and run. Both sides compute in float32.
    settings = json.loads(
        json.dumps(config),
        object_hook=lambda x: {k: x[k] for k in x if not k.endswith(("implementation", "dtype"))},
    )
    return cls, cls.config_class(**settings)


def _transformers(config: Config) -> Any:
    cls, settings = _configured(hugging_face.NAME, "PreTrainedModel", config)
    return cls(settings)


def _paddlenlp(config: Config) -> Any:
    cls, settings = _configured(f"{paddlenlp.NAME}.transformers", "PretrainedModel", config)
    settings.update(
        {k: x for k, x in config.items() if k.startswith("fuse_")}
    )  # Llama's drops them.
    return cls(settings)


# A trainer's name is that of its package.
BUILDERS: dict[str, Callable[[Config], Any]] = {
    hugging_face.NAME: _transformers,
    paddlenlp.NAME: _paddlenlp,
}


def random_batch(config: Config) -> dict[str, Any]:
    """Return keyword arguments for a text or image model. No token is padding."""
    random = np.random.default_rng(0)
    if "vocab_size" in config:
        tokens = np.setdiff1d(
            range(1, min(config["vocab_size"], 1000)), config.get("pad_token_id") or 0
        )
        length = min(16, config.get("max_position_embeddings", 16))
        return {"input_ids": random.choice(tokens, (2, length))}
    shape = (2, config["num_channels"], config["image_size"], config["image_size"])
    return {"pixel_values": random.standard_normal(shape, np.float32)}
