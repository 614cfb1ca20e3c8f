"""The tensors of PaddleNLP's models, with the names that Paddle generates in a new process."""

import re
from collections import Counter
from typing import Any

from polyopt.checkpoint.info import Fusion, Layer
from polyopt.checkpoint.weights import Weight
from polyopt.model.arrays import Shape
from polyopt.trainers.destination import planned
from polyopt.trainers.model_config import (
    Config,
    attention_rows,
    by_key_head,
    model_class_name,
    size,
)

_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|\w*_embeddings?)\.weight")
LINEAR = re.compile(
    r"(.*\.)?(\w*_proj|linear\d?|dense|classifier|score|transform|seq_relationship)\.weight"
)
ADAPTER = re.compile(r".*\.lora_[AB]")
GATE_UP = re.compile(r".*\.(gate_up_fused|up_gate)_proj\.(weight|bias)")
_HEADS = {
    "SequenceClassification": None,
    "TokenClassification": None,
    "QuestionAnswering": 2,
    "MultipleChoice": 1,
}


def undecayed(weight: Weight) -> bool:
    return any(word in weight.keys[0] for word in ("bias", "norm"))


def layer_of(key: str, shape: Shape, embedding: Shape | None) -> Layer | None:
    """`embedding` is the word embedding's shape. A head is stored like it, or transposed."""
    if len(shape) != 2:
        return None
    if _EMBEDDING.fullmatch(key):
        return "embedding"
    if key.endswith("lm_head.weight") and embedding and embedding[0] != embedding[1]:
        return "plain" if shape == embedding else "linear"
    return "linear" if LINEAR.fullmatch(key) or ADAPTER.fullmatch(key) else None


def word_embedding_key(shapes: dict[str, Shape]) -> str | None:
    return next(
        (k for k in shapes if k.endswith(("embed_tokens.weight", "word_embeddings.weight"))), None
    )


def fusion_of(key: str, shape: Shape, config: Config | None) -> Fusion | None:
    if GATE_UP.fullmatch(key) and len(shape) == 2:
        return Fusion((shape[1] // 2,) * 2)
    decoder = config and "num_key_value_heads" in config
    return by_key_head(config) if config and decoder and key.endswith(".qkv_proj.weight") else None


class _Builder:
    """Makes layers in the order in which the model's constructor does."""

    def __init__(self) -> None:
        self.weights, self._counts = list[Weight](), Counter[str]()

    def add(
        self, name: str, kind: str, shape: Shape, layer: Layer, bias: int = 0, **more: Any
    ) -> Weight:
        generated = f"{kind}_{self._counts[kind]}"
        self._counts[kind] += 1
        weight = planned(
            [f"{name}.weight"],
            shape,
            layer,
            layer == "linear",
            generated=f"{generated}.w_0",
            **more,
        )
        self.weights += [weight]
        if bias:
            self.weights.append(
                planned([f"{name}.bias"], (bias,), "plain", generated=f"{generated}.b_0")
            )
        return weight

    def linear(
        self, name: str, inputs: int, outputs: int, bias: bool = True, **more: Any
    ) -> Weight:
        return self.add(name, "linear", (inputs, outputs), "linear", outputs if bias else 0, **more)


def _tie(weight: Weight, key: str) -> None:
    weight.keys, weight.names = [*weight.keys, key], [*weight.names, key]


def _labels(config: Config) -> int:
    return int(config.get("num_labels") or len(config.get("id2label") or "01"))


def _bert(config: Config, head: str) -> list[Weight] | None:
    builder = _Builder()
    width = size(config, "hidden_size")
    inner = size(config, "intermediate_size")
    root = "" if head == "Model" else "bert."

    def norm(name: str) -> None:
        builder.add(name, "layer_norm", (width,), "norm", width)

    tables = {
        "word": "vocab_size",
        "position": "max_position_embeddings",
        "token_type": "type_vocab_size",
    }
    for name, key in tables.items():
        builder.add(
            f"{root}embeddings.{name}_embeddings",
            "embedding",
            (size(config, key), width),
            "embedding",
        )
    norm(f"{root}embeddings.layer_norm")
    for block in (f"{root}encoder.layers.{at}" for at in range(size(config, "num_hidden_layers"))):
        for name in ("q", "k", "v", "out"):
            builder.linear(f"{block}.self_attn.{name}_proj", width, width)
        builder.linear(f"{block}.linear1", width, inner)
        builder.linear(f"{block}.linear2", inner, width)
        norm(f"{block}.norm1")
        norm(f"{block}.norm2")
    builder.linear(f"{root}pooler.dense", width, width)
    if head in _HEADS:
        builder.linear("classifier", width, _HEADS[head] or _labels(config))
    elif head in ("MaskedLM", "PreTraining", "Pretraining") and config.get(
        "tie_word_embeddings", True
    ):
        builder.linear("cls.predictions.transform", width, width)
        norm("cls.predictions.layer_norm")
        builder.weights.remove(
            builder.linear("cls.predictions.decoder", width, size(config, "vocab_size"))
        )
        builder.weights[-1].keys = builder.weights[-1].names = ["cls.predictions.decoder_bias"]
        _tie(builder.weights[-1], "cls.predictions.decoder.bias")
        _tie(builder.weights[0], "cls.predictions.decoder.weight")
        if head != "MaskedLM":
            builder.linear("cls.seq_relationship", width, 2)
    elif head != "Model":
        return None
    return builder.weights


def _decoder(config: Config, head: str) -> list[Weight] | None:
    builder = _Builder()
    width = size(config, "hidden_size")
    inner = size(config, "intermediate_size")
    family, rows = config["model_type"], attention_rows({**config, "head_dim": None})
    root, biased = "" if head == "Model" else f"{family}.", family == "qwen2"

    def norm(name: str) -> None:
        builder.add(name, "create_parameter", (width,), "norm")

    embedding = builder.add(
        f"{root}embed_tokens", "embedding", (size(config, "vocab_size"), width), "embedding"
    )
    for block in (f"{root}layers.{at}" for at in range(size(config, "num_hidden_layers"))):
        if config.get("fuse_attention_qkv"):
            builder.linear(
                f"{block}.self_attn.qkv_proj", width, sum(rows), biased, fusion=by_key_head(config)
            )
        else:
            for name, length in zip("qkv", rows, strict=True):
                builder.linear(f"{block}.self_attn.{name}_proj", width, length, biased)
        builder.linear(f"{block}.self_attn.o_proj", width, width, False)
        if config.get("fuse_attention_ffn"):
            builder.linear(
                f"{block}.mlp.gate_up_fused_proj",
                width,
                2 * inner,
                False,
                fusion=Fusion((inner, inner)),
            )
        else:
            for name in ("gate", "up"):
                builder.linear(f"{block}.mlp.{name}_proj", width, inner, False)
        builder.linear(f"{block}.mlp.down_proj", inner, width, False)
        norm(f"{block}.input_layernorm")
        norm(f"{block}.post_attention_layernorm")
    norm(f"{root}norm")
    if head == "CausalLM" and config.get("tie_word_embeddings"):
        _tie(embedding, "lm_head.weight")
    elif head == "CausalLM":
        kind = "qwen2lm_head" if biased else "llama_lm_head"
        builder.add("lm_head", kind, (width, size(config, "vocab_size")), "linear")
    elif (family, head) == ("qwen2", "SequenceClassification"):
        builder.linear("score", width, _labels(config), False)
    elif head != "Model":
        return None
    return builder.weights


FAMILIES = {"bert": _bert, "llama": _decoder, "qwen2": _decoder}


def structure(config: Config, max_blocks: int) -> list[Weight] | None:
    """Return the tensors of a model that is known here, and has at most `max_blocks` blocks."""
    build = FAMILIES.get(config.get("model_type", ""))
    name = model_class_name(config) or ""
    if not build or config.get("fuse") or size(config, "num_hidden_layers") > max_blocks:
        return None
    return build(config, "Model" if name.endswith("Model") else name.partition("For")[2])


def with_adapters(model: list[Weight], rank: int) -> list[Weight]:
    """Return what a LoRAModel may save: any of the tensors, and an adapter for any Linear."""
    found = []
    for each in model:
        each.optional = True
        each.generated = None
        layer = each.keys[0].removesuffix("weight")
        inputs, outputs = each.array.shape[0], each.array.shape[-1]
        shapes = (
            {"A": (inputs, rank), "B": (rank, outputs)} if LINEAR.fullmatch(each.keys[0]) else {}
        )
        found += [each] + [
            planned(
                [f"{layer}lora_{x}"],
                shape,
                "linear",
                True,
                names=[f"{layer}lora_{x}.weight"],
                optional=True,
            )
            for x, shape in shapes.items()
        ]
    return found
