"""Find the layers and the attention heads that share one matrix of a live model."""

import contextlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from polyopt.checkpoint.info import Fusion
from polyopt.checkpoint.layer_names import QKV, words_of
from polyopt.checkpoint.weights import LINEAR, Weight
from polyopt.errors import CheckpointError
from polyopt.formats.schema import FieldError
from polyopt.trainers.hugging_face import model as hugging_face
from polyopt.trainers.mindformers import models as mindformers
from polyopt.trainers.model_config import size
from polyopt.trainers.paddlenlp import models as paddlenlp

# Under these names a matrix with three times as many outputs as inputs has q, then k, then v.
_THIRDS = ("qkv", "to_qkv", "c_attn", "in_proj_weight", "W_pack")
_BY_HEAD = ("bloom", "persimmon", "gpt_bigcode")  # These keep each head's q, k and v together.


def _layer_name(weight: Weight) -> str:
    return weight.keys[0].removesuffix(".weight").rpartition(".")[2]


def _settings(config: Any) -> dict[str, Any]:
    """Some configurations store the usual keys under other names, and translate attributes."""
    keys = (
        *("model_type", "hidden_size", "head_dim", "num_attention_heads", "num_key_value_heads"),
        *("use_interleaved_weight_layout_mlp", "use_contiguous_weight_layout_attention"),
        "multi_latent_attention",
    )
    return {key: x for key in keys if (x := getattr(config, key, None)) is not None}


class FusedLayers:
    """What a model's names, shapes, layers and configuration tell about its fused matrices.

    Args:
        weights: All of the model's tensors.
        layers: The model and its layers, with their names.
    """

    def __init__(self, weights: Sequence[Weight], layers: Iterable[tuple[str, Any]]) -> None:
        self._shapes = {each.keys[0]: each.spec.shape for each in weights}
        self._layers = dict(layers)
        # Wrappers add segments to the names of layers, but not to those of weights.
        self._layers |= {
            re.sub(r"^(module\.)+|\b_\w+\.|\._\w+$", "", name): layer
            for name, layer in self._layers.items()
        }

    def _nearest(self, weight: Weight, attribute: str) -> Any:
        """Return an attribute of the innermost layer around a weight that has it."""
        path = weight.keys[0].split(".")
        names = [".".join(path[:depth]) for depth in reversed(range(len(path)))]
        values = (getattr(self._layers.get(x), attribute, None) for x in (*names, "module"))
        return next((each for each in values if each is not None), None)

    def fusion(self, weight: Weight, outputs: int, inputs: int) -> Fusion | None:
        """Return the layers in a matrix, if it has several and their order is known."""
        # Under Paddle's tensor parallelism, each rank's slice has a share of every part.
        if getattr(weight.tensor, "is_distributed", False) is True:
            return None
        config = self._nearest(weight, "config")
        library, found = type(config).__module__.partition(".")[0], None
        with contextlib.suppress(CheckpointError, FieldError):  # The configuration lacks a size.
            found = self._stated(weight, library, _settings(config), outputs, inputs)
        if found is None or sum(found.sizes) != outputs:
            return None
        return found if all(x > 0 and x % found.blocks == 0 for x in found.sizes) else None

    def _stated(
        self, weight: Weight, library: str, config: Mapping[str, Any], outputs: int, inputs: int
    ) -> Fusion | None:
        key, name, kind = weight.keys[0], _layer_name(weight), config.get("model_type")
        # A plain matrix does not tell which of its axes has the outputs.
        if "gateup" in words_of(name) and (weight.layer in LINEAR or weight.array.ndim == 3):
            return Fusion((outputs // 2,) * 2, outputs // 2 if kind == "gpt_oss" else 1)
        if library == "mindformers" and name in ("linear_fc1", "linear_qkv"):
            if name == "linear_qkv" and config.get("multi_latent_attention"):
                return None
            prefix = key.removesuffix(f"{name}.weight")
            siblings = {k: x for k, x in self._shapes.items() if k.startswith(prefix)}
            return mindformers.fusions(siblings, dict(config)).get(key)
        if library in ("paddlenlp", "paddleformers") and name == "qkv_proj":
            return paddlenlp.fusion_of(key, weight.spec.shape, dict(config))
        if kind in _BY_HEAD and "qkv" in words_of(name):
            return Fusion((inputs,) * 3, size(dict(config), "num_attention_heads"))
        if name in _THIRDS and outputs == 3 * inputs:
            return Fusion((inputs,) * 3)
        return hugging_face.fusions(dict(config), [key]).get(key)

    def heads(self, weight: Weight, outputs: int, fusion: Fusion | None) -> int | None:
        """Return the number of heads in a projection of queries, keys or values, fused or not."""
        words = words_of(_layer_name(weight))
        if not (len(fusion.sizes) == len(QKV) if fusion else len(words) == 1 and words < {*QKV}):
            return None
        config = _settings(self._nearest(weight, "config"))
        width = self._nearest(weight, "head_dim") or config.get("head_dim")
        if not width and {"hidden_size", "num_attention_heads"} <= config.keys():
            width = config["hidden_size"] // config["num_attention_heads"]
        shares = [rows // fusion.blocks for rows in fusion.sizes] if fusion else [outputs]
        if not width or any(share % width for share in shares):
            raise ValueError(
                f"split='heads' needs a head size that divides the {outputs} outputs of "
                f"{weight.names[0]!r}, but the model gives {width}. Give its attention layer the "
                "attribute head_dim, or pass split='layers'."
            )
        return int(outputs // width)
