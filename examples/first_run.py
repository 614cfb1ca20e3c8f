"""Train a tiny network in the one framework that you have, and carry its run through a file.

python examples/first_run.py [torch|paddle|mindspore]
"""

import importlib
import importlib.util
import sys
import tempfile
from pathlib import Path

import numpy as np

import polyopt

X = np.random.default_rng(0).normal(size=(64, 4)).astype(np.float32)
Y = np.sin(X).sum(1, keepdims=True)


def in_torch(torch):
    nn = torch.nn

    def step(model, optimizer):
        optimizer.zero_grad()
        loss = (model(torch.tensor(X)) - torch.tensor(Y)).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return lambda: nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1)), step


def in_paddle(paddle):
    nn = paddle.nn

    def step(model, optimizer):
        optimizer.clear_grad()
        loss = (model(paddle.to_tensor(X)) - paddle.to_tensor(Y)).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return lambda: nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1)), step


def in_mindspore(mindspore):
    nn = mindspore.nn

    def step(model, optimizer):
        def loss_of():
            return (model(mindspore.Tensor(X)) - mindspore.Tensor(Y)).square().mean()

        loss, grads = mindspore.value_and_grad(loss_of, None, optimizer.parameters)()
        optimizer(grads)
        return float(loss)

    return lambda: nn.SequentialCell(nn.Dense(4, 32), nn.Tanh(), nn.Dense(32, 1)), step


FRAMEWORKS = {"torch": in_torch, "paddle": in_paddle, "mindspore": in_mindspore}


def main():
    name = next((x for x in sys.argv[1:] or FRAMEWORKS if importlib.util.find_spec(x)), None)
    if name not in FRAMEWORKS:
        sys.exit(f"This needs one of {', '.join(FRAMEWORKS)}, installed.")
    network, step = FRAMEWORKS[name](importlib.import_module(name))
    adapter = importlib.import_module(f"polyopt_{name}")

    model = network()
    params = model.trainable_params() if name == "mindspore" else model.parameters()
    optimizer = adapter.Optimizer(params, "adamw", lr=0.02)
    losses = [step(model, optimizer) for _ in range(50)]
    print(f"{name}: the loss fell from {losses[0]:.3f} to {losses[-1]:.3f} in 50 steps.")
    print(f"The {optimizer.engines[0]} engine took them.")

    with tempfile.TemporaryDirectory() as folder:
        file, other = Path(folder, "run.safetensors"), network()
        adapter.export(model, optimizer).save(file)  # Any of the three frameworks can resume it.
        resumed = adapter.resume(polyopt.load(file), other)
    gap = max(abs(step(model, optimizer) - step(other, resumed)) for _ in range(50))
    print(f"A new model resumed from the file. Over 50 more steps its loss was {gap:g} away.")


if __name__ == "__main__":
    main()
