"""What the models of PaddleNLP and PaddleFormers make of a config.json, and what they ignore.

They lack these settings of transformers' models:

- PaddleNLP's decoders: a sliding window shorter than `max_position_embeddings`; rope scaling, but
  for Llama's `linear` and `llama3`; `attention_bias` and `mlp_bias`; a `head_dim` of their own, but
  for Gemma's. `_FIXED` has the rest for each family.
- PaddleFormers: rope scaling before release 1.0, and in its mixtures the router's loss, windows and
  tied embeddings.
"""

import re
from typing import Any

from polyopt.checkpoint.architectures import DECODERS
from polyopt.formats.schema import validated
from polyopt.trainers.model_config import (
    Config,
    expert_count,
    label_count,
    model_class_name,
    size,
)
from polyopt.trainers.model_settings import (
    ATTENTION_OUTPUT_DROPOUT,
    GEMMA_EXACT_GELU,
    GEMMA_TANH_GELU,
    NO_WINDOW,
    TANH_GELU,
    Library,
    family_of,
    head_of,
    with_plain_rope,
    without_keys,
)

# Keys that transformers has no use for, and keys that Paddle's libraries should not see.
_OWN_KEYS = re.compile(
    r"paddle\w*_version|polyopt_\w+|fuse(_\w+)?|rope_scaling_\w+|\w*_parallel_\w+|(torch_)?dtype"
    r"|(use_)?long_sequence_\w+|alibi|ignore_index"
)
_FOREIGN_KEYS = re.compile(r"\w+_version|torch_dtype|_name_or_path|\w*_parallel_\w+")
# It marks a Gemma that is trained with `model_code`. PaddleNLP keeps keys that it does not know.
_TANH_GEMMA = "polyopt_tanh_gelu"
IGNORED_LABEL = -100
_LARGEST_EPSILON = 1e-3  # that the kernel of Paddle's LayerNorm takes
FUSE_KEYS = ("fuse_attention_qkv", "fuse_attention_ffn")

# What PaddleNLP's models compute, whatever the configuration says.
_DECODER = NO_WINDOW | {"rope_scaling": None, "is_causal": True, "head_dim": None}
_ENCODER = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
}
_UNTIED = {"tie_word_embeddings": False}
_ALL_SPARSE = {"decoder_sparse_step": 1, "mlp_only_layers": []}
_FIXED: dict[str, dict[str, Any]] = {
    "bert": _ENCODER,
    "roberta": _ENCODER | {"problem_type": None},
    "gpt2": {
        "activation_function": TANH_GELU,
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
        "tie_word_embeddings": True,
    },
    "t5": {"relative_attention_max_distance": 128},
    "llama": _DECODER
    | {"hidden_act": "silu", "attention_dropout": 0.0, "attention_bias": False, "mlp_bias": False},
    "mistral": _DECODER | _UNTIED | {"attention_dropout": 0.0},
    "gemma": without_keys(_DECODER, ["head_dim"])
    | {"attention_bias": False, "use_bidirectional_attention": None},
    "qwen2": _DECODER,
    "mixtral": _DECODER | _UNTIED | {"router_jitter_noise": 0.0},
    # Its router is never told to normalize, and hands on no logits for the auxiliary loss.
    "qwen2_moe": _DECODER
    | _UNTIED
    | {"norm_topk_prob": False, "output_router_logits": False}
    | _ALL_SPARSE
    | {"qkv_bias": True},
}
# The first is what a model gets in the place of any other. Encoders look theirs up in Paddle.
_SHARED_ACTIVATIONS = ("relu", "relu6", "silu", "swish", "mish", "sigmoid", "tanh")
_ENCODER_ACTIVATIONS = ("gelu", *_SHARED_ACTIVATIONS, "leaky_relu")
_GELUS = ("gelu", TANH_GELU, "gelu_python", "gelu_fast", "gelu_10", "quick_gelu")
_DECODER_ACTIVATIONS = ("silu", *_SHARED_ACTIVATIONS, *_GELUS, "linear")
# transformers' key -> PaddleNLP's
_GPT_KEYS = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_positions": "max_position_embeddings",
    "attn_pdrop": "attention_probs_dropout_prob",
    "embd_pdrop": "hidden_dropout_prob",
}
_CLASSES = {"GPT2": "GPT", "PreTraining": "Pretraining"}
_SHIFT = (
    "The labels are shifted where they need to be. transformers' causal models shift them inside, "
    "and Paddle's take them already shifted, so the same labels give the same logits and another "
    "loss. There, labels[:, t] must be input_ids[:, t + 1], and the last one -100."
)


def _renamed_class(config: Config, changes: dict[str, str]) -> dict[str, Any]:
    name = model_class_name(config)
    for old, new in changes.items() if name else ():
        name = re.sub(old, new, name or "")
    return {"architectures": [name]} if name else {}


def _chosen(value: object, known: tuple[str, ...]) -> object:
    return value if value in known else known[0]


def _llama_scaling(config: Config) -> dict[str, Any] | None:
    scaling = config.get("rope_scaling")
    if isinstance(scaling, dict) and scaling.get("rope_type") == "llama3":
        return without_keys(scaling, ("rope_theta", "type"))
    if config.get("rope_scaling_type") == "linear":
        return {"rope_type": "linear", "factor": config.get("rope_scaling_factor", 1.0)}
    return None


def _padding(config: Config, family: str, zeroed: bool) -> list[str]:
    pad = config.get("pad_token_id")
    if pad is None or family not in ("bert", "roberta", *DECODERS):
        return []
    there = "looks it up as zero" if zeroed else "trains it"
    masks = "" if family in DECODERS else ", and masks it in a batch without an attention_mask"
    return [
        f"Token {pad!r:.20} occurs only as masked padding. transformers gives its embedding no "
        f"gradient from the input. Paddle's model {there}{masks}."
    ]


class PaddleFormers(Library):
    title, package = "PaddleFormers", "paddleformers"
    families: Any = ("llama", "qwen3", "qwen2_moe", "qwen3_moe")

    def neutral(self, config: Config) -> dict[str, Any]:
        found = with_plain_rope({k: x for k, x in config.items() if not _OWN_KEYS.fullmatch(k)})
        found |= _renamed_class(config, {"Deprecated$": ""})
        if family_of(config) in ("qwen2_moe", "qwen3_moe"):
            # They collect no logits for the auxiliary loss.
            found |= NO_WINDOW | _UNTIED | {"output_router_logits": False}
        if family_of(config) == "qwen2_moe":
            found |= _ALL_SPARSE
        if family_of(config) not in self.families:
            return found
        # Before release 1.0 it ignores any scaling. Without a template, the release is not known.
        if not re.match("[1-9]", str(config.get("paddleformers_version"))):
            found["rope_scaling"] = None
        found["hidden_act"] = _chosen(config.get("hidden_act"), _DECODER_ACTIVATIONS)
        return found | {"is_causal": True}

    def own(self, neutral: Config) -> dict[str, Any]:
        found = {k: x for k, x in neutral.items() if not _FOREIGN_KEYS.fullmatch(k)}
        if family_of(neutral) == "qwen3_moe":
            found["num_experts"] = expert_count(neutral)
        return found | {"paddleformers_version": None}

    def assumptions(self, config: Config) -> list[str]:
        shift = [_SHIFT] if head_of(config).startswith("CausalLM") else []
        return shift + _padding(config, family_of(config), zeroed=family_of(config) == "llama")


class PaddleNLP(Library):
    title, package = "PaddleNLP", "paddlenlp"
    families = _FIXED.keys()
    extras = {  # noqa: RUF012
        "alibi": False,
        "use_long_sequence_strategies": False,
        "pool_act": "tanh",
        "normalize_before": True,
    }

    def neutral(self, config: Config) -> dict[str, Any]:
        ignored = ("rope_parameters", "dense_act_fn", "is_gated_act", *self.extras)
        found = {k: x for k, x in config.items() if not (_OWN_KEYS.fullmatch(k) or k in ignored)}
        changes = {"^GPTForCausalLM": "GPTLMHeadModel", "^GPT(?=[FLM])": "GPT2"}
        family = "gpt2" if family_of(config) == "gpt" else family_of(config)
        found |= _renamed_class(config, {"Pretraining": "PreTraining"} | changes)
        if family not in _FIXED:
            return with_plain_rope(found)
        if family == "gpt2":
            found = {key: found[own] for key, own in _GPT_KEYS.items() if own in found} | (
                without_keys(found, {*_GPT_KEYS, *_GPT_KEYS.values()})
            )
            found |= {"model_type": family, "resid_pdrop": found.get("embd_pdrop", 0.1)}
        elif family == "t5":
            kinds = "relu", "gated-gelu", "gated-silu"
            gated = str(config.get("feed_forward_proj")).startswith("gated")
            found["feed_forward_proj"] = _chosen(config.get("feed_forward_proj"), kinds[gated:])
            found["decoder_start_token_id"] = config.get("bos_token_id")
            found["scale_decoder_outputs"] = config.get("tie_word_embeddings", True)
        elif family == "gemma":
            found["hidden_act"] = GEMMA_TANH_GELU if config.get(_TANH_GEMMA) else GEMMA_EXACT_GELU
        elif family in DECODERS:
            found["hidden_act"] = _chosen(config.get("hidden_act"), _DECODER_ACTIVATIONS)
        else:
            found["hidden_act"] = _chosen(config.get("hidden_act"), _ENCODER_ACTIVATIONS)
            epsilon = validated(float, config.get("layer_norm_eps", 1e-12), "layer_norm_eps")
            found["layer_norm_eps"] = min(epsilon, _LARGEST_EPSILON)
        found |= _FIXED[family]
        return found | ({"rope_scaling": _llama_scaling(config)} if family == "llama" else {})

    def own(self, neutral: Config) -> dict[str, Any]:
        family, scaling = family_of(neutral), neutral.get("rope_scaling") or {}
        found = {k: x for k, x in neutral.items() if not _FOREIGN_KEYS.fullmatch(k)}
        found |= _renamed_class(neutral, _CLASSES) | {"paddlenlp_version": None}
        if family == "gpt2":
            found["n_inner"] = neutral.get("n_inner") or 4 * size(neutral, "n_embd")
            # It would read these two keys in the place of others.
            found = without_keys(found, ("resid_pdrop", "activation_function"))
            found = {_GPT_KEYS.get(key, key): value for key, value in found.items()}
            found |= {"model_type": "gpt", "ignore_index": IGNORED_LABEL}
        elif family == "t5":
            found["bos_token_id"] = neutral.get("decoder_start_token_id")
        elif family == "gemma":
            found[_TANH_GEMMA] = neutral.get("hidden_act") == GEMMA_TANH_GELU
        elif family == "llama":
            found = {"rope_scaling_type": None, "rope_scaling_factor": 1.0} | found
            if scaling.get("rope_type") == "linear":
                found |= {
                    "rope_scaling_type": "linear",
                    "rope_scaling_factor": scaling.get("factor"),
                }
        return found

    def settings(self, config: Config) -> dict[str, Any]:
        found = super().settings(config)
        if ATTENTION_OUTPUT_DROPOUT in found:
            found[ATTENTION_OUTPUT_DROPOUT] = found["attn_pdrop"]
        kind = config.get("rope_scaling_type")
        if family_of(config) == "llama" and kind and not found["rope_scaling"]:
            # transformers has no "ntk", and its "dynamic" remembers the longest sequence.
            found["rope_scaling_type"] = kind
            found["rope_scaling_factor"] = config.get("rope_scaling_factor", 1.0)
        return found

    def assumptions(self, config: Config) -> list[str]:
        family, head = family_of(self.neutral(config)), head_of(config)
        if family not in _FIXED:
            return []
        found = _padding(config, family, zeroed=family in ("mistral", "roberta"))
        if config.get(_TANH_GEMMA):
            found.append(
                "PaddleNLP's model is trained with the lines that `convert` prints for the GELU. "
                "Without them it has the exact one, and the run has the tanh form."
            )
        if head == "CausalLM":
            found += [
                _SHIFT,
                "No token's loss rounds to zero. PaddleNLP leaves such tokens out of its mean.",
            ]
            ignored = config.get("ignore_index", 0 if family == "gpt2" else IGNORED_LABEL)
            if ignored != IGNORED_LABEL:
                found.append(
                    f"Labels of {ignored!r:.20} become -100 in the data. PaddleNLP's model has "
                    "that ignore_index, and transformers' counts them in the loss."
                )
            elif family == "gpt2":
                found.append(
                    "PaddleNLP's GPT has ignore_index=-100, as config.json says. By default it "
                    "leaves the label 0 out of the loss instead."
                )
        if (family, head) == ("gpt2", "SequenceClassification"):
            found.append(
                "Sequences are padded on the right with eos_token_id, and do not otherwise have "
                "it. PaddleNLP's GPT finds their ends by it, and transformers' by pad_token_id."
            )
        if family == "qwen2_moe":
            found.append(
                "PaddleNLP's Qwen2-MoE has the right gradients where it trains. On a CPU, its "
                "router's are wrong under Paddle 3.0.0, and it raises under 3.3.1. PaddleFormers' "
                "is sound."
            )
        if family == "mixtral":
            found.append(
                "Every expert gets a token in every step. PaddleNLP does not step an idle one, and "
                "transformers steps it with a zero gradient."
            )
        if (family, head) == ("roberta", "SequenceClassification"):
            found.append(
                "PaddleNLP's model is trained with `model.dropout.p = 0.0`. Otherwise it applies "
                "the classifier's dropout once more than transformers' does."
            )
            if label_count(config) == 1:
                found.append("Labels have the shape (batch, 1). PaddleNLP broadcasts a vector.")
        return found


PADDLEFORMERS, PADDLENLP = PaddleFormers(), PaddleNLP()


def model_code(config: Config) -> list[str]:
    """Return lines that give `model` what transformers' has, and no key of PaddleNLP's can."""
    if config.get(_TANH_GEMMA):
        return [
            "import paddle",
            "# The run's GELU is the tanh form, and that of PaddleNLP's Gemma is exact.",
            "for mlp in (x for x in model.sublayers() if type(x).__name__ == 'GemmaMLP'):",
            "    mlp.forward = lambda x, m=mlp: m.down_proj(",
            "        paddle.nn.functional.gelu(m.gate_proj(x), approximate=True) * m.up_proj(x)",
            "    )",
        ]
    if family_of(config) == "mixtral":
        return ["# This model of PaddleNLP's runs under Paddle 3.0.0, and raises under 3.3.1."]
    if (family_of(config), head_of(config)) == ("roberta", "SequenceClassification"):
        return ["model.dropout.p = 0.0  # The classifier has this dropout too."]
    return []
