"""What the name of a tensor tells in the models of PaddleNLP and PaddleFormers."""

import re

from polyopt.checkpoint.info import Fusion, Layer
from polyopt.checkpoint.weights import Weight
from polyopt.model.arrays import Shape
from polyopt.trainers.destination import planned
from polyopt.trainers.model_config import (
    Config,
    by_key_head,
)

_EMBEDDING = re.compile(
    r"(.*\.)?(embed_tokens|\w*_embeddings?|shared|relative_attention_bias)\.weight"
)
LINEAR = re.compile(
    r"(.*\.)?(\w*_proj|linear\d?|dense|classifier|score|transform|seq_relationship"
    r"|(Self|EncDec)Attention\.[qkvo]|DenseReluDense\.w\w+|experts\.\d+\.w[123]"
    r"|(mlp|block_sparse_moe)\.gate|shared_expert_gate)\.weight"
)
ADAPTER = re.compile(r".*\.lora_[AB]")
GATE_UP = re.compile(r".*\.(gate_up_fused|up_gate)_proj\.(weight|bias)")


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
    endings = "shared.weight", "embed_tokens.weight", "word_embeddings.weight"
    return next((key for ending in endings for key in shapes if key.endswith(ending)), None)


def fusion_of(key: str, shape: Shape, config: Config | None) -> Fusion | None:
    if GATE_UP.fullmatch(key) and len(shape) == 2:
        return Fusion((shape[1] // 2,) * 2)
    decoder = config and ("num_key_value_heads" in config or config.get("model_type") == "gpt")
    return by_key_head(config) if config and decoder and key.endswith(".qkv_proj.weight") else None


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
