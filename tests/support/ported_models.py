"""A language model and a residual network, built of each framework's own layers, with faults."""

import contextlib
import importlib
import types

import numpy as np

WORDS, WIDTH, HEADS, LENGTH, BATCH = 50, 32, 4, 12, 6
CORRECT = {
    "net": "language",
    "seed": 0,
    "steps": 4,
    "adam": True,
    "activation": "gelu",
    "functional": False,  # whether activations, dropout and the rotary base are no layers
    "epsilon": 1e-5,
    "momentum": 0.1,  # the weight of the new batch
    "padding_idx": None,
    "dropout": 0.0,
    "training": True,
    "masks_padding": True,
    "causal": True,
    "base": 1e4,
    "residual": "input",
    "norm_first": False,
    "tied": False,
    "smoothing": 0.0,
    "ignore_index": 0,
    "shift": 1,
    "auxiliary": 0.01,
    "z_loss": 0.0,
    "by_tokens": True,
    "embedding_scale": 1.0,
    "detached": False,
    "clears": True,
    "clip": None,
    "deviation": None,  # of the matrices at the start
}


class Torch:
    def __init__(self):
        import torch

        self.lib, self.nn, self.F = torch, torch.nn, torch.nn.functional
        self.Module, self.Linear, self.List = self.nn.Module, self.nn.Linear, self.nn.ModuleList
        self.tensor, self.concat, self.softmax = torch.tensor, torch.cat, self.F.softmax
        self.permute, self.logsumexp, self.detach = torch.permute, torch.logsumexp, torch.detach
        self.Embedding, self.LayerNorm = self.nn.Embedding, self.nn.LayerNorm
        self.MaxPool = self.nn.MaxPool2d

    def GELU(self, tanh):
        return self.nn.GELU("tanh" if tanh else "none")

    def gelu(self, x, tanh):
        return self.F.gelu(x, approximate="tanh" if tanh else "none")

    def Conv(self, inputs, outputs):
        return self.nn.Conv2d(inputs, outputs, 3, padding=1)

    def BatchNorm(self, width, momentum):
        return self.nn.BatchNorm2d(width, momentum=momentum)

    def set_mode(self, model, training):
        model.train(training)

    def optimizer(self, model, adam):
        optim, params = self.lib.optim, model.parameters()
        return optim.Adam(params, 1e-3) if adam else optim.SGD(params, 0.02, 0.9)

    def step(self, model, optimizer, loss, job):
        if job.clears:
            optimizer.zero_grad()
        loss().backward()
        if job.clip:
            self.nn.utils.clip_grad_norm_(model.parameters(), job.clip)
        optimizer.step()


class Paddle:
    def __init__(self):
        import paddle

        self.lib, self.nn, self.F = paddle, paddle.nn, paddle.nn.functional
        self.Module, self.Linear, self.List = self.nn.Layer, self.nn.Linear, self.nn.LayerList
        self.tensor, self.concat, self.softmax = paddle.to_tensor, paddle.concat, self.F.softmax
        self.permute, self.logsumexp = paddle.transpose, paddle.logsumexp
        self.Embedding, self.LayerNorm = self.nn.Embedding, self.nn.LayerNorm
        self.GELU, self.gelu, self.MaxPool = self.nn.GELU, self.F.gelu, self.nn.MaxPool2D
        self.detach = paddle.Tensor.detach

    def Conv(self, inputs, outputs):
        return self.nn.Conv2D(inputs, outputs, 3, padding=1)

    def BatchNorm(self, width, momentum):
        return self.nn.BatchNorm2D(width, momentum=1 - momentum)

    def set_mode(self, model, training):
        model.train() if training else model.eval()

    def optimizer(self, model, adam):
        optim, params = self.lib.optimizer, model.parameters()
        if adam:
            return optim.Adam(1e-3, parameters=params)
        return optim.Momentum(0.02, 0.9, parameters=params)

    def step(self, model, optimizer, loss, job):
        if job.clears:
            optimizer.clear_grad()
        loss().backward()
        if job.clip:
            self.nn.utils.clip_grad_norm_(model.parameters(), job.clip)
        optimizer.step()


class MindSpore:
    def __init__(self):
        import mindspore

        import polyopt_mindspore

        polyopt_mindspore.backend.device()  # It absorbs the first operation's error.
        self.lib, self.nn, self.F = mindspore, mindspore.nn, mindspore.ops
        self.Module, self.List, self.GELU = self.nn.Cell, self.nn.CellList, self.nn.GELU
        self.tensor, self.concat, self.softmax = mindspore.Tensor, self.F.cat, self.F.softmax
        self.permute, self.logsumexp = self.F.transpose, self.F.logsumexp
        self.MaxPool, self.detach = self.nn.MaxPool2d, self.F.stop_gradient
        self.Linear, self.Embedding = self.nn.Dense, self.nn.Embedding

    def LayerNorm(self, width, epsilon):
        return self.nn.LayerNorm([width], epsilon=epsilon)

    def gelu(self, x, tanh):
        return self.F.gelu(x, "tanh" if tanh else "none")

    def Conv(self, inputs, outputs):
        return self.nn.Conv2d(inputs, outputs, 3, has_bias=True)

    def BatchNorm(self, width, momentum):
        return self.nn.BatchNorm2d(width, momentum=1 - momentum)

    def set_mode(self, model, training):
        model.set_train(training)

    def optimizer(self, model, adam):
        import polyopt
        import polyopt_mindspore

        if adam:
            return polyopt_mindspore.Optimizer(model.trainable_params(), polyopt.Adam(lr=1e-3))
        return self.nn.Momentum(model.trainable_params(), 0.02, 0.9)

    def step(self, model, optimizer, loss, job):
        optimizer(self.lib.value_and_grad(loss, None, optimizer.parameters)()[1])


SIDES = {"torch": Torch, "paddle": Paddle, "mindspore": MindSpore}


def layer(side, kind, forward, **parts):
    """Return an object of a new class `kind`, which holds the parts and calls `forward`."""

    def call(self, *arguments):
        return forward(self, *arguments)

    made = type(kind, (side.Module,), {"forward": call, "construct": call})()
    for name, part in parts.items():
        if part is not None:
            setattr(made, name, part)
    return made


def activation(side, job):
    """Return a layer, or None, and what applies the activation."""
    tanh = job.activation == "tanh gelu"
    if job.functional:
        return None, side.F.relu if job.activation == "relu" else lambda x: side.gelu(x, tanh)
    kinds = {"relu": side.nn.ReLU, "leaky": lambda: side.nn.LeakyReLU(0.1)}
    made = kinds.get(job.activation, lambda: side.GELU(tanh))()
    return made, made


def attention(side, job):
    half = WIDTH // HEADS // 2

    def rotate(self, x):
        angles = np.outer(np.arange(LENGTH), job.base ** -(np.arange(half) / half))
        cos, sin = (side.tensor(f(angles).astype("f")) for f in (np.cos, np.sin))
        first, second = x[..., :half], x[..., half:]
        return side.concat([first * cos - second * sin, second * cos + first * sin], -1)

    def attend(self, x, mask):
        q, k, v = (
            side.permute(each(x).reshape((BATCH, LENGTH, HEADS, -1)), (0, 2, 1, 3))
            for each in (self.q, self.k, self.v)
        )
        q, k = (rotate(self, each) if job.functional else self.rotary(each) for each in (q, k))
        scores = q @ side.permute(k, (0, 1, 3, 2)) / (2 * half) ** 0.5 + mask
        mixed = side.permute(side.softmax(scores, -1) @ v, (0, 2, 1, 3))
        return self.o(mixed.reshape((BATCH, LENGTH, WIDTH)))

    rotary = None if job.functional else layer(side, "Rotary", rotate, base=job.base)
    parts = {name: side.Linear(WIDTH, WIDTH) for name in "qkvo"}
    return layer(side, "Attention", attend, rotary=rotary, **parts)


def block(side, job, gates):
    act, activate = activation(side, job)

    def forward(self, x, mask):
        x = x + self.attn(self.norm1(x), mask)
        normed = x if job.residual == "post-norm" else self.norm2(x)
        gates.append(side.softmax(self.router(normed), -1))
        hidden = activate(self.up(side.detach(normed) if job.detached else normed))
        mixed = self.down(hidden) * gates[-1][..., :1]
        mixed = self.mix(mixed)
        if not job.functional:
            mixed = self.drop(mixed)
        elif job.dropout:
            mixed = side.F.dropout(mixed, job.dropout)
        if job.residual == "post-norm":
            return self.norm2(x + mixed)
        return {"input": x + mixed, "normed": normed + mixed, "none": mixed}[job.residual]

    return layer(
        side,
        "Block",
        forward,
        norm1=side.LayerNorm(WIDTH, 1e-5),
        attn=attention(side, job),
        norm2=side.LayerNorm(WIDTH, job.epsilon),
        router=side.Linear(WIDTH, 3),
        up=side.Linear(WIDTH, 2 * WIDTH),
        act=act,
        down=side.Linear(2 * WIDTH, WIDTH),
        mix=side.Linear(WIDTH, WIDTH),
        drop=None if job.functional else side.nn.Dropout(p=job.dropout),
    )


def cross_entropy(side, logits, labels, **options):
    labels = labels.astype(np.int32 if isinstance(side, MindSpore) else np.int64)
    return side.F.cross_entropy(logits, side.tensor(labels), **options)


def language(side, job):
    gates = []

    def forward(self, words, mask):
        x = self.table(words) * job.embedding_scale
        for each in self.blocks:
            x = each(x, mask)
        return self.head(self.norm(x))

    def loss(random):
        words = random.integers(1, WORDS, (BATCH, LENGTH))
        for row in words[2:]:  # The sequences are padded on the left.
            row[: random.integers(2, 6)] = 0
        seen = np.tri(LENGTH, dtype=bool) | (not job.causal)
        seen = seen & ((words > 0)[:, None, None] | (not job.masks_padding))
        mask = np.where(seen | np.eye(LENGTH, dtype=bool), 0, -1e9).astype("f")
        gates.clear()
        logits = model(side.tensor(words), side.tensor(mask)).reshape((-1, WORDS))
        labels = np.roll(words, -job.shift, 1).ravel()
        options = {"ignore_index": job.ignore_index, "label_smoothing": job.smoothing}
        options["reduction"] = "mean" if job.by_tokens else "sum"
        total = cross_entropy(side, logits, labels, **options) / (
            1 if job.by_tokens else labels.size
        )
        total += job.z_loss * (side.logsumexp(logits, -1) ** 2).mean()
        return total + job.auxiliary * sum((each.mean((0, 1)) ** 2).sum() for each in gates)

    model = layer(
        side,
        "Language",
        forward,
        table=side.Embedding(WORDS, WIDTH, padding_idx=job.padding_idx),
        blocks=side.List([block(side, job, gates) for _ in range(2)]),
        norm=side.LayerNorm(WIDTH, 1e-5),
        head=side.Linear(WIDTH, WORDS),
    )
    if job.tied:
        model.head.weight = model.table.weight
    return model, loss


def residual(side, job):
    act, activate = activation(side, job)

    def forward(self, x):
        x = self.pool(activate(self.bn1(self.conv1(x))))
        x = side.F.relu(x + self.bn2(self.conv2(x)))
        return self.head(self.conv3(x).mean((2, 3)))

    def loss(random):
        images = side.tensor(random.normal(size=(BATCH, 3, 16, 16)).astype("f"))
        labels = random.integers(5, size=BATCH)
        return cross_entropy(side, model(images), labels, label_smoothing=job.smoothing)

    layers = {"conv1": side.Conv(3, 16), "bn1": side.BatchNorm(16, job.momentum), "act": act}
    layers |= {"pool": side.MaxPool(2, 2), "conv2": side.Conv(16, 16)}
    layers |= {"bn2": side.BatchNorm(16, job.momentum), "conv3": side.Conv(16, 12)}
    model = layer(side, "Residual", forward, **layers, head=side.Linear(12, 5))
    return model, loss


def stock(side, job):
    """Each framework's own encoder layer. Paddle's has three matrices where the others have one."""
    options = {"normalize_before" if isinstance(side, Paddle) else "norm_first": job.norm_first}
    options |= {} if isinstance(side, Paddle) else {"batch_first": True}
    encoder = side.nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, job.dropout, **options)

    def forward(self, x, mask):
        return self.head(self.encoder(self.first(x), mask).mean(1))

    def loss(random):
        x = side.tensor(random.normal(size=(BATCH, LENGTH, 7)).astype("f"))
        mask = side.tensor((np.tri(LENGTH, dtype="f") - 1) * 1e9 * job.causal)
        return cross_entropy(side, model(x, mask), random.integers(5, size=BATCH))

    parts = {"first": side.Linear(7, WIDTH), "encoder": encoder, "head": side.Linear(WIDTH, 5)}
    model = layer(side, "Stock", forward, **parts)
    return model, loss


def fill(live, job):
    """Give each tensor values that depend on its name alone."""
    for each in live.weights():
        name, shape = each.names[0], each.spec.shape[:: -1 if each.transposed else 1]
        if each.role == "buffer":
            continue
        name = name.replace("dense", "linear")  # MindSpore's encoder layer calls them so.
        # A head that has lost its tie starts as a copy of the table.
        random = np.random.default_rng([job.seed, *name.replace("head.", "table.").encode()])
        deviation = job.deviation or np.prod(shape[1:]) ** -0.5
        value = random.normal(0, deviation if shape[1:] else 0.3 * (job.deviation or 0.3), shape)
        if "_proj" in name:  # A fused matrix has the values of its parts.
            whole = np.random.default_rng(job.seed).normal(0, 0.2, (4, WIDTH, *shape[1:]))
            part = name.split(".")[2].partition("_")[0]
            value = whole[:3].reshape(shape) if part == "in" else whole["qkvo".index(part[0])]
        value += len(shape) == 1 and name.endswith("weight")
        value[0] *= name.replace("head.", "table.") != "table.weight" or job.net != "language"
        live.backend.write(each.tensor, value.T if each.transposed else value)


def run(framework, folder, **changes):
    """Train, and record if there is a folder. Return all tensors."""
    side, job = SIDES[framework](), types.SimpleNamespace(**CORRECT | changes)
    adapter = importlib.import_module(f"polyopt_{framework}")
    seed = {"torch": "manual_seed", "paddle": "seed", "mindspore": "set_seed"}[framework]
    getattr(side.lib, seed)(job.seed)
    model, loss = {"language": language, "residual": residual, "stock": stock}[job.net](side, job)
    live = importlib.import_module(f"polyopt_{framework}.transfer").TRANSFER.live_model(model)
    fill(live, job)
    side.set_mode(model, job.training)
    optimizer, random = side.optimizer(model, job.adam), np.random.default_rng(job.seed)
    with adapter.record(model, optimizer, folder) if folder else contextlib.nullcontext():
        for _ in range(job.steps):
            side.step(model, optimizer, lambda: loss(random), job)
    side.set_mode(model, True)
    return {each.names[0]: live.backend.read(each.tensor) for each in live.weights()}
