"""The settings of a config.json that decide what a model computes, in transformers' terms."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from polyopt.formats.schema import validated
from polyopt.trainers.model_config import Config, key_heads, label_count, model_class_name, size

_DECODER = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "attention_dropout": 0.0,
    "is_causal": True,
    "pad_token_id": None,
}
_ROUTER = {"output_router_logits": False, "router_aux_loss_coef": 0.001}
_QWEN_MIXTURE = _ROUTER | {"norm_topk_prob": False, "decoder_sparse_step": 1, "mlp_only_layers": []}
_ENCODER = {
    "num_attention_heads": 12,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "hidden_dropout_prob": 0.1,
    "attention_probs_dropout_prob": 0.1,
    "classifier_dropout": None,
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
    "problem_type": None,
}
# By model_type: the keys that transformers' model reads, but for its sizes, and their defaults.
DEFAULTS: dict[str, dict[str, Any]] = {
    "bert": _ENCODER | {"pad_token_id": 0},
    "roberta": _ENCODER | {"pad_token_id": 1},
    "gpt2": {
        "n_head": 12,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "attn_pdrop": 0.1,
        "embd_pdrop": 0.1,
        "resid_pdrop": 0.1,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    "t5": {
        "num_heads": 8,
        "d_kv": 64,
        "feed_forward_proj": "relu",
        "layer_norm_epsilon": 1e-6,
        "dropout_rate": 0.1,
        "relative_attention_max_distance": 128,
        "pad_token_id": 0,
        "decoder_start_token_id": None,
    },
    "llama": _DECODER | {"attention_bias": False, "mlp_bias": False},
    "mistral": _DECODER | {"sliding_window": 4096},
    "gemma": _DECODER
    | {"hidden_act": "gelu", "pad_token_id": 0, "head_dim": 256}
    | {"attention_bias": False, "use_bidirectional_attention": None},
    "qwen2": _DECODER,
    "qwen3": _DECODER | {"attention_bias": False, "head_dim": 128},
    "mixtral": _DECODER
    | _ROUTER
    | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None}
    | {"num_experts_per_tok": 2, "router_jitter_noise": 0.0},
    "qwen2_moe": _DECODER | _QWEN_MIXTURE | {"num_experts_per_tok": 4, "qkv_bias": True},
    "qwen3_moe": _DECODER | _QWEN_MIXTURE | {"num_experts_per_tok": 8, "attention_bias": False},
}
TANH_GELU = "gelu_new"
# Gemma's models read "gelu" as the tanh form, and so have other names for the two.
GEMMA_TANH_GELU, GEMMA_EXACT_GELU = "gelu_pytorch_tanh", "gelu_python"
_ACTIVATIONS = {"swish": "silu", "gelu_python": "gelu"} | dict.fromkeys(
    ("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"), TANH_GELU
)
_ROPE_TYPES = ("linear", "dynamic", "yarn", "longrope", "llama3", "proportional")
# GPT-2 has one key for this dropout and that after the MLP. Other libraries have two.
ATTENTION_OUTPUT_DROPOUT = "resid_pdrop after attention"
NO_WINDOW = {"sliding_window": None, "use_sliding_window": False, "layer_types": None}
# Releases whose Trainer counts so for every causal model. Later ones do for GPT2LMHeadModel alone.
_COUNTS_FIRST_LABEL = re.compile(r"4\.(4[6-9]|5\d)\.|5\.[0-3]\.")
_MOST_LAYERS = 10**4


def family_of(config: Config) -> str:
    return str(config.get("model_type"))


def without_keys(config: Config, keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in keys}


def with_plain_rope(config: Config) -> dict[str, Any]:
    """Spell the rotary embedding as rope_theta and rope_scaling, which every release reads."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    found = without_keys(config, ("rope_parameters", "rope_scaling"))
    if not config.keys() & {"rope_theta", "rope_parameters", "rope_scaling"}:
        return found
    rope = dict(validated(dict[str, Any], config.get(key) or {}, key))
    found |= {x: rope.pop(x) for x in ("rope_theta", "partial_rotary_factor") if x in rope}
    rope.setdefault("rope_type", rope.pop("type", "default"))
    by_layer = any(isinstance(each, dict) for each in rope.values())
    return found | {"rope_scaling": rope if by_layer or rope["rope_type"] != "default" else None}


def _activation(name: object) -> str:
    return _ACTIVATIONS.get(str(name), str(name))


def _window(config: Config, family: str) -> dict[str, Any]:
    """A window that is as long as the longest sequence is none."""
    is_qwen = family.startswith("qwen")
    is_on = config.get("use_sliding_window") if is_qwen else "sliding_window" in DEFAULTS[family]
    config = {"sliding_window": 4096, "max_window_layers": 28, **config}
    window = is_on and config["sliding_window"] and size(config, "sliding_window")
    if not window or window >= size(config, "max_position_embeddings", window + 1):
        return NO_WINDOW if is_qwen else {"sliding_window": None}
    if not is_qwen:
        return {"sliding_window": window}
    first = validated(int, config["max_window_layers"], "max_window_layers")
    layers = range(min(size(config, "num_hidden_layers"), _MOST_LAYERS))
    slides = [at % 2 == 0 and at < first if family == "qwen2_moe" else at >= first for at in layers]
    kinds = config.get("layer_types") or [
        "sliding_attention" if each else "full_attention" for each in slides
    ]
    found = {"sliding_window": window, "use_sliding_window": True}
    if family == "qwen3_moe":  # All its layers slide.
        return NO_WINDOW | found
    kinds = validated(list[str], kinds, "layer_types")
    return found | {"layer_types": kinds} if "sliding_attention" in kinds else NO_WINDOW


def _decoder(config: Config, family: str) -> dict[str, Any]:
    heads, scaling = size(config, "num_attention_heads"), config.get("rope_scaling")
    found = _window(config, family) | {
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads(config),
        "head_dim": size(config, "head_dim", 0) or size(config, "hidden_size") // heads,
        "hidden_act": _activation(config["hidden_act"]),
        "rope_scaling": scaling if scaling and scaling["rope_type"] in _ROPE_TYPES else None,
    }
    if scaling:
        keys = "max_position_embeddings", "partial_rotary_factor"
        found |= {key: config[key] for key in keys if key in config}
    if family == "gemma" and found["hidden_act"] in ("gelu", TANH_GELU):
        exact = config["hidden_act"] == GEMMA_EXACT_GELU
        found["hidden_act"] = GEMMA_EXACT_GELU if exact else GEMMA_TANH_GELU
    if "output_router_logits" in DEFAULTS[family] and not config["router_aux_loss_coef"]:
        found["output_router_logits"] = False
    return found


def _t5(config: Config) -> dict[str, Any]:
    """transformers saves the activation that it derives, and then goes by the saved one."""
    kind = str(config["feed_forward_proj"])
    derived = TANH_GELU if kind == "gated-gelu" else kind.rpartition("-")[2]
    activation = _activation(config.get("dense_act_fn", derived))
    if config.get("is_gated_act", kind.startswith("gated-")):
        activation = "gated-" + {TANH_GELU: "gelu", "gelu": "gelu_python"}.get(
            activation, activation
        )
    scales = config.get("scale_decoder_outputs", config.get("tie_word_embeddings") is not False)
    return {"feed_forward_proj": activation, "scale_decoder_outputs": scales}


def _settings(config: Config, family: str) -> dict[str, Any]:
    defaults = DEFAULTS[family]
    config = {**defaults, **config}
    found = {key: config[key] for key in defaults}
    ties = family in ("bert", "roberta", "gpt2", "t5", "gemma")
    found["tie_word_embeddings"] = config.get("tie_word_embeddings", ties)
    if family == "t5":
        return found | _t5(config)
    if family == "gpt2":
        found["activation_function"] = _activation(config["activation_function"])
        return found | {ATTENTION_OUTPUT_DROPOUT: config["resid_pdrop"]}
    if family in ("bert", "roberta"):
        # Every library infers the other kinds of problem from the labels.
        stated = config["problem_type"] == "regression" and label_count(config) > 1
        found = found if stated else without_keys(found, ["problem_type"])
        return found | {"hidden_act": _activation(config["hidden_act"])}
    found |= _decoder(config, family)
    idle = () if found.get("output_router_logits") else ["router_aux_loss_coef"]
    return without_keys(found, idle)


def head_of(config: Config) -> str:
    """Return what the model's class is for, as "CausalLM", or "Model" if it has no head."""
    name = model_class_name(config) or ""
    if name.endswith("LMHeadModel"):
        return "CausalLM"
    if "For" not in name and name.endswith("Model"):
        return "EncoderModel" if name.endswith("EncoderModel") else "Model"
    return name.partition("For")[2]


class Library:
    """How a model library reads a config.json. This class is for transformers itself.

    A *neutral* configuration is one from which transformers would build the same model.
    """

    title = "transformers"
    families: Collection[str] = DEFAULTS.keys()  # those whose code this class follows
    extras: Mapping[str, Any] = {}  # its own settings, each with the value that turns it off

    def neutral(self, config: Config) -> dict[str, Any]:
        """Return the neutral form of one of its configurations, without what it ignores."""
        return with_plain_rope(config)

    def own(self, neutral: Config) -> dict[str, Any]:
        """Return the configuration from which it builds the closest model to that one."""
        return without_keys(neutral, ("dense_act_fn", "is_gated_act"))

    def settings(self, config: Config) -> dict[str, Any]:
        """Return what decides the model's function, in one spelling for all libraries."""
        neutral = self.neutral(config)
        found = (
            _settings(neutral, family) if (family := family_of(neutral)) in self.families else {}
        )
        extras = {
            k: config[k] for k, off in self.extras.items() if config.get(k) not in (None, off)
        }
        return found | extras

    def assumptions(self, config: Config) -> list[str]:
        """Say what must hold for its model to train as another library's does."""
        is_early = _COUNTS_FIRST_LABEL.match(str(config.get("transformers_version")))
        if head_of(config) != "CausalLM" or not (is_early or family_of(config) == "gpt2"):
            return []
        return [
            "A factor of n/(n-1) in the loss and the gradients does no harm, for sequences of n "
            "labels. For this model, transformers' Trainer divides the summed loss by the number "
            "of labels before it shifts them, the first included. Other trainers take the mean, "
            "so they log a loss that is that much higher, although the logits agree."
        ]
