"""Recognize a cross-entropy from logits and their gradient, wherever the loss was computed."""

import numpy as np

from polyopt.checkpoint.layer_samples import CrossEntropy, spread
from polyopt.checkpoint.samples import norm
from polyopt.model.arrays import NumpyArray, last_digit

_FITTED_ROWS, _MOST_LABELS = 32, 4096
Rows = dict[int, NumpyArray]  # for each axis that may be that of the classes


def _some_rows(array: NumpyArray) -> NumpyArray:
    return array[spread(array.shape[:-1], _FITTED_ROWS)]


def fitted_rows(logits: NumpyArray) -> Rows:
    """Copy the few rows to which the loss is fitted. In an image, the classes are the channels."""
    axes = (-1, 1)[: logits.ndim - 1]
    return {axis: _some_rows(np.moveaxis(logits, axis, -1)) for axis in axes}


def fit_cross_entropy(logits: Rows, gradient: NumpyArray) -> CrossEntropy | None:
    """Fit weight * (softmax - smoothed label) to a whole gradient."""
    fits = (_fit(rows, np.moveaxis(gradient, axis, -1)) for axis, rows in logits.items())
    return next(filter(None, fits), None)


def _fit(logits: NumpyArray, gradient: NumpyArray) -> CrossEntropy | None:
    found, eps = _some_rows(gradient).astype(np.float64), last_digit(gradient)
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
