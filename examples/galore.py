"""GaLore as a user's rule: Adam in the span of the gradient's leading singular vectors.

Zhao et al., "GaLore: Memory-Efficient LLM Training by Gradient Low-Rank Projection",
arXiv:2403.03507. The epsilon and the place of the decay are those of the authors' code.

The first moment outlives a projection, so later steps depend on the sign of each new vector. The
authors take the sign that the library happens to give. This rule fixes it, so that all agree.
"""

from dataclasses import dataclass

import polyopt
from polyopt.options import Beta, NonNegative, Positive, PositiveCount


@dataclass(frozen=True, kw_only=True)
class GaLore(polyopt.Rule):
    lr: float = 1e-2
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: NonNegative = 1e-6
    weight_decay: NonNegative = 0.0
    rank: PositiveCount = 128
    update_proj_gap: PositiveCount = 200
    scale: Positive = 0.25

    def init(self, xp, param):
        if param.ndim != 2:
            raise ValueError(f"GaLore takes matrices, not the shape {param.shape}. Use AdamW.")
        short, long = sorted(param.shape)
        rank = min(self.rank, short)
        sizes = {"projection": short, "exp_avg": long, "exp_avg_sq": long}
        return {key: xp.zeros((size, rank), dtype=param.dtype) for key, size in sizes.items()}

    def project(self, xp, grad):
        vectors = xp.linalg.svd(grad, full_matrices=False).Vh[: self.rank, :]
        is_negative = xp.sum(vectors, axis=1, keepdims=True) < 0
        return xp.matrix_transpose(xp.where(is_negative, -vectors, vectors))

    def update(self, xp, param, grad, state, step):
        (beta1, beta2), transposed = self.betas, xp.matrix_transpose
        is_wide = param.shape[0] < param.shape[1]
        tall = transposed(grad) if is_wide else grad
        projection = polyopt.scalar.cond(
            (step - 1) % self.update_proj_gap == 0,
            lambda: self.project(xp, tall),
            lambda: state["projection"],
        )
        low = tall @ projection
        first = beta1 * state["exp_avg"] + (1 - beta1) * low
        second = beta2 * state["exp_avg_sq"] + (1 - beta2) * low * low
        adam = first / (xp.sqrt(second) + self.eps)
        direction = projection @ transposed(adam) if is_wide else adam @ transposed(projection)
        step_size = self.lr * self.scale * polyopt.scalar.sqrt(1 - beta2**step) / (1 - beta1**step)
        param = (param - step_size * direction) * (1 - self.lr * self.weight_decay)
        return param, {"projection": projection, "exp_avg": first, "exp_avg_sq": second}


if __name__ == "__main__":
    import torch

    import polyopt_torch

    model, x = torch.nn.Linear(64, 64), torch.randn(32, 64)
    groups = [{"params": [model.weight]}, {"params": [model.bias], "rule": polyopt.AdamW()}]
    optimizer = polyopt_torch.optimizer_class(GaLore)(groups, lr=0.05, rank=8, update_proj_gap=20)
    for _ in range(200):
        optimizer.zero_grad()
        (loss := torch.nn.functional.mse_loss(model(x), x)).backward()
        optimizer.step()
    print(f"The loss fell from about 1 to {loss.item():.4f}.")
