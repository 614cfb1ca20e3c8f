"""A whole training step of a small transformer: forward, backward and update.

Here the framework's worker threads are awake when the update starts, and compete with polyopt's.
The update is a small part of the step, so all entrants train one model, in the same memory.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from contests import Contest, Step

VOCABULARY, WIDTH, HEADS, LAYERS = 4096, 256, 4, 4
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, (4, 32))
ENCODER = (WIDTH, HEADS, 4 * WIDTH, 0.0)
WIDE, WIDE_LAYERS = 1024, 24


def _contest(trainer: Callable[..., Step], ours: Any, natives: dict[str, Any]) -> Contest:
    entrants = {name: functools.partial(trainer, cls) for name, cls in natives.items()}
    return Contest(ours.__name__, functools.partial(trainer, ours), entrants)


def torch_contest() -> Contest:
    import torch
    from torch import nn

    import polyopt_torch

    layers = [nn.TransformerEncoderLayer(*ENCODER, batch_first=True) for _ in range(LAYERS)]
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY))

    def trainer(cls: Any) -> Step:
        optimizer, tokens = cls(model.parameters(), lr=1e-5), torch.tensor(TOKENS)

        def step() -> None:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
            optimizer.step()

        return step

    natives = {"AdamW": torch.optim.AdamW} | {
        f"AdamW {flag}": functools.partial(torch.optim.AdamW, **{flag: True})
        for flag in ("foreach", "fused")
    }
    return _contest(trainer, polyopt_torch.AdamW, natives)


def backward_contest() -> Contest:
    """With 25 million parameters and a batch of 8, most of a training step is the update."""
    import torch
    from torch import nn

    import polyopt_torch

    layers = [x for _ in range(WIDE_LAYERS) for x in (nn.Linear(WIDE, WIDE), nn.LayerNorm(WIDE))]
    model, batch = nn.Sequential(*layers), torch.randn(8, WIDE)

    def in_backward() -> Step:
        optimizer = polyopt_torch.AdamW(model.parameters(), lr=1e-5)

        def step() -> None:
            with polyopt_torch.step_in_backward(optimizer):
                (model(batch) * batch).mean().backward()

        return step

    def afterwards() -> Step:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

        def step() -> None:
            (model(batch) * batch).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    return Contest("AdamW", in_backward, {"fused": afterwards})


def paddle_contest() -> Contest:
    import paddle
    from paddle import nn

    import polyopt_paddle

    layers = [nn.TransformerEncoderLayer(*ENCODER) for _ in range(LAYERS)]
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY))

    def trainer(cls: Any) -> Step:
        optimizer, tokens = cls(1e-5, parameters=model.parameters()), paddle.to_tensor(TOKENS)

        def step() -> None:
            optimizer.clear_grad()
            nn.functional.cross_entropy(model(tokens), tokens).backward()
            optimizer.step()

        return step

    natives = {
        "Adam multi-tensor": functools.partial(paddle.optimizer.Adam, use_multi_tensor=True),
        "AdamW": paddle.optimizer.AdamW,
    }
    return _contest(trainer, polyopt_paddle.AdamW, natives)


def mindspore_contest() -> Contest:
    from mindspore import Tensor, nn, ops

    import polyopt_mindspore

    class Loss(nn.Cell):
        def construct(self, scores: Any, tokens: Any) -> Any:
            return ops.cross_entropy(
                ops.reshape(scores, (-1, VOCABULARY)), ops.reshape(tokens, (-1,))
            )

    layers = [nn.TransformerEncoderLayer(*ENCODER, batch_first=True) for _ in range(LAYERS)]
    model = nn.SequentialCell(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Dense(WIDTH, VOCABULARY))

    def trainer(cls: Any) -> Step:
        params, tokens = model.trainable_params(), Tensor(TOKENS.astype(np.int32))
        train = nn.TrainOneStepCell(nn.WithLossCell(model, Loss()), cls(params, 1e-5))

        def step() -> None:
            train(tokens, tokens)
            params[-1].data_ptr()  # This waits for the queued operations.

        return step

    natives = {"Adam": nn.Adam, "AdamWeightDecay": nn.AdamWeightDecay}
    return _contest(trainer, polyopt_mindspore.Adam, natives)


TRAINING = {"torch": torch_contest, "paddle": paddle_contest, "mindspore": mindspore_contest}
