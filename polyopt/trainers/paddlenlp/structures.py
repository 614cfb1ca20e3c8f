"""The tensors of Paddle's language models, with the names that a new process generates for them."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from polyopt.checkpoint.info import Fusion, Layer
from polyopt.checkpoint.weights import Weight
from polyopt.model.arrays import Shape
from polyopt.trainers.destination import planned
from polyopt.trainers.model_config import (
    Config,
    attention_rows,
    by_key_head,
    expert_count,
    label_count,
    size,
)
from polyopt.trainers.model_settings import family_of, head_of

# PaddleNLP has no Qwen3, and its Qwen2-MoE does not train as it should.
IN_PADDLEFORMERS = ("qwen3", "qwen2_moe", "qwen3_moe")
_FUSABLE = ("llama", "qwen2", *IN_PADDLEFORMERS)
# The outputs of an encoder's classifier, where they are not the number of labels.
_CLASSIFIERS = {
    "SequenceClassification": None,
    "TokenClassification": None,
    "QuestionAnswering": 2,
    "MultipleChoice": 1,
}
_MOST_EXPERTS = 10**5  # in all blocks


class _Builder:
    """Makes layers in the order in which the model's constructor does."""

    def __init__(self, config: Config, width_key: str = "hidden_size") -> None:
        self.config, self.width = config, size(config, width_key)
        self.in_paddleformers = "paddleformers_version" in config
        self.weights, self._counts = list[Weight](), Counter[str]()

    def add(
        self, name: str, kind: str, shape: Shape, layer: Layer, bias: int = 0, **more: Any
    ) -> Weight:
        generated = f"{kind}_{self._counts[kind]}"
        self._counts[kind] += 1
        more["generated"] = f"{generated}.w_0"
        weight = planned([f"{name}.weight"], shape, layer, layer == "linear", **more)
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

    def embedding(self, name: str, rows_key: str = "vocab_size") -> Weight:
        return self.add(name, "embedding", (size(self.config, rows_key), self.width), "embedding")

    def layer_norm(self, name: str, kind: str = "layer_norm") -> None:
        self.add(name, kind, (self.width,), "norm", self.width)

    def rms_norm(self, name: str, kind: str = "create_parameter", width: int = 0) -> None:
        self.add(name, kind, (width or self.width,), "norm")

    def tied_decoder(self, name: str, embedding: Weight, bias: str) -> None:
        """A masked model's last Linear has the embedding's matrix, and its bias has two names."""
        self.weights.remove(self.linear(name, self.width, embedding.array.shape[0]))
        self.weights[-1].keys = self.weights[-1].names = [bias, f"{name}.bias"]
        _tie(embedding, f"{name}.weight")


def _tie(weight: Weight, key: str) -> None:
    weight.keys, weight.names = [*weight.keys, key], [*weight.names, key]


def _classic_block(builder: _Builder, block: str, norm: str, fused: bool = False) -> None:
    width, inner = builder.width, size(builder.config, "intermediate_size")
    if fused:
        fusion = by_key_head(builder.config)
        builder.linear(f"{block}.self_attn.qkv_proj", width, 3 * width, fusion=fusion)
    for name in ("out",) if fused else ("q", "k", "v", "out"):
        builder.linear(f"{block}.self_attn.{name}_proj", width, width)
    builder.linear(f"{block}.linear1", width, inner)
    builder.linear(f"{block}.linear2", inner, width)
    builder.layer_norm(f"{block}.norm1", norm)
    builder.layer_norm(f"{block}.norm2", norm)


def _encoder(config: Config, head: str) -> list[Weight] | None:
    builder, family = _Builder(config), family_of(config)
    width, root = builder.width, "" if head == "Model" else f"{family}."
    words = builder.embedding(f"{root}embeddings.word_embeddings")
    builder.embedding(f"{root}embeddings.position_embeddings", "max_position_embeddings")
    builder.embedding(f"{root}embeddings.token_type_embeddings", "type_vocab_size")
    builder.layer_norm(f"{root}embeddings.layer_norm")
    for at in range(size(config, "num_hidden_layers")):
        _classic_block(builder, f"{root}encoder.layers.{at}", "layer_norm")
    if family == "bert" or head in ("Model", "MultipleChoice"):
        builder.linear(f"{root}pooler.dense", width, width)
    tied = config.get("tie_word_embeddings", True)
    if (family, head) == ("roberta", "SequenceClassification"):
        builder.linear("classifier.dense", width, width)
        builder.linear("classifier.out_proj", width, label_count(config))
    elif head in _CLASSIFIERS:
        builder.linear("classifier", width, _CLASSIFIERS[head] or label_count(config))
    elif (family, head) == ("roberta", "MaskedLM") and tied:
        builder.linear("lm_head.dense", width, width)
        builder.layer_norm("lm_head.layer_norm")
        builder.tied_decoder("lm_head.decoder", words, "lm_head.bias")
    elif family == "bert" and head in ("MaskedLM", "Pretraining") and tied:
        builder.linear("cls.predictions.transform", width, width)
        builder.layer_norm("cls.predictions.layer_norm")
        builder.tied_decoder("cls.predictions.decoder", words, "cls.predictions.decoder_bias")
        if head != "MaskedLM":
            builder.linear("cls.seq_relationship", width, 2)
    elif head != "Model":
        return None
    return builder.weights


def _gpt(config: Config, head: str) -> list[Weight] | None:
    builder, root = _Builder(config), "" if head == "Model" else "gpt."
    words = builder.embedding(f"{root}embeddings.word_embeddings")
    builder.embedding(f"{root}embeddings.position_embeddings", "max_position_embeddings")
    fused = bool(config.get("fuse_attention_qkv"))
    for at in range(size(config, "num_hidden_layers")):
        _classic_block(builder, f"{root}decoder.layers.{at}", "gpt_layer_norm", fused)
    builder.layer_norm(f"{root}decoder.norm", "gpt_layer_norm")
    if head == "CausalLM":
        _tie(words, "lm_head.weight")
    return builder.weights if head in ("CausalLM", "Model") else None


def _t5_stack(builder: _Builder, stack: str, blocks: int, attentions: tuple[str, ...]) -> None:
    config, width = builder.config, builder.width
    heads, inner = size(config, "num_heads"), size(config, "d_ff")
    rows, gated = heads * size(config, "d_kv"), config.get("feed_forward_proj", "relu") != "relu"
    _tie(builder.weights[0], f"{stack}.embed_tokens.weight")
    for at in range(blocks):
        for place, attention in enumerate(attentions):
            layer = f"{stack}.block.{at}.layer.{place}"
            for name in "qkv":
                builder.linear(f"{layer}.{attention}.{name}", width, rows, False)
            builder.linear(f"{layer}.{attention}.o", rows, width, False)
            if at == place == 0:
                name = f"{layer}.{attention}.relative_attention_bias"
                shape = size(config, "relative_attention_num_buckets"), heads
                builder.add(name, "embedding", shape, "embedding")
            builder.rms_norm(f"{layer}.layer_norm", "t5_layer_norm")
        layer = f"{stack}.block.{at}.layer.{len(attentions)}"
        for name in ("wi_0", "wi_1") if gated else ("wi",):
            builder.linear(f"{layer}.DenseReluDense.{name}", width, inner, False)
        builder.linear(f"{layer}.DenseReluDense.wo", inner, width, False)
        builder.rms_norm(f"{layer}.layer_norm", "t5_layer_norm")
    builder.rms_norm(f"{stack}.final_layer_norm", "t5_layer_norm")


def _t5(config: Config, head: str) -> list[Weight] | None:
    builder, generates = _Builder(config, "d_model"), head == "ConditionalGeneration"
    root, blocks = "t5." if generates else "", size(config, "num_layers")
    builder.embedding(f"{root}shared")
    _t5_stack(builder, f"{root}encoder", blocks, ("SelfAttention",))
    if head != "EncoderModel":
        blocks = size(config, "num_decoder_layers", blocks)
        _t5_stack(builder, f"{root}decoder", blocks, ("SelfAttention", "EncDecAttention"))
    if generates and not config.get("tie_word_embeddings", True):
        builder.linear("lm_head", builder.width, size(config, "vocab_size"), False)
    return builder.weights if generates or head in ("Model", "EncoderModel") else None


def _attention(builder: _Builder, layer: str, family: str) -> None:
    config, width, is_qwen3 = builder.config, builder.width, family.startswith("qwen3")
    if not (builder.in_paddleformers or family == "gemma"):
        config = {**config, "head_dim": None}
    rows, all_biased = attention_rows(config), is_qwen3 and bool(config.get("attention_bias"))
    biased = all_biased or (family.startswith("qwen2") and bool(config.get("qkv_bias", True)))
    if family in _FUSABLE and config.get("fuse_attention_qkv"):
        builder.linear(f"{layer}.qkv_proj", width, sum(rows), biased, fusion=by_key_head(config))
    else:
        for name, length in zip("qkv", rows, strict=True):
            builder.linear(f"{layer}.{name}_proj", width, length, biased)
    builder.linear(f"{layer}.o_proj", rows[0], width, all_biased)
    for name in "qk" if is_qwen3 else "":
        builder.rms_norm(
            f"{layer}.{name}_norm", width=rows[0] // size(config, "num_attention_heads")
        )


def _mlp(builder: _Builder, layer: str, family: str, inner_key: str = "intermediate_size") -> None:
    width, inner = builder.width, size(builder.config, inner_key)
    if family in _FUSABLE and builder.config.get("fuse_attention_ffn"):
        name = "up_gate_proj" if builder.in_paddleformers else "gate_up_fused_proj"
        builder.linear(f"{layer}.{name}", width, 2 * inner, False, fusion=Fusion((inner, inner)))
    else:
        for name in ("gate", "up"):
            builder.linear(f"{layer}.{name}_proj", width, inner, False)
    builder.linear(f"{layer}.down_proj", inner, width, False)


def _mixtrals_experts(builder: _Builder, layer: str) -> None:
    width, inner = builder.width, size(builder.config, "intermediate_size")
    builder.linear(f"{layer}.gate", width, count := expert_count(builder.config), False)
    for at in range(count):
        for name, shape in {
            "w1": (width, inner),
            "w2": (inner, width),
            "w3": (width, inner),
        }.items():
            builder.linear(f"{layer}.experts.{at}.{name}", *shape, False)


def _qwens_experts(builder: _Builder, layer: str, family: str) -> None:
    count = expert_count(builder.config)
    builder.add(f"{layer}.gate", "create_parameter", (builder.width, count), "linear")
    for at in range(count):
        _mlp(builder, f"{layer}.experts.{at}", family, "moe_intermediate_size")
    if family == "qwen2_moe":
        _mlp(builder, f"{layer}.shared_expert", family, "shared_expert_intermediate_size")
        builder.linear(f"{layer}.shared_expert_gate", builder.width, 1, False)


def _is_sparse(config: Config, at: int) -> bool:
    dense = config.get("mlp_only_layers")
    every = size(config, "decoder_sparse_step", 1)
    return not (isinstance(dense, list) and at in dense) and (at + 1) % every == 0


def _decoder(config: Config, head: str) -> list[Weight] | None:
    builder, family = _Builder(config), family_of(config)
    root = "" if head == "Model" else "model." if builder.in_paddleformers else f"{family}."
    words = builder.embedding(f"{root}embed_tokens")
    for at in range(size(config, "num_hidden_layers")):
        block = f"{root}layers.{at}"
        _attention(builder, f"{block}.self_attn", family)
        if family == "mixtral":
            _mixtrals_experts(builder, f"{block}.block_sparse_moe")
        elif family == "qwen2_moe" or (family == "qwen3_moe" and _is_sparse(config, at)):
            _qwens_experts(builder, f"{block}.mlp", family)
        else:
            _mlp(builder, f"{block}.mlp", family)
        builder.rms_norm(f"{block}.input_layernorm")
        builder.rms_norm(f"{block}.post_attention_layernorm")
    builder.rms_norm(f"{root}norm")
    if head == "CausalLM" and config.get("tie_word_embeddings", family == "gemma"):
        _tie(words, "lm_head.weight")
    elif head == "CausalLM" and builder.in_paddleformers:
        builder.add("lm_head", "lm_head", words.array.shape, "plain")
    elif head == "CausalLM":
        kind = "qwen2lm_head" if family == "qwen2" else f"{family}_lm_head"
        builder.add("lm_head", kind, words.array.shape[::-1], "linear")
    elif (family, head) == ("qwen2", "SequenceClassification"):
        builder.linear("score", builder.width, label_count(config), False)
    elif head != "Model":
        return None
    for each in builder.weights if builder.in_paddleformers else ():
        each.generated = None  # They differ between its releases.
    return builder.weights


# By the model_type of Paddle's own config.json.
_BUILDERS: dict[str, Callable[[Config, str], list[Weight] | None]] = {
    "bert": _encoder,
    "roberta": _encoder,
    "gpt": _gpt,
    "t5": _t5,
} | dict.fromkeys((*_FUSABLE, "mistral", "gemma", "mixtral"), _decoder)


def structure(config: Config, max_blocks: int) -> list[Weight] | None:
    """Return the tensors of a model that is known here, and has at most `max_blocks` blocks."""
    build = _BUILDERS.get(family_of(config))
    if not build or config.get("fuse"):
        return None
    blocks = max(
        size(config, x, 1) for x in ("num_hidden_layers", "num_layers", "num_decoder_layers")
    )
    if blocks > max_blocks or blocks * expert_count(config) > _MOST_EXPERTS:
        return None
    return build(config, head_of(config))
