"""The tensors of PaddleNLP's models, with the names that Paddle generates in a new process."""

import re
from collections import Counter
from typing import Any

from polyopt.checkpoint.info import Fusion, Layer
from polyopt.checkpoint.weights import Weight
from polyopt.model.arrays import Shape
from polyopt.trainers.destination import planned
from polyopt.trainers.model_config import Config, attention_rows, by_key_head, identifier, size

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
    """`embedding` is the shape of the table of words. A head is stored like it, or turned."""
    if len(shape) != 2:
        return None
    if _EMBEDDING.fullmatch(key):
        return "embedding"
    if key.endswith("lm_head.weight") and embedding and embedding[0] != embedding[1]:
        return "plain" if shape == embedding else "linear"
    return "linear" if LINEAR.fullmatch(key) or ADAPTER.fullmatch(key) else None


def word_table(shapes: dict[str, Shape]) -> str | None:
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
        self.weights, self._made = list[Weight](), Counter[str]()

    def add(
        self, name: str, kind: str, shape: Shape, layer: Layer, bias: int = 0, **more: Any
    ) -> Weight:
        generated, self._made[kind] = f"{kind}_{self._made[kind]}", self._made[kind] + 1
        weight = planned(
            [f"{name}.weight"],
            shape,
            layer,
            layer == "linear",
            generated=f"{generated}.w_0",
            **more,
        )
        self.weights += [weight]
        self.weights += (
            [planned([f"{name}.bias"], (bias,), "plain", generated=f"{generated}.b_0")]
            if bias
            else []
        )
        return weight

    def linear(
        self, name: str, inputs: int, outputs: int, bias: bool = True, **more: Any
    ) -> Weight:
        return self.add(name, "linear", (inputs, outputs), "linear", outputs * bias, **more)


def _tie(weight: Weight, key: str) -> None:
    weight.keys, weight.names = [*weight.keys, key], [*weight.names, key]


def _labels(config: Config) -> int:
    return int(config.get("num_labels") or len(config.get("id2label") or "01"))


def _bert(config: Config, head: str) -> list[Weight] | None:
    made, width, inner = _Builder(), size(config, "hidden_size"), size(config, "intermediate_size")
    root = "" if head == "Model" else "bert."

    def norm(name: str) -> None:
        made.add(name, "layer_norm", (width,), "norm", width)

    tables = {
        "word": "vocab_size",
        "position": "max_position_embeddings",
        "token_type": "type_vocab_size",
    }
    for name, key in tables.items():
        made.add(
            f"{root}embeddings.{name}_embeddings",
            "embedding",
            (size(config, key), width),
            "embedding",
        )
    norm(f"{root}embeddings.layer_norm")
    for block in (f"{root}encoder.layers.{at}" for at in range(size(config, "num_hidden_layers"))):
        for name in ("q", "k", "v", "out"):
            made.linear(f"{block}.self_attn.{name}_proj", width, width)
        made.linear(f"{block}.linear1", width, inner)
        made.linear(f"{block}.linear2", inner, width)
        norm(f"{block}.norm1")
        norm(f"{block}.norm2")
    made.linear(f"{root}pooler.dense", width, width)
    if head in _HEADS:
        made.linear("classifier", width, _HEADS[head] or _labels(config))
    elif head in ("MaskedLM", "PreTraining", "Pretraining") and config.get(
        "tie_word_embeddings", True
    ):
        made.linear("cls.predictions.transform", width, width)
        norm("cls.predictions.layer_norm")
        made.weights.remove(
            made.linear("cls.predictions.decoder", width, size(config, "vocab_size"))
        )
        made.weights[-1].keys = made.weights[-1].names = ["cls.predictions.decoder_bias"]
        _tie(made.weights[-1], "cls.predictions.decoder.bias")
        _tie(made.weights[0], "cls.predictions.decoder.weight")
        if head != "MaskedLM":
            made.linear("cls.seq_relationship", width, 2)
    elif head != "Model":
        return None
    return made.weights


def _decoder(config: Config, head: str) -> list[Weight] | None:
    made, width, inner = _Builder(), size(config, "hidden_size"), size(config, "intermediate_size")
    family, rows = config["model_type"], attention_rows({**config, "head_dim": None})
    root, biased = "" if head == "Model" else f"{family}.", family == "qwen2"

    def norm(name: str) -> None:
        made.add(name, "create_parameter", (width,), "norm")

    words = made.add(
        f"{root}embed_tokens", "embedding", (size(config, "vocab_size"), width), "embedding"
    )
    for block in (f"{root}layers.{at}" for at in range(size(config, "num_hidden_layers"))):
        if config.get("fuse_attention_qkv"):
            made.linear(
                f"{block}.self_attn.qkv_proj", width, sum(rows), biased, fusion=by_key_head(config)
            )
        for name, length in zip(
            "" if config.get("fuse_attention_qkv") else "qkv", rows, strict=False
        ):
            made.linear(f"{block}.self_attn.{name}_proj", width, length, biased)
        made.linear(f"{block}.self_attn.o_proj", width, width, False)
        if config.get("fuse_attention_ffn"):
            made.linear(
                f"{block}.mlp.gate_up_fused_proj",
                width,
                2 * inner,
                False,
                fusion=Fusion((inner, inner)),
            )
        for name in () if config.get("fuse_attention_ffn") else ("gate", "up"):
            made.linear(f"{block}.mlp.{name}_proj", width, inner, False)
        made.linear(f"{block}.mlp.down_proj", inner, width, False)
        norm(f"{block}.input_layernorm")
        norm(f"{block}.post_attention_layernorm")
    norm(f"{root}norm")
    if head == "CausalLM" and config.get("tie_word_embeddings"):
        _tie(words, "lm_head.weight")
    elif head == "CausalLM":
        kind = "qwen2lm_head" if biased else "llama_lm_head"
        made.add("lm_head", kind, (width, size(config, "vocab_size")), "linear")
    elif (family, head) == ("qwen2", "SequenceClassification"):
        made.linear("score", width, _labels(config), False)
    elif head != "Model":
        return None
    return made.weights


FAMILIES = {"bert": _bert, "llama": _decoder, "qwen2": _decoder}


def structure(config: Config, most: int) -> list[Weight] | None:
    """Return the tensors of a model that is known here, and has at most so many blocks."""
    build, name = FAMILIES.get(config.get("model_type", "")), identifier(config) or ""
    if not build or config.get("fuse") or size(config, "num_hidden_layers") > most:
        return None
    return build(config, "Model" if name.endswith("Model") else name.partition("For")[2])


def with_adapters(model: list[Weight], rank: int) -> list[Weight]:
    """Return what a LoRAModel may save: any of the tensors, and an adapter for any Linear."""
    found = []
    for each in model:
        each.optional, each.generated, layer = True, None, each.keys[0].removesuffix("weight")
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
