"""Runs of other packages' optimizers, saved halfway and resumed by polyopt."""

import copy
import pkgutil
import warnings

import torch

import polyopt
import polyopt_torch


def _steps(model, optimizer, steps, least):
    for step in steps:
        torch.manual_seed(step)
        for param in model.parameters():
            param.grad = torch.randn_like(param) * (least if param.shape == (2,) else 0.3)
        for group in optimizer.param_groups:
            group["lr"] = 0.02 / (1 + step % 3)
        optimizer.step()


def drift(path, options, file, least=1e-7, without=(), **hints):
    """Return how far the resumed run ends from the real class's, as a share of the way it went."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(3, 5), torch.nn.Linear(5, 5), torch.nn.Linear(5, 2)
    ).double()
    groups = [
        {"params": model[:2].parameters()},
        {"params": model[2].parameters(), "weight_decay": 0.0},
    ]
    real = pkgutil.resolve_name(path)(groups, lr=0.02, **options)
    getattr(real, "train", lambda: None)()
    _steps(model, real, range(8), least)
    torch.save({"model": model.state_dict(), "optimizer": real.state_dict()}, file)
    start, other = copy.deepcopy(model), copy.deepcopy(model)
    checkpoint = polyopt.load(file, **hints)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The files do not tell these")
        _steps(other, polyopt_torch.resume(checkpoint, other, without=without), range(8, 20), least)
    _steps(model, real, range(8, 20), least)
    triples = zip(other.parameters(), model.parameters(), start.parameters(), strict=True)
    return max(
        ((x - y).norm() / (y - z).norm()).item() for x, y, z in triples
    ), checkpoint.provenance.optimizer.name
