"""Recognize a cross-entropy from logits and their gradient, wherever the loss was computed."""

import numpy as np

from polyopt.checkpoint.layer_samples import CrossEntropy, spread
from polyopt.checkpoint.samples import norm
from polyopt.model.arrays import NumpyArray, last_digit

_FITTED_ROWS, _MOST_LABELS = 32, 4096


def fitted_rows(array: NumpyArray) -> NumpyArray:
    """Copy the few rows of logits, or of their gradient, to which the loss is fitted."""
    return array[spread(array.shape[:-1], _FITTED_ROWS)]


def fit_cross_entropy(logits: NumpyArray, gradient: NumpyArray) -> CrossEntropy | None:
    """Fit weight * (softmax - smoothed label) to a whole gradient. `logits` are `fitted_rows`."""
    found, eps = fitted_rows(gradient).astype(np.float64), last_digit(gradient)
    counted = found.any(axis=1)
    found, scores = found[counted], logits[counted].astype(np.float64)
    chances = np.exp(scores - scores.max(axis=1, keepdims=True))
    chances /= chances.sum(axis=1, keepdims=True)
    if not (found.size and np.isfinite(found).all() and np.isfinite(chances).all()):
        return None
    weight = 0.0
    for _ in range(3):  # Under smoothing, a confident row's label shows only once `weight` does.
        one_hot = np.zeros_like(found)
        one_hot[np.arange(len(found)), (found - weight * chances).argmin(axis=1)] = 1
        terms = np.stack([chances - one_hot, one_hot - 1 / found.shape[1]]).reshape(2, -1)
        products = terms @ terms.T
        # Where all logits are equal, smoothing cannot be told from a smaller weight.
        if np.linalg.det(products) <= (1000 * min(eps, 1e-5)) ** 2 * products.diagonal().prod():
            return None
        weight, smoothed = np.linalg.solve(products, terms @ found.ravel())
        error = np.abs(np.array([weight, smoothed]) @ terms - found.ravel()).sum()
        if error < max(1e-3, 4 * eps) * weight * len(found):
            break
    else:
        return None
    rows = gradient.reshape(-1, gradient.shape[-1])[:_MOST_LABELS]
    labels = np.where(rows.any(axis=1), rows.argmin(axis=1), -1)
    # A confident row's gradient is a small difference, and a softmax adds up all the classes.
    rounding = eps * weight * len(found) ** 0.5 / norm(found) + 4e-8 * found.shape[1] ** 0.5
    return CrossEntropy(float(weight), float(smoothed / weight), labels.tolist(), float(rounding))
