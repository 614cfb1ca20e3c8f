"""Read a model's config.json, whichever library saved it."""

import re
from collections.abc import Mapping
from typing import Any

from polyopt.checkpoint.architectures import DECODERS
from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.info import Fusion, Lora
from polyopt.checkpoint.match import without_tensors
from polyopt.checkpoint.weights import Weight
from polyopt.errors import listing
from polyopt.formats.schema import validated
from polyopt.options import Fraction, Positive, PositiveCount
from polyopt.trainers.inputs import CONFIG
from polyopt.trainers.settings import REQUIRED, Settings

Config = Mapping[str, Any]
_HEAD = re.compile(r"(.*\.)?(lm_head|decoder|output_layer)\.weight")
_UNUSED = [
    re.compile(each)
    for each in (
        r"\.pooler\.",  # PaddleNLP's BERT has one under every head.
        # Published weights have these from earlier releases of transformers.
        r"embeddings\.position_ids$",
        r"\.attn\.(masked_)?bias$",
        r"\.rotary_emb\.inv_freq$",
        r"\.EncDecAttention\.relative_attention_bias\.",
    )
]
_UNTIED = [each for each in DECODERS if each != "gemma"]  # by default


def model_class_name(config: Config) -> str | None:
    """Return the model's class, if its name is safe to put into generated code."""
    names = config.get("architectures")
    name = names[0] if isinstance(names, list | tuple) and names else None
    return name if isinstance(name, str) and name.isascii() and name.isidentifier() else None


def size(config: Config, key: str, default: Any = REQUIRED) -> int:
    """Return a width or a count, or raise an error that names the key."""
    return int(Settings.of(CONFIG, config).get(key, PositiveCount, default))


def lora_in(adapter: Settings, stabilized_key: str) -> Lora:
    """Read an adapter's configuration. peft and PaddleNLP have the same defaults."""
    return Lora(
        adapter.get("r", PositiveCount, 8),
        adapter.get("lora_alpha", Positive, 8.0),
        adapter.get("lora_dropout", Fraction, 0.0),
        adapter.get(stabilized_key, bool, False),
        adapter.get("base_model_name_or_path", str) or None,
    )


def key_heads(config: Config) -> int:
    return size(config, "num_key_value_heads", size(config, "num_attention_heads"))


def attention_rows(config: Config) -> tuple[int, int, int]:
    """Return the rows of q, k and v."""
    heads = size(config, "num_attention_heads")
    width = size(config, "head_dim", 0) or size(config, "hidden_size") // heads
    return heads * width, key_heads(config) * width, key_heads(config) * width


def by_key_head(config: Config) -> Fusion:
    """Return the fused qkv layout that keeps each key head's queries, key and value together."""
    return Fusion(attention_rows(config), key_heads(config))


def label_count(config: Config) -> int:
    labels = validated(dict[Any, Any], config.get("id2label") or {}, "id2label")
    return size(config, "num_labels", len(labels) or 2)


def expert_count(config: Config) -> int:
    return size(config, "num_local_experts", size(config, "num_experts", 1))


def is_tied(checkpoint: Checkpoint, config: Config) -> bool:
    """Return whether the embeddings are tied. A config omits its default, so the tensors decide."""
    for name, info in () if checkpoint.lora else checkpoint.tensors.items():
        if any(map(_HEAD.fullmatch, (name, *info.aliases))):
            return bool(info.aliases)
    return bool(config.get("tie_word_embeddings", config.get("model_type") not in _UNTIED))


def without_unused(checkpoint: Checkpoint, model: list[Weight], findings: Findings) -> Checkpoint:
    """Drop the untrained tensors that no model reads, if the target has none of their kind."""
    trained = {name for group in checkpoint.groups for name in group.parameters}
    idle = [
        name
        for pattern in _UNUSED
        if not any(pattern.search(each.keys[0]) for each in model)
        for name in checkpoint.tensors
        if pattern.search(name) and name not in trained
    ]
    if not idle:
        return checkpoint
    findings.dropped.append(f"{listing(idle)}, which does not train, and which the target lacks.")
    return without_tensors(checkpoint, idle)
