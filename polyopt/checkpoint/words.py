"""What the words of a layer's name say of it, whichever library spelt them."""

import functools
import re

QKV, GATE_UP = ("q", "k", "v"), ("gate", "up")
# A layer that has one word of such a set is not the layer that has another.
_OPPOSITES = [
    {*QKV, "qkv", "out"},
    {*GATE_UP, "gateup", "down"},
    {"word", "position", "type"},
    {"encoder", "decoder"},
    {"selfattn", "cross"},
]
_PHRASES = {
    r"query_key_value|c_attn|w_pack|in_proj|wqkv": "qkv",
    r"gate_up|up_gate": "gateup",
    r"(post|after)_?att(n|ention)?": "postattn",
    r"self_?att(n|ention)?": "selfattn_attn",
    r"(cross|x)_?att(n|ention)": "cross_attn",
    r"token_type|segment": "type",
    r"embed_tokens|tok(en)?_embeddings?|wte": "word_embedding",
    r"wpe": "position_embedding",
    r"layer_?norm|rms_?norm|batch_?norm": "norm",
    # Only in a layer of this name do all libraries number the three matrices alike.
    r"feed_forward_w1": "mlp_gate",
    r"feed_forward_w2": "mlp_down",
    r"feed_forward_w3": "mlp_up",
    r"feed_forward": "mlp",
}
_SYNONYMS = {
    "q": "query queries wq",
    "k": "key keys wk",
    "v": "value values wv",
    "out": "o wo output",
    "gate": "gating",
    "attn": "attention att mha",
    "mlp": "ffn ff",
    "norm": "ln bn",
    "embedding": "embeddings embed emb",
    "position": "positions positional pos",
    "word": "words token tok",
    "encoder": "enc",
    "decoder": "dec",
    "head": "classifier",
    "downsample": "shortcut",
    "": "proj linear dense fc layer layers block blocks self model weight bias to w c",
}
_MEANINGS = {word: meant for meant, words in _SYNONYMS.items() for word in words.split()}


@functools.lru_cache(maxsize=2**16)
def words_of(name: str) -> frozenset[str]:
    text = "_".join(re.findall(r"[A-Z]?[a-z0-9]+|[A-Z]+(?![a-z])[0-9]*", name)).lower()
    for phrase, meant in _PHRASES.items():
        text = re.sub(rf"(?<![a-z])({phrase})(?![a-z])", meant, text)
    return frozenset(_MEANINGS.get(word, word) for word in re.findall("[a-z]+", text)) - {""}


def contradict(one: frozenset[str], other: frozenset[str]) -> bool:
    return any(one & each and other & each and not one & other & each for each in _OPPOSITES)


def split_name(name: str) -> tuple[str, str]:
    """Return a tensor's layer, and its name in it. A tensor of no known kind is a layer itself."""
    if adapter := re.fullmatch(r"(.*)\.(lora_[AB])(\.\w+)?\.weight", name):
        return f"{adapter[1]}_lora", adapter[2]
    layer, _, leaf = name.rpartition(".")
    return (layer, leaf) if leaf in _LEAVES else (name, "weight")


_LEAVES = {"weight", "bias", "running_mean", "running_var", "num_batches_tracked"}
