"""examples/apollo.py and examples/galore.py, against the code of the papers' authors."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import polyopt_torch
from apollo import Apollo
from galore import GaLore
from polyopt.model.layout import NUMPY
from problems import drift, rate_factor, weights

SHAPES, RANK, GAP, STEPS = [(9, 9), (9, 9), (14, 6), (6, 14)], 3, 4, 10
OPTIONS = {"lr": 0.02, "betas": (0.8, 0.95), "weight_decay": 0.1}
OPTIONS |= {"rank": RANK, "update_proj_gap": GAP, "scale": 0.5}
each_engine = pytest.mark.parametrize("engine", ["fused", "foreach", "eager"])


@pytest.fixture
def authors(monkeypatch):
    monkeypatch.syspath_prepend(Path(sys.prefix) / "references")
    return pytest.importorskip


def gradients(step):
    """Their singular values lie well apart. They grow and shrink, for APOLLO's limiter."""
    random = np.random.default_rng(step)
    for rows, columns in SHAPES:
        left, _, right = np.linalg.svd(random.normal(size=(rows, columns)), full_matrices=False)
        values = 10.0 ** -(step % 3 + 2) * 0.6 ** np.arange(len(right))
        yield torch.tensor(left * values @ right, dtype=torch.float32)


def side_by_side(rule, engine, their_class, **their_group):
    """After each step, yield its number and each matrix's weights and state on both sides."""
    ours, theirs = ([torch.tensor(x, requires_grad=True) for x in weights(SHAPES)] for _ in "12")
    seeds = [{"seed": 1 + at} if isinstance(rule, Apollo) else {} for at in range(len(SHAPES))]
    groups = [{"params": [param], **seed} for param, seed in zip(ours, seeds, strict=True)]
    optimizer = polyopt_torch.Optimizer(groups, rule, engine=engine)
    group = {"params": theirs, "proj_type": "std"} | OPTIONS | their_group
    reference = their_class([group], no_deprecation_warning=True)
    for step in range(1, STEPS + 1):
        for one, other, grad in zip(ours, theirs, gradients(step), strict=True):
            one.grad, other.grad = grad, grad.clone()
        for each in (optimizer, reference):
            for group in each.param_groups:
                group["lr"] = OPTIONS["lr"] * rate_factor(step)
            each.step()
        pairs = zip(ours, theirs, strict=True)
        yield (
            step,
            [(x.detach(), optimizer.state[x], y.detach(), reference.state[y]) for x, y in pairs],
        )


def gaps(matrices, with_state=True):
    """The authors transpose the moments of a wide matrix, and the projection of a tall one."""
    for (ours, state, theirs, their_state), start in zip(matrices, weights(SHAPES), strict=True):
        yield drift([ours.numpy()], [theirs.numpy()], [start])
        is_wide, projection = start.shape[0] < start.shape[1], their_state["projector"].ortho_matrix
        expected = {key: their_state[key] for key in ("exp_avg", "exp_avg_sq")}
        expected = {key: x.T if is_wide else x for key, x in expected.items()}
        expected["projection"] = projection if is_wide else projection.T
        if "last_norm" in state:
            expected["last_norm"] = their_state["scaled_grad"]
        for key, x in expected.items() if with_state else ():
            yield drift([state[key].numpy()], [x.numpy()])


@each_engine
@pytest.mark.parametrize("scale_type", ["channel", "tensor"])
def test_apollo_follows_its_authors_given_our_random_matrices(
    authors, monkeypatch, scale_type, engine
):
    projectors, step = authors("apollo_torch.random_projector"), 0

    def our_matrix(shape, seed, **_):
        drawn = NUMPY.random.normal((seed, step + 1), np.float32(0), (max(shape), RANK))
        return torch.tensor(drawn.T if shape[0] == RANK else drawn)

    monkeypatch.setattr(projectors, "stable_randn", our_matrix)
    monkeypatch.setattr(projectors, "next_seed", lambda seed: seed)  # It is the matrix's number.
    rule, theirs = Apollo(**OPTIONS, scale_type=scale_type), authors("apollo_torch").APOLLOAdamW
    for step, matrices in side_by_side(rule, engine, theirs, proj="random", scale_type=scale_type):
        assert max(gaps(matrices)) < 1e-5, step


@each_engine
def test_galore_follows_its_authors_given_our_signs(authors, monkeypatch, engine):
    projector = authors("galore_torch.galore_projector").GaLoreProjector
    unchanged = projector.get_orthogonal_matrix

    def with_our_signs(self, grad, rank, type):
        vectors = unchanged(self, grad, rank, type)
        return vectors * vectors.sum(1 if type == "right" else 0, keepdim=True).sign()

    monkeypatch.setattr(projector, "get_orthogonal_matrix", with_our_signs)
    for step, matrices in side_by_side(
        GaLore(**OPTIONS), engine, authors("galore_torch").GaLoreAdamW
    ):
        assert max(gaps(matrices)) < 2e-5, step


def test_with_their_own_signs_galores_weights_agree_until_the_second_projection(authors):
    for step, matrices in side_by_side(
        GaLore(**OPTIONS), "auto", authors("galore_torch").GaLoreAdamW
    ):
        gap = max(gaps(matrices, with_state=False))
        assert gap < 2e-5 if step <= GAP else gap > 1e-2, step


@pytest.mark.parametrize("module", ["apollo", "galore"])
def test_the_scripts_train(module, capsys):
    torch.manual_seed(0)
    runpy.run_module(module, run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1].rstrip(".")) < 0.1
