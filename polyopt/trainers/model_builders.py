"""Build a model from its config.json, with a model library's own class. The library is imported."""

import importlib
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from polyopt.trainers.hugging_face import reader as hugging_face
from polyopt.trainers.model_comparison import library_of
from polyopt.trainers.model_config import Config, model_class_name
from polyopt.trainers.paddlenlp import reader as paddlenlp
from polyopt.trainers.paddlenlp.config import FUSE_KEYS, PADDLEFORMERS, PADDLENLP, model_code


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
    package = PADDLEFORMERS.package if library_of(config) is PADDLEFORMERS else PADDLENLP.package
    cls, settings = _configured(f"{package}.transformers", "PretrainedModel", config)
    settings.update({key: config[key] for key in FUSE_KEYS if key in config})  # Llama's drops them.
    model = cls(settings)
    exec("\n".join(model_code(config)), {"model": model})  # These lines hold nothing from a file.
    return model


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
        keys = ["input_ids", *(["decoder_input_ids"] if config.get("is_encoder_decoder") else [])]
        return {key: random.choice(tokens, (2, length)) for key in keys}
    shape = (2, config["num_channels"], config["image_size"], config["image_size"])
    return {"pixel_values": random.standard_normal(shape, np.float32)}
