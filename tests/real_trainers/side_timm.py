"""What runs in timm's environment."""

import argparse
import copy
import warnings

import timm.optim
import timm.scheduler
import timm.utils
import torch

import library_runs
import polyopt
import polyopt_torch


def drifts(cases):
    return [
        library_runs.drift(f"timm.optim.{name}", options, "run.pt", **hints)
        for name, options, hints in cases
    ]


def _epoch(model, optimizer, number, clip):
    for step in range(3):
        torch.manual_seed(3 * number + step)
        optimizer.zero_grad()
        model(torch.randn(2, 3, 8, 8)).square().sum().backward()
        if clip:
            timm.utils.dispatch_clip_grad(model.parameters(), clip)
        optimizer.step()


def job(settings, converts=False):
    """Train as timm's script does, save after epoch 3, and resume from that file with polyopt."""
    given = {
        "model": "vit",
        "epochs": 10,
        "warmup_epochs": 2,
        "warmup_lr": 1e-4,
        "min_lr": 1e-3,
        "decay_epochs": 2,
    }
    given |= {
        "decay_rate": 0.5,
        "decay_milestones": [5, 8],
        "clip_grad": 0.5,
        "model_ema_decay": 0.9,
    }
    arguments = argparse.Namespace(**given | settings)
    torch.manual_seed(0)
    model = timm.models.VisionTransformer(
        8, 4, embed_dim=8, depth=2, num_heads=2, num_classes=3
    ).double()
    model.register_forward_pre_hook(lambda _, x: x[0].double())
    other, average = copy.deepcopy(model), timm.utils.ModelEmaV3(model, decay=0.9)
    optimizer = timm.optim.create_optimizer_v2(
        model, "adamw", 0.01, 0.05, layer_decay=settings.get("layer_decay")
    )
    scheduler, _ = timm.scheduler.create_scheduler_v2(
        optimizer, **timm.scheduler.scheduler_kwargs(arguments)
    )
    saver = timm.utils.CheckpointSaver(model, optimizer, arguments, average, checkpoint_dir=".")
    for epoch in range(10):
        _epoch(model, optimizer, epoch, arguments.clip_grad)
        if epoch == 3:
            average.update(model)
            saver.save_checkpoint(epoch)
        scheduler.step(epoch + 1)
    if converts:
        polyopt.convert(polyopt.load("last.pth.tar"), "torch", "moved")
    other_average = timm.utils.ModelEmaV3(other)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Not carried over: Other entries")
        resumed = polyopt_torch.resume(polyopt.load("last.pth.tar"), other, average=other_average)
    for epoch in range(4, 10):
        _epoch(other, resumed, epoch, None)
        resumed.scheduler.step()
    pairs = [
        *zip(model.parameters(), other.parameters(), strict=True),
        *zip(average.parameters(), other_average.parameters(), strict=True),
    ]
    return max((x - y).abs().max().item() for x, y in pairs)


def resumed(**arguments):
    import vision_models

    return vision_models.resumed("torch", **arguments)
