"""What MindFormers' GPTModel makes of a config.json, and of the model's section of a YAML file.

It lacks rope scaling, windows, `attention_bias` and `mlp_bias`. The YAML file overrides
config.json, so the resume.yaml that is written repeats the settings.
"""

from typing import Any

from polyopt.formats.schema import validated
from polyopt.options import Count, NonNegative, PositiveCount
from polyopt.trainers.model_config import Config
from polyopt.trainers.model_settings import NO_WINDOW, Library, family_of, with_plain_rope
from polyopt.trainers.settings import Settings

VERSION_KEY = "mindformers_version"
# The keys that it shares with transformers, and their types. It raises for one that it lacks.
_SHAPE: dict[str, Any] = {"model_type": str} | dict.fromkeys(
    (
        "vocab_size",
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "max_position_embeddings",
        "num_attention_heads",
        "num_key_value_heads",
        "head_dim",
    ),
    PositiveCount,
)
SETTINGS: dict[str, Any] = {
    "hidden_act": str,
    "rms_norm_eps": NonNegative,
    "rope_theta": NonNegative,
    "attention_dropout": NonNegative,
    "hidden_dropout": NonNegative,
    "tie_word_embeddings": bool,
    "pad_token_id": Count,
}
_KEPT = {*_SHAPE, *SETTINGS, "architectures", "initializer_range", "bos_token_id", "eos_token_id"}
_SYNONYMS = {
    "theta": "rope_theta",
    "rotary_base": "rope_theta",
    "layernorm_epsilon": "rms_norm_eps",
    "layer_norm_epsilon": "rms_norm_eps",
}
# Its own settings, and their values in a model that transformers can build.
_EXTRAS: dict[str, Any] = {
    "hidden_dropout": 0.0,
    "rope_scaling": None,  # Its YaRN has other arguments, and it has no other scaling.
    "window_size": None,
    "rotary_interleaved": False,
    "rotary_percent": 1.0,
    "rotary_seq_len_interpolation_factor": None,
    "position_embedding_type": "rope",
    "normalization": "RMSNorm",
    "apply_residual_connection_post_layernorm": False,
}
_Plain = str | bool | float | list[float] | None


def config_in(saved: Config | None, section: Settings) -> dict[str, Any] | None:
    """Return the run's configuration. `section`, the YAML file's model_config, overrides it."""
    if not (saved or "model_type" in section):
        return None
    hints = _SHAPE | SETTINGS
    stated = {
        name: section.get(key, hints[name])
        for key, name in (dict(zip(hints, hints, strict=True)) | _SYNONYMS).items()
        if key in section
    }
    for key in (each for each in _EXTRAS if each in section and each not in hints):
        stated[key] = validated(_Plain | dict[str, _Plain], section.raw(key), section.name(key))
    if isinstance(name := section.raw("architectures"), str):
        stated["architectures"] = [name]
    return {**(saved or {}), **stated, VERSION_KEY: None}


class MindFormers(Library):
    title = "MindFormers"
    families = ("llama", "mistral", "qwen2", "qwen3")
    extras = {key: x for key, x in _EXTRAS.items() if key != "rope_scaling"}  # noqa: RUF012

    def neutral(self, config: Config) -> dict[str, Any]:
        found = {k: x for k, x in config.items() if k not in _EXTRAS and k != VERSION_KEY}
        found = with_plain_rope(found) | {k: config[k] for k in ["rope_theta"] if k in config}
        if family_of(config) not in self.families:
            return found
        # Its attention_bias is that of q, k and v alone.
        fixed = {
            "rope_scaling": None,
            "is_causal": True,
            "attention_bias": False,
            "mlp_bias": False,
        }
        return found | NO_WINDOW | fixed

    def own(self, neutral: Config) -> dict[str, Any]:
        found = {key: x for key, x in neutral.items() if key in _KEPT and x is not None}
        biased = {"attention_bias": True} if family_of(neutral) == "qwen2" else {}
        return found | biased | {"hidden_dropout": 0.0, VERSION_KEY: None}

    def settings(self, config: Config) -> dict[str, Any]:
        scaling = config.get("rope_scaling")
        return super().settings(config) | ({"its rope_scaling": scaling} if scaling else {})

    def assumptions(self, config: Config) -> list[str]:
        return [
            "The labels are shifted where they need to be. transformers' causal models shift them "
            "inside, and MindFormers' GPTModel takes them already shifted.",
            "Inputs have pad_token_id only where the label is ignored. Without a loss_mask, "
            "MindFormers leaves those positions out of the loss.",
        ]


MINDFORMERS = MindFormers()
