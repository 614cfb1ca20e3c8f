"""Pretrained models in torch, and ports of them as an engineer would write them."""

import functools
import importlib
import math
import re
import types

import numpy as np

import polyopt
from ported_models import SIDES, cross_entropy, layer

STEPS = 4
TEXTS = [
    "The ferry left the harbour an hour late, and nobody on board seemed to mind at all.",
    "She kept her accounts in a green notebook that had once belonged to her grandfather.",
    "Rain fell all week.",
    "If the bread does not rise, the yeast was probably old, or the water was much too hot.",
    "The committee will publish its findings in the spring.",
]
NAMES = {
    "bert": "sentence-transformers/all-MiniLM-L6-v2",
    "gpt2": "distilbert/distilgpt2",
    "llama": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "t5": "google-t5/t5-small",
}
NO_DROPOUT = {
    "bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "num_labels": 3},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "llama": {},
    "t5": {"dropout_rate": 0.0},
}


def batches(name):
    if name == "resnet":  # Its rounding errors grow too far within four steps.
        random = np.random.default_rng(0)
        images = random.normal(size=(2, 8, 3, 16, 16)).astype("f").repeat(4, 3).repeat(4, 4)
        images += 0.3 * random.normal(size=images.shape).astype("f")
        return [(each, None, random.integers(1000, size=8)) for each in images]
    import transformers

    tokenizer, found = transformers.AutoTokenizer.from_pretrained(NAMES[name]), []
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    for step in range(STEPS):
        texts = np.roll(TEXTS, step)[:3].tolist()
        encoded = tokenizer(texts, padding=True, padding_side="right", return_tensors="np")
        words, mask = encoded["input_ids"], encoded["attention_mask"]
        found.append((words, mask, np.arange(3) if name == "bert" else np.where(mask, words, -100)))
    return found


def record_original(name, folder, start=None, **changes):
    """Record the torch model. If `start` names a file, first save the run to it."""
    import torch
    import transformers

    import polyopt_torch

    torch.manual_seed(0)
    if name == "resnet":
        model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    else:
        tasks = {"bert": "SequenceClassification", "t5": "Seq2SeqLM"}
        cls = getattr(transformers, f"AutoModelFor{tasks.get(name, 'CausalLM')}")
        model = cls.from_pretrained(NAMES[name], dtype="float32", **NO_DROPOUT[name] | changes)
    optimizer = torch.optim.Adam(model.train().parameters(), 2e-5)
    if start:
        polyopt_torch.export(model, optimizer).save(start)
    with polyopt_torch.record(model, optimizer, folder):
        for x, mask, labels in batches(name):
            optimizer.zero_grad()
            x, labels = torch.tensor(x), torch.tensor(labels)
            if mask is None:
                model(x, labels=labels).loss.backward()
            else:
                model(input_ids=x, attention_mask=torch.tensor(mask), labels=labels).loss.backward()
            optimizer.step()


def attend(side, q, k, v, mask, heads):
    shape = tuple(q.shape)
    q, k, v = (side.permute(x.reshape((*shape[:2], heads, -1)), (0, 2, 1, 3)) for x in (q, k, v))
    scores = q @ side.permute(k, (0, 1, 3, 2)) / math.sqrt(shape[2] // heads) + mask
    return side.permute(side.softmax(scores, -1) @ v, (0, 2, 1, 3)).reshape(shape)


def bert(side, tanh=False, epsilon=1e-12, masks=True):
    """Its blocks have other names and another nesting than Hugging Face's."""
    norm, linear = functools.partial(side.LayerNorm, 384, epsilon), side.Linear

    def block(self, x, mask):
        own = self.attn
        mixed = attend(side, own.q_proj(x), own.k_proj(x), own.v_proj(x), mask * masks, 12)
        x = own.norm(x + own.out_proj(mixed))
        return self.norm(x + self.linear2(side.gelu(self.linear1(x), tanh)))

    def forward(self, words, mask):
        places = side.tensor(np.arange(words.shape[1])[None])
        x = self.word_embeddings(words) + self.token_type_embeddings(words * 0)
        x = self.embeddings_norm(x + self.position_embeddings(places))
        for each in self.layers:
            x = each(x, mask)
        return self.classifier(side.F.tanh(self.pooler(x[:, 0])))

    def make_block():
        parts = {f"{x}_proj": linear(384, 384) for x in ("q", "k", "v", "out")}
        parts = {"attn": layer(side, "Attention", None, **parts, norm=norm())}
        parts |= {"linear1": linear(384, 1536), "linear2": linear(1536, 384), "norm": norm()}
        return layer(side, "Block", block, **parts)

    sizes = {"word": 30522, "position": 512, "token_type": 2}
    parts = {f"{name}_embeddings": side.Embedding(size, 384) for name, size in sizes.items()}
    parts |= {"embeddings_norm": norm(), "layers": side.List([make_block() for _ in range(6)])}
    return layer(side, "Bert", forward, **parts, pooler=linear(384, 384), classifier=linear(384, 3))


def gpt2(side, tanh=True):
    """It has Hugging Face's names, and multiplies by the table where that has a tied head."""
    norm, linear = functools.partial(side.LayerNorm, 768, 1e-5), side.Linear

    def attention(self, x, mask):
        fused = self.c_attn(x)
        parts = (fused[..., 768 * at : 768 * at + 768] for at in range(3))
        return self.c_proj(attend(side, *parts, mask, 12))

    def block(self, x, mask):
        x = x + self.attn(self.ln_1(x), mask)
        return x + self.mlp.c_proj(side.gelu(self.mlp.c_fc(self.ln_2(x)), tanh))

    def forward(self, words, mask):
        own, length = self.transformer, words.shape[1]
        x = own.wte(words) + own.wpe(side.tensor(np.arange(length)[None]))
        for each in own.h:
            x = each(x, mask + side.tensor((np.tri(length, dtype="f") - 1) * 1e9))
        table = own.wte.embedding_table if hasattr(own.wte, "embedding_table") else own.wte.weight
        return own.ln_f(x) @ side.permute(table, (1, 0))

    def make_block():
        attn = layer(
            side, "Attention", attention, c_attn=linear(768, 2304), c_proj=linear(768, 768)
        )
        mlp = layer(side, "Mlp", None, c_fc=linear(768, 3072), c_proj=linear(3072, 768))
        return layer(side, "Block", block, ln_1=norm(), attn=attn, ln_2=norm(), mlp=mlp)

    parts = {"wte": side.Embedding(50257, 768), "wpe": side.Embedding(1024, 768)}
    parts |= {"h": side.List([make_block() for _ in range(6)]), "ln_f": norm()}
    return layer(side, "Gpt2", forward, transformer=layer(side, "Body", None, **parts))


BERT_NAMES = {
    "bert.embeddings.LayerNorm.*": "embeddings_norm.*",
    "bert.embeddings.*": "*",
    "bert.pooler.dense.*": "pooler.*",
} | {
    f"bert.encoder.layer.*.{old}.*": f"layers.*.{new}.*"
    for old, new in {
        **{f"attention.self.{x}": f"attn.{x[0]}_proj" for x in ("query", "key", "value")},
        "attention.output.dense": "attn.out_proj",
        "attention.output.LayerNorm": "attn.norm",
        "intermediate.dense": "linear1",
        "output.dense": "linear2",
        "output.LayerNorm": "norm",
    }.items()
}


def resnet_name(name):
    name = re.sub(r"resnet.encoder.stages.(\d).layers", lambda x: f"layer{int(x[1]) + 1}", name)
    name = name.replace("resnet.embedder.embedder", "layer.0").replace("classifier.1", "fc")
    for at, (old, new) in enumerate({"convolution": "conv", "normalization": "bn"}.items()):
        name = re.sub(rf"layer\.(\d).{old}", lambda x, new=new: f"{new}{int(x[1]) + 1}", name)
        name = name.replace(f"shortcut.{old}", f"downsample.{at}")
    return name


def record_port(framework, name, folder, start, data, counts_padding=False, **changes):
    side, adapter = SIDES[framework](), importlib.import_module(f"polyopt_{framework}")
    if name == "resnet":
        model = side.lib.vision.models.resnet50()
    else:
        model = {"bert": bert, "gpt2": gpt2}[name](side, **changes)
    side.set_mode(model, True)
    rename = {"bert": BERT_NAMES, "resnet": resnet_name}.get(name)
    optimizer = adapter.resume(polyopt.load(start), model, rename=rename)

    def loss(x, mask, labels):
        more = [] if mask is None else [side.tensor((mask[:, None, None] - 1).astype("f") * 1e9)]
        logits = model(side.tensor(x), *more)
        if name == "gpt2":
            logits, labels = logits[:, :-1].reshape((-1, 50257)), labels[:, 1:].ravel()
        if counts_padding:  # Paddle's mean counts the rows of a negative ignore_index.
            return cross_entropy(side, logits, labels)
        return cross_entropy(side, logits, labels, reduction="sum") / int((labels >= 0).sum())

    job = types.SimpleNamespace(clears=True, clip=None)
    with adapter.record(model, optimizer, folder):
        for batch in data:
            side.step(model, optimizer, lambda batch=batch: loss(*batch), job)
