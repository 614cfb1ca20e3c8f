"""The schedules in what a plain torch script saves."""

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW, lr_scheduler

import polyopt
from polyopt import CheckpointError, schedules

EPOCH, RATE = 20, 0.1


def network():
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    model(torch.ones(3)).sum().backward()
    return model


def save(counters, **parts):
    torch.save({key: x.state_dict() for key, x in parts.items()} | counters, "run.pt")


def train(cls, steps, skipped, counters, every=EPOCH):
    """A scaler skips the first steps."""
    model = network()
    optimizer = cls(model.parameters(), RATE)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)
    for step in range(skipped, steps):
        optimizer.step()
        if (step + 1) % every == 0:
            scheduler.step()
    scaler = {"scaler": torch.amp.GradScaler("cpu")} if skipped else {}
    save(counters, model=model, optimizer=optimizer, scheduler=scheduler, **scaler)


def factors_in_mindspore(**options):
    target = polyopt.convert(polyopt.load("run.pt"), "mindspore", "out", **options)["target"]
    schedule = schedules.from_record(target["groups"][0]["schedule"])
    return [schedule(target["schedule_position"] + at) for at in range(3 * EPOCH)]


@pytest.mark.parametrize(
    ("cls", "steps", "skipped", "counters", "every"),
    [
        (AdamW, 50, 0, {"step": 50, "epoch": 2}, EPOCH),
        (AdamW, 40, 2, {"epoch": 1}, EPOCH),
        (AdamW, 50, 2, {"step": 50, "epoch": 2}, EPOCH),
        (SGD, 40, 0, {"step": 39, "epoch": 1}, EPOCH),
        (SGD, 40, 0, {"epoch": 1}, 1),
    ],
)
def test_an_epochs_length_is_asked_for(cls, steps, skipped, counters, every):
    train(cls, steps, skipped, counters, every)
    with pytest.raises(CheckpointError, match="steps_per_epoch="):
        factors_in_mindspore()
    expected = [0.9 ** ((steps + at) // every) for at in range(3 * EPOCH)]
    assert factors_in_mindspore(steps_per_epoch=EPOCH) == pytest.approx(expected)


def test_restarts_by_fractions_of_an_epoch_are_not_known():
    model = network()
    optimizer = AdamW(model.parameters(), RATE)
    scheduler = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 5)
    for step in range(EPOCH):
        optimizer.step()
        scheduler.step((step + 1) / EPOCH)
    save({}, model=model, optimizer=optimizer, scheduler=scheduler)
    assert polyopt.load("run.pt").groups[0].schedule is None


def test_a_scheduler_stays_with_its_own_optimizer():
    def found(**hints):
        return [
            each.schedule and each.schedule(9) for each in polyopt.load("run.pt", **hints).groups
        ]

    model = network()
    first, second = (AdamW(layer.parameters(), RATE) for layer in model)
    parts = {"first": first, "second": second, "one": lr_scheduler.StepLR(first, 9, 0.5)}
    for each in parts.values():
        each.step()
    save({}, model=model, **parts)
    assert found() == [0.5, 1]
    assert found(optimizer_key="second") == [None]

    parts["other"] = lr_scheduler.ExponentialLR(second, 0.5)
    for each in (second, parts["other"]):
        each.step()
    save({}, model=model, **parts)
    assert found(optimizer_key="second") == [0.5**9]
