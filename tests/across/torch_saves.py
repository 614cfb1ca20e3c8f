"""A small torch run, and its file."""

import torch


def network(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 2))


def trained(cls=torch.optim.AdamW, model=None, **options):
    model = network() if model is None else model
    optimizer = cls(model.parameters(), **options)
    for _ in range(3):
        for param in (each for each in model.parameters() if each.requires_grad):
            param.grad = torch.randn_like(param)
        optimizer.step()
    return model, optimizer


def save(model, optimizer, path="run.pt", **extras):
    state = optimizer if isinstance(optimizer, dict) else optimizer.state_dict()
    torch.save({"model": model.state_dict(), "optimizer": state} | extras, path)
    return path
