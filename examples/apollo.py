"""APOLLO as a user's rule: Adam on a random projection finds a scale for the whole gradient.

Zhu et al., "APOLLO: SGD-like Memory, AdamW-level Performance", arXiv:2412.05270. The epsilons and
the place of the decay are those of the authors' code. For APOLLO-Mini, set rank=1, scale=128 and
scale_type="tensor".
"""

import math
from dataclasses import dataclass
from typing import Literal

import polyopt
from polyopt.options import Beta, Count, NonNegative, Positive, PositiveCount


@dataclass(frozen=True, kw_only=True)
class Apollo(polyopt.Rule):
    lr: float = 1e-2
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: NonNegative = 1e-6
    weight_decay: NonNegative = 0.0
    rank: PositiveCount = 256
    update_proj_gap: PositiveCount = 200
    scale: Positive = 1.0
    scale_type: Literal["channel", "tensor"] = "channel"
    seed: Count = 0

    def init(self, xp, param):
        if param.ndim != 2:
            raise ValueError(f"Apollo takes matrices, not the shape {param.shape}. Use AdamW.")
        short, long = sorted(param.shape)
        sizes = {"projection": short, "exp_avg": long, "exp_avg_sq": long}
        state = {key: xp.zeros((size, self.rank), dtype=param.dtype) for key, size in sizes.items()}
        return state | {"last_norm": xp.full((), xp.inf, dtype=param.dtype)}

    def update(self, xp, param, grad, state, step):
        (beta1, beta2), norm = self.betas, xp.linalg.vector_norm
        tall = xp.matrix_transpose if param.shape[0] < param.shape[1] else lambda x: x
        projection = polyopt.scalar.cond(
            (step - 1) % self.update_proj_gap == 0,
            lambda: xp.random.normal((self.seed, step), state["projection"]) / math.sqrt(self.rank),
            lambda: state["projection"],
        )
        low = tall(grad) @ projection
        first = beta1 * state["exp_avg"] + (1 - beta1) * low
        second = beta2 * state["exp_avg_sq"] + (1 - beta2) * low * low
        over = {"axis": 1 if self.scale_type == "channel" else None, "keepdims": True}
        factor = norm(first / (xp.sqrt(second) + self.eps), **over) / (norm(low, **over) + 1e-8)
        scaled = grad * tall(factor)
        size = norm(scaled)  # It may grow by 1% a step.
        limiter = xp.maximum(size / (state["last_norm"] + 1e-8), 1.01) / 1.01
        gain = polyopt.scalar.sqrt(self.scale * (1 - beta2**step)) / (1 - beta1**step)
        param = (param - self.lr * gain / limiter * scaled) * (1 - self.lr * self.weight_decay)
        moments = {"exp_avg": first, "exp_avg_sq": second}
        return param, moments | {"projection": projection, "last_norm": size / limiter}


if __name__ == "__main__":
    import torch

    import polyopt_torch

    layers = [torch.nn.Linear(64, 64, bias=False) for _ in range(2)]
    # A group for each matrix gives it a seed, and so a projection, of its own.
    groups = [{"params": [each.weight], "seed": at} for at, each in enumerate(layers)]
    optimizer = polyopt_torch.optimizer_class(Apollo)(groups, lr=0.01, rank=8, update_proj_gap=20)
    model, x = torch.nn.Sequential(*layers), torch.randn(32, 64)
    for _ in range(100):
        optimizer.zero_grad()
        (loss := torch.nn.functional.mse_loss(model(x), x)).backward()
        optimizer.step()
    print(f"The loss fell from about 1 to {loss.item():.4f}.")
