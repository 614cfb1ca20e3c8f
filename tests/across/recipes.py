"""Schedules, clipping, averages and scalers, in each framework's process."""

import pkgutil
import warnings

from sides import GRADIENTS, MATRICES, SHAPES, START, side_of

import polyopt
from polyopt.adapter.driver import driver_for

RATE, SAVED_AT, STEPS = 0.02, 12, 40


def _begin(framework):
    side = side_of(framework)
    model = side.model()
    for name, value in START.items():
        side.write(side.tensor(model, name), side.to_native(name, value))
    return side, model, [side.tensor(model, name) for name in SHAPES]


def _rates(framework, optimizer, params):
    """Return the present rates of a matrix and of a bias."""
    groups = driver_for(framework).live_optimizer(optimizer).groups
    by_param = {id(state.param): group.rule.lr for group in groups for state in group.parameters}
    return [by_param[id(params[at])] for at in (0, -1)]


def _go(framework, model, optimizer, scheduler, steps, every=1, between=lambda step: None):
    side, rates = side_of(framework), []
    params = [side.tensor(model, name) for name in SHAPES]
    for step in steps:
        between(step)
        rates.append(_rates(framework, optimizer, params))
        side.step(optimizer, params, [side.to_native(*each) for each in GRADIENTS[step].items()])
        if hasattr(scheduler, "step") and (step + 1) % every == 0:
            scheduler.step(*[METRICS[step]] * ("Plateau" in type(scheduler).__name__))
    return rates, {
        name: side.from_native(name, side.read(side.tensor(model, name))) for name in START
    }


METRICS = [max(5 - step // 3, 2) + step % 3 for step in range(STEPS)]


def in_torch(folder, make, name="AdamW", every=1, sample=None, **extras):
    """`make` is given `lr_scheduler` and the optimizer. The run is saved in both ways."""
    side, model, params = _begin("torch")
    groups = [{"params": params[:-1]}, {"params": params[-1:], "lr": RATE / 2}]
    options = {"momentum": 0.9} if name == "SGD" else {}
    optimizer = getattr(side.torch.optim, name)(groups, lr=RATE, **options)
    scheduler = make(side.torch.optim.lr_scheduler, optimizer)

    def save(step):
        if step == SAVED_AT:
            parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
            side.torch.save(
                {key: x.state_dict() for key, x in parts.items()} | extras, folder / "run.pt"
            )
            side.adapter.export(model, optimizer, scheduler=scheduler, sample=sample).save(
                folder / "run.safetensors"
            )

    return _go("torch", model, optimizer, scheduler, range(STEPS), every, save)


def in_paddle(folder, make, sample=None):
    side, model, params = _begin("paddle")
    scheduler = make(side.paddle.optimizer.lr)
    optimizer = side.paddle.optimizer.AdamW(scheduler, parameters=params)

    def save(step):
        if step == SAVED_AT:
            side.save(folder, model, optimizer)
            side.adapter.export(model, optimizer, sample=sample).save(folder / "run.safetensors")

    return _go("paddle", model, optimizer, scheduler, range(STEPS), between=save)


def in_mindspore(folder, make, sample=None):
    side, model, params = _begin("mindspore")
    optimizer = side.mindspore.nn.AdamWeightDecay(params, make(side.mindspore.nn))

    def save(step):
        if step == SAVED_AT:
            side.adapter.export(model, optimizer, sample=sample).save(folder / "run.safetensors")

    return _go("mindspore", model, optimizer, None, range(STEPS), between=save)


def in_experimental(folder, make):
    side, model, params = _begin("mindspore")
    optimizer = side.native(params, "experimental.AdamW", {"lr": RATE})
    scheduler = make(pkgutil.resolve_name("mindspore.experimental.optim.lr_scheduler"), optimizer)

    def save(step):
        if step == SAVED_AT:
            side.adapter.export(model, optimizer, scheduler=scheduler).save(
                folder / "run.safetensors"
            )

    return _go("mindspore", model, optimizer, scheduler, range(STEPS), between=save)


def go_on(framework, file=None, code=None, every=1, **options):
    """Take the remaining steps after `resume`, or after printed code. Also name the scheduler."""
    side = side_of(framework)
    scope = {"model": (model := side.model())}
    with warnings.catch_warnings():
        warnings.simplefilter("error", polyopt.MigrationWarning)
        warnings.filterwarnings(
            "ignore", ".*(counts a BatchNorm|of the momentum|epoch is taken|scheduler.step)"
        )
        if code:
            exec(code, scope)
        else:
            scope["optimizer"] = side.adapter.resume(polyopt.load(file), model, **options)
            scope["scheduler"] = scope["optimizer"].scheduler
    scheduler = scope.get("scheduler")
    return *_go(
        framework, model, scope["optimizer"], scheduler, range(SAVED_AT, STEPS), every
    ), type(scheduler).__name__


def clipped(folder):
    side, model, params = _begin("torch")
    groups = [{"params": params[:5]}, {"params": params[5:], "weight_decay": 0}]
    optimizer = side.adapter.Optimizer(groups, polyopt.AdamW(lr=RATE, eps=1e-3), max_grad_norm=0.05)

    def save(step):
        if step == SAVED_AT:
            side.adapter.export(model, optimizer).save(folder / "run.safetensors")

    return _go("torch", model, optimizer, None, range(STEPS), between=save)


def two_optimizers(folder):
    """Muon for the matrices and AdamW for the rest, each with its scheduler."""
    side, model, _ = _begin("torch")
    optim, named = side.torch.optim, {name: side.tensor(model, name) for name in SHAPES}
    muon = side.adapter.Optimizer([named[x] for x in MATRICES], polyopt.Muon(lr=RATE))
    adamw = optim.AdamW([x for name, x in named.items() if name not in MATRICES], lr=RATE / 4)
    schedulers = [optim.lr_scheduler.StepLR(each, 7, 0.5) for each in (muon, adamw)]
    for step in range(STEPS):
        if step == SAVED_AT:
            states = {
                "optimizers": [muon.state_dict(), adamw.state_dict()],
                "schedulers": [x.state_dict() for x in schedulers],
            }
            side.torch.save({"model": model.state_dict(), **states}, folder / "run.pt")
            side.adapter.export(model, [muon, adamw], scheduler=schedulers).save(
                folder / "run.safetensors"
            )
        side.step(muon, named.values(), GRADIENTS[step].values())
        for each in (adamw, *schedulers):
            each.step()
    return {name: side.read(side.tensor(model, name)) for name in START}


def _scaler(framework, side):
    if framework == "mindspore":
        return side.mindspore.amp.DynamicLossScaler(2.0, 2, 5)
    if framework == "torch":
        return side.torch.amp.GradScaler("cpu")
    scaler = side.paddle.amp.GradScaler()
    scaler._enable, scaler._use_dynamic_loss_scaling = True, True  # It turns itself off on a CPU.
    scaler.load_state_dict(
        dict.fromkeys(("scale",), side.paddle.ones(1).numpy())
        | dict.fromkeys(
            (
                "incr_ratio",
                "decr_ratio",
                "incr_every_n_steps",
                "decr_every_n_nan_or_inf",
                "incr_count",
                "decr_count",
                "use_dynamic_loss_scaling",
            ),
            1,
        )
    )
    return scaler


def pass_on(framework, source, target):
    """Resume with an average and a scaler, and export them again. Return the average."""
    side = side_of(framework)
    model, average, scaler = side.model(), side.model(), _scaler(framework, side)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Only torch counts")
        optimizer = side.adapter.resume(polyopt.load(source), model, average=average, scaler=scaler)
    side.adapter.export(model, optimizer, average=average, scaler=scaler).save(target)
    return {name: side.from_native(name, side.read(side.tensor(average, name))) for name in START}


def averaged(folder):
    side, model, params = _begin("torch")
    swa, optimizer = side.torch.optim.swa_utils, side.torch.optim.AdamW(params, lr=RATE)
    average = swa.AveragedModel(model, multi_avg_fn=swa.get_ema_multi_avg_fn(0.9))
    _go(
        "torch",
        model,
        optimizer,
        None,
        range(SAVED_AT),
        between=lambda _: average.update_parameters(model),
    )
    scaler = side.torch.amp.GradScaler("cpu", 512.0, 4.0, 0.25, 100).state_dict() | {
        "_growth_tracker": 7
    }
    parts = {"model": model, "optimizer": optimizer, "ema": average}
    side.torch.save(
        {k: x.state_dict() for k, x in parts.items()} | {"scaler": scaler, "epoch": 3},
        folder / "run.pt",
    )
    return {name: side.read(side.tensor(average.module, name)) for name in START}
