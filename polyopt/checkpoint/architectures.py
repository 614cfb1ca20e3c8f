"""What each model library calls the layers of the architectures that polyopt knows.

Every library's name for a tensor is brought to one spelling, mostly that of transformers. Tensors
with the same spelling are the same tensor, so nothing is inferred from shape or order.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

from polyopt.checkpoint import experts
from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.info import Fusion
from polyopt.checkpoint.reshape import History, Reshaping
from polyopt.checkpoint.weights import Weight
from polyopt.errors import CheckpointError

# Each pattern matches whole segments of a name. They are applied in this order.
_DECODER = {
    # PaddleNLP and PaddleFormers
    r"^(llama|mistral|qwen2|gemma|mixtral|qwen2_moe)": "model",
    r"gate_up_fused_proj|up_gate_proj": "gate_up_proj",
    # Mixtral, there and in transformers 4
    r"block_sparse_moe": "mlp",
    r"(experts\.\d+)\.w1": r"\1.gate_proj",
    r"(experts\.\d+)\.w2": r"\1.down_proj",
    r"(experts\.\d+)\.w3": r"\1.up_proj",
    # MindFormers
    r"^embedding\.word_embeddings": "model.embed_tokens",
    r"^decoder\.layers": "model.layers",
    r"^decoder\.final_layernorm": "model.norm",
    r"^output_layer": "lm_head",
    r"self_attention": "self_attn",
    r"linear_qkv": "qkv_proj",
    r"linear_proj": "o_proj",
    r"([qk])_layernorm": r"\1_norm",
    r"pre_mlp_layernorm": "post_attention_layernorm",
    r"linear_fc1": "gate_up_proj",
    r"linear_fc2": "down_proj",
}
_ENCODER = {
    r"embeddings\.layer_norm": "embeddings.LayerNorm",
    r"encoder\.layers": "encoder.layer",
    r"self_attn\.q_proj": "attention.self.query",
    r"self_attn\.k_proj": "attention.self.key",
    r"self_attn\.v_proj": "attention.self.value",
    r"self_attn\.out_proj": "attention.output.dense",
    r"norm1": "attention.output.LayerNorm",
    r"linear1": "intermediate.dense",
    r"linear2": "output.dense",
    r"norm2": "output.LayerNorm",
    r"predictions\.transform\.(weight|bias|lora_[AB])": r"predictions.transform.dense.\1",
    r"predictions\.layer_norm": "predictions.transform.LayerNorm",
    r"predictions\.decoder_bias": "predictions.bias",
    r"^qa_outputs": "classifier",
}
_GPT2 = {
    r"^gpt": "transformer",
    r"embeddings\.word_embeddings": "wte",
    r"embeddings\.position_embeddings": "wpe",
    r"decoder\.layers": "h",
    r"decoder\.norm": "ln_f",
    r"self_attn": "attn",
    r"c_attn": "qkv_proj",
    r"out_proj": "c_proj",
    r"linear1": "mlp.c_fc",
    r"linear2": "mlp.c_proj",
    r"norm([12])": r"ln_\1",
}
DECODERS = ("llama", "mistral", "qwen2", "qwen3", "gemma", "mixtral", "qwen2_moe", "qwen3_moe")
# By config.json's model_type.
_SPELLINGS = dict.fromkeys(DECODERS, _DECODER) | {
    "bert": _ENCODER,
    "roberta": _ENCODER,
    "t5": {r"^t5\.(\w+)": r"\1"},
    "gpt2": _GPT2,
    "gpt": _GPT2,
}
_PARTS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_FUSED = re.compile(r"(.*)\.(qkv_proj|gate_up_proj)\.(weight|bias)")
_FUSED_ADAPTER = re.compile(r"\.(qkv_proj|gate_up_proj)\.lora_B\.")
# Under these names, a matrix holds one whole part after another, and the parts are of one size.
_EQUAL_PARTS = re.compile(r".*\.(c_attn|gate_up_proj|gate_up_fused_proj|up_gate_proj)\.weight")


def _speller(rules: Mapping[str, str]) -> Callable[[str], str]:
    patterns = [(re.compile(rf"(?<![^.])(?:{old})(?![^.])"), new) for old, new in rules.items()]

    @cache
    def spell(name: str) -> str:
        for pattern, new in patterns:
            name = pattern.sub(new, name)
        return name

    return spell


def _blocks(name: str, fusion: Fusion | None) -> int | None:
    """Return in how many blocks the parts of a fused matrix take turns, if that is known."""
    return fusion.blocks if fusion else 1 if _EQUAL_PARTS.fullmatch(name) else None


def _fused(names: Mapping[str, object]) -> Iterator[tuple[str, str, tuple[str, ...]]]:
    """Yield each fused tensor's spelling, with that of its layer's matrix and of its parts."""
    for name in names:
        if found := _FUSED.fullmatch(name):
            parent, layer, leaf = found.groups()
            parts = tuple(f"{parent}.{part}.{leaf}" for part in _PARTS[layer])
            yield name, f"{parent}.{layer}.weight", parts


def _rows(checkpoint: Checkpoint, name: str) -> int | None:
    """Return the number of a matrix's outputs, if it is known which way round it is held."""
    shape, layer = checkpoint.weights[name].shape, checkpoint.tensors[name].layer
    return shape[layer == "in-out"] if len(shape) == 2 and layer != "unknown" else None


_Ours = Mapping[str, str]  # the checkpoint's names, by their spelling
_Wanted = Mapping[str, int | None]  # the target's spellings, with their `_blocks`


def _splits(checkpoint: Checkpoint, ours: _Ours, wanted: _Wanted) -> Iterator[Reshaping]:
    for name, matrix, parts in _fused(ours):
        if matrix not in ours or not (rows := _rows(checkpoint, ours[matrix])):
            continue
        fusion = checkpoint.tensors[ours[matrix]].fusion
        blocks = _blocks(ours[matrix], fusion)
        fusion = fusion or Fusion((rows // len(parts),) * len(parts))
        reordered = wanted.get(matrix) not in (None, blocks)
        if blocks and sum(fusion.sizes) == rows and (parts[0] in wanted or reordered):
            yield Reshaping((ours[name],), parts, fusion=fusion)


def _joins(checkpoint: Checkpoint, ours: _Ours, wanted: _Wanted) -> Iterator[Reshaping]:
    for name, matrix, parts in _fused(wanted):
        matrices = [f"{part.rpartition('.')[0]}.weight" for part in parts]
        blocks = wanted.get(matrix)
        if not (blocks and all(each in ours for each in (*parts, *matrices))):
            continue
        sizes = tuple(_rows(checkpoint, ours[each]) or 0 for each in matrices)
        if all(each and each % blocks == 0 for each in sizes):
            sources = tuple(ours[part] for part in parts)
            yield Reshaping(sources, (name,), fusion=Fusion(sizes, blocks))


def _check_adapters(ours: _Ours, model: Sequence[Weight]) -> None:
    """An adapter of a fused layer fits only a layer that is fused alike, and so is named alike."""
    for name in (own for key, own in ours.items() if _FUSED_ADAPTER.search(key)):
        layer = name.partition(".lora_")[0].rpartition(".")[2]
        if not any(f".{layer}.lora_" in each.names[0] for each in model):
            raise CheckpointError(
                f"{name!r} adapts several projections at once, which the target has apart or in "
                "another order. Merge the adapters into the base model, and convert that with "
                "--drop-optimizer."
            )


def follow_table(
    history: History, model: Sequence[Weight], approximate: bool, findings: Findings
) -> None:
    """Split, join and rename the tensors into the model's, if the run's architecture is known."""
    rules = _SPELLINGS.get(str((history.checkpoint.config or {}).get("model_type")))
    if rules is None:
        return
    spell = _speller(rules)
    theirs = {spell(name): (name, each) for each in model for name in each.names}
    stacks = experts.members({key: each.array.shape for key, (_, each) in theirs.items()})
    wanted = {key: _blocks(name, each.fusion) for key, (name, each) in theirs.items()}
    wanted |= {name: _blocks(name, None) for names in stacks.values() for name in names}

    def ours() -> dict[str, str]:
        return {spell(name): name for name in history.checkpoint.tensors}

    _check_adapters(ours(), model)
    history.cut(experts.unstacking(history.checkpoint, ours(), theirs))
    history.cut(list(_splits(history.checkpoint, ours(), wanted)))
    history.cut(list(_joins(history.checkpoint, ours(), wanted)))
    cuts = experts.stacking(history.checkpoint, ours(), stacks)
    history.checkpoint = experts.in_step(history.checkpoint, cuts, approximate, findings)
    history.cut(cuts)

    def target_name(name: str) -> str:
        return theirs[spell(name)][0] if spell(name) in theirs else name

    tensors = history.checkpoint.tensors.items()
    history.rename({name: [*map(target_name, (name, *info.aliases))] for name, info in tensors})
