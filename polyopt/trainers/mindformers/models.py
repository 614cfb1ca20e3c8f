"""The tensors of MindFormers' GPTModel, on which its newer language models are built."""

import re
from collections.abc import Collection, Mapping, Sequence

from polyopt.checkpoint.info import Fusion, Layer
from polyopt.checkpoint.weights import Weight
from polyopt.formats.schema import FieldError
from polyopt.model.arrays import Shape
from polyopt.trainers.destination import planned
from polyopt.trainers.model_config import Config, attention_rows, by_key_head, size

LAYOUT_KEYS = ("use_interleaved_weight_layout_mlp", "use_contiguous_weight_layout_attention")


def undecayed(weight: Weight) -> bool:
    return weight.array.ndim == 1 or weight.keys[0].endswith(".bias")


def layer_of(key: str, shape: Shape) -> Layer | None:
    """Its language models keep every Linear as (out, in), but for the experts."""
    layer, _, leaf = key.rpartition(".")
    if len(shape) != 2 or "expert" in key:
        return None
    if "embedding" in leaf or layer.endswith("word_embeddings"):
        return "embedding"
    linear = r"(.*\.)?(linear_\w+|output_layer|lm_head|w[qkvo123])"
    return "linear" if leaf == "weight" and re.fullmatch(linear, layer) else None


def fusions(shapes: Mapping[str, Shape], config: Config) -> dict[str, Fusion]:
    """Find fused layouts. By default qkv is interleaved by key head, and gate and up by row."""

    def columns(key: str, layer: str, sibling: str) -> int:
        other = key.replace(layer, sibling)
        if len(shapes[key]) != 2 or len(shapes.get(other, ())) != 2:
            raise FieldError(f"{key!r} and {other!r} must both be matrices")
        return shapes[other][1]

    found = {}
    for key, shape in shapes.items():
        if key.endswith("mlp.linear_fc1.weight") and 2 * columns(key, "fc1", "fc2") == shape[0]:
            half = shape[0] // 2
            found[key] = Fusion(
                (half, half), half if config.get("use_interleaved_weight_layout_mlp", True) else 1
            )
        elif key.endswith(".linear_qkv.weight"):
            queries = columns(key, "qkv", "proj")
            norm = shapes.get(key.replace("linear_qkv", "q_layernorm"))
            heads = config.get("num_attention_heads") or 2**62  # Unknown heads give a width of 0.
            width = norm[0] if norm else config.get("head_dim") or queries // heads
            keys = (shape[0] - queries) // 2
            if config.get("use_contiguous_weight_layout_attention"):
                found[key] = Fusion((queries, keys, keys))
            elif width:
                found[key] = Fusion((queries, keys, keys), keys // width)
    return found


def is_gpt(model: Sequence[Weight]) -> bool:
    return any(".self_attention.linear_qkv." in each.keys[0] for each in model)


def completed(model: list[Weight], config: Config) -> list[Weight]:
    """Add to a template what its names tell, if it was read as a bare file of MindSpore's."""
    found = fusions({each.keys[0]: each.array.shape for each in model}, config)
    for each in model:
        each.fusion = each.fusion or found.get(each.keys[0])
        if each.layer == "unstated":
            each.layer = layer_of(each.keys[0], each.array.shape) or each.layer
    return model


def structure(config: Config, names: Collection[str], tied: bool) -> list[Weight]:
    """List the tensors. The run's `names` show whether its attention has biases and norms."""
    width = size(config, "hidden_size")
    inner = size(config, "intermediate_size")
    rows = attention_rows(config)
    embedding_shape = size(config, "vocab_size"), width
    biased = any(name.endswith(("k_proj.bias", "qkv_proj.bias", "qkv.bias")) for name in names)
    normed = any(name.endswith(("k_norm.weight", "k_layernorm.weight")) for name in names)
    model = [planned(["embedding.word_embeddings.weight"], embedding_shape, "embedding")]
    for block in (
        f"decoder.layers.{at}" for at in range(min(size(config, "num_hidden_layers"), len(names)))
    ):
        attention = f"{block}.self_attention"
        head = (rows[1] // by_key_head(config).blocks,)
        model += [
            planned([f"{block}.input_layernorm.weight"], (width,), "plain"),
            planned([f"{attention}.linear_proj.weight"], (width, rows[0]), "linear"),
            planned(
                [f"{attention}.linear_qkv.weight"],
                (sum(rows), width),
                "linear",
                fusion=by_key_head(config),
            ),
        ]
        if biased:
            model.append(planned([f"{attention}.linear_qkv.bias"], (sum(rows),), "plain"))
        if normed:
            model += [planned([f"{attention}.{x}_layernorm.weight"], head, "plain") for x in "qk"]
        model += [
            planned([f"{block}.pre_mlp_layernorm.weight"], (width,), "plain"),
            planned(
                [f"{block}.mlp.linear_fc1.weight"],
                (2 * inner, width),
                "linear",
                fusion=Fusion((inner, inner), inner),
            ),
            planned([f"{block}.mlp.linear_fc2.weight"], (width, inner), "linear"),
        ]
    model += [planned(["decoder.final_layernorm.weight"], (width,), "plain")]
    if not tied:
        model.append(planned(["output_layer.weight"], embedding_shape, "linear"))
    return model
