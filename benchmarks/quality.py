"""Train a small language model with each form of weights and state, and print the held-out loss.

The text is the source of Python's own library. Every form computes its forward and backward pass
in float32, so that only what is stored differs. It takes about 15 minutes on one core.
"""

import argparse
import sysconfig
from pathlib import Path

import torch
from forms import BASELINE, FORMS, NEAREST, Form
from torch import nn
from torch.nn import functional

WIDTH, LAYERS, HEADS, CONTEXT, BATCH = 64, 4, 4, 64, 16
LR, TOLERANCE = 1e-3, 0.01


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        x = self.bytes(text[:, :-1]) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return functional.cross_entropy(
            self.head(self.norm(x)).flatten(0, 1), text[:, 1:].flatten()
        )


def texts() -> tuple[torch.Tensor, torch.Tensor]:
    """Return the bytes to train on, and those of every tenth module, which are held out."""
    modules = [x.read_bytes() for x in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]
    parts = [x for at, x in enumerate(modules) if at % 10], modules[::10]
    trained, held = (torch.frombuffer(bytearray(b"".join(x)), dtype=torch.uint8) for x in parts)
    return trained.long(), held.long()


def loss_on(model: Model, text: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
    weights = {name: each.float() for name, each in model.named_parameters()}
    batch = text[starts[:, None] + torch.arange(CONTEXT + 1)]
    return torch.func.functional_call(model, weights, (batch,))


def held_out_loss(form: Form, seed: int, steps: int) -> float:
    trained, held = texts()
    torch.manual_seed(seed)
    model = Model().to(form.dtype)
    optimizer = form.optimizer(list(model.parameters()), LR, seed)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for starts in torch.randint(len(trained) - CONTEXT, (steps, BATCH)):
        loss_on(model, trained, starts).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        batches = torch.linspace(0, len(held) - CONTEXT - 2, 2048).long().split(256)
        return sum(loss_on(model, held, each).item() for each in batches) / len(batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # Sums are then added in the same order on any machine.
    seeds, losses = range(arguments.seeds), {}
    print(
        "| Weights | State | Held-out loss, by seed | Largest gap | Within 0.01 |\n"
        + "|---" * 5
        + "|"
    )
    for form in (*FORMS, NEAREST):
        losses[form] = [held_out_loss(form, seed, arguments.steps) for seed in seeds]
        gap = max(abs(x - y) for x, y in zip(losses[form], losses[BASELINE], strict=True))
        found = ", ".join(f"{each:.4f}" for each in losses[form])
        print(
            f"| {form.label} | {found} | {gap:.4f} | {'yes' if gap <= TOLERANCE else 'NO'} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
