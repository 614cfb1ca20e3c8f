"""Short runs to be pickled, through names that every version of polyopt has.

As a script, this writes one version's fixtures. Run it with a checkout of that version installed:

    python tests/support/pickled_runs.py tests/fixtures/pickles-VERSION

Each file is a dictionary. For each run that the version could build, it has the pickle, and a
hash of the weights that this same version reached by going on from there.
"""

import hashlib
import inspect
import io
import pickle
import pickletools
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

import polyopt

FIXTURES = Path(__file__).parents[1] / "fixtures"
# The commits c482327 and a39e8e0 pickled internal objects. Format 1 is plain data.
VERSIONS = ("0.1.0", "a39e8e0", "format-1")
PUBLIC_MODULES = ("polyopt.schedules", "polyopt_torch.transformers")
RULES = [
    each
    for each in map(vars(polyopt).get, polyopt.__all__)
    if inspect.isclass(each) and issubclass(each, polyopt.Rule) and each is not polyopt.Rule
]


def values(shape, seed):
    """Return numbers that are exact in every type, and the same on every machine."""
    places = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    return (((places * 37 + seed * 11) % 61 - 30.5) / 64).astype(np.float32)


def digest(arrays):
    return hashlib.sha256(b"".join(each.tobytes() for each in arrays)).hexdigest()


def fixture(version, side):
    return pickle.loads((FIXTURES / f"pickles-{version}" / f"{side}.pickle").read_bytes())


def fixture_cases(side):
    return [(version, name) for version in VERSIONS for name in fixture(version, side)]


def private_names(data):
    """Return those of our names in a pickle that are not public classes or functions."""
    found = set()

    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            each = super().find_class(module, name)
            package = module.partition(".")[0]
            is_public = module in PUBLIC_MODULES or vars(sys.modules[package]).get(name) is each
            if package.startswith("polyopt") and not is_public:
                found.add(f"{module}.{name}")
            return each

    Listing(io.BytesIO(data)).load()
    return found


class ArrayRun:
    """Functions of a run of `polyopt.Optimizer`, which is a tuple of its weights and itself."""

    @staticmethod
    def start(rule, dtype=np.float32, shape=(3, 2), evaluating=False, **arguments):
        params = [values(each, at).astype(dtype) for at, each in enumerate([shape, (2,)])]
        groups = [{"params": params[:1]}, {"params": params[1:], "lr": 0.25}]
        run = params, polyopt.Optimizer(groups, rule, **arguments)
        ArrayRun.go_on(run, first=0)
        if evaluating:
            run[1].eval()
        return run

    @staticmethod
    def go_on(run, first=3):
        params, optimizer = run
        optimizer.train()
        for step in range(first, first + 3):
            optimizer.step([values(x.shape, step).astype(x.dtype) for x in params])
        return digest(params)


# Smaller matrices may keep float32 state.
LARGE = (64, 64)
ARRAY_RUNS = {
    "groups": lambda: ArrayRun.start(polyopt.NAdam(), engine="eager", threads=1),
    "eval mode": lambda: ArrayRun.start(polyopt.ScheduleFreeAdamW(lr=0.125), evaluating=True),
    "clipping": lambda: ArrayRun.start(polyopt.SGD(momentum=0.5), max_grad_norm=0.25),
    "shared state": lambda: ArrayRun.start(polyopt.Prodigy()),
    "int8 and stochastic": lambda: ArrayRun.start(
        polyopt.Lion(lr=2**-10),
        ml_dtypes.bfloat16,
        LARGE,
        state_dtype="int8",
        rounding="stochastic",
        seed=5,
    ),
}


class TorchRun:
    """Functions of a run in torch: a tuple of its model, its optimizer and its scheduler."""

    @staticmethod
    def model(dtype="float32", shape=(3, 2)):
        import torch

        model = torch.nn.Linear(*shape[::-1], dtype=getattr(torch, dtype))
        for at, param in enumerate(model.parameters()):
            param.data.copy_(torch.from_numpy(values(tuple(param.shape), at)))
        return model

    @staticmethod
    def start(name, *rule, dtype="float32", shape=(3, 2), evaluating=False, **arguments):
        import torch

        import polyopt_torch

        model = TorchRun.model(dtype, shape)
        groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": 0.25}]
        optimizer = getattr(polyopt_torch, name)(groups, *rule, **arguments)
        run = model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        TorchRun.go_on(run, first=0)
        if evaluating:
            optimizer.eval()
        return run

    @staticmethod
    def go_on(run, first=3):
        import torch

        import polyopt_torch

        if isinstance(run, polyopt.Checkpoint):
            weight = run.weights["weight"]
            model = TorchRun.model(weight.dtype.name, weight.shape)
            run = model, polyopt_torch.resume(run, model), None
        model, optimizer, scheduler = run
        optimizer.train()
        for step in range(first, first + 3):
            for param in model.parameters():
                param.grad = torch.from_numpy(values(tuple(param.shape), step)).to(param.dtype)
            optimizer.step()
            if scheduler:
                scheduler.step()
        model.zero_grad()
        return digest(each.detach().float().numpy() for each in model.parameters())

    @staticmethod
    def exported(run):
        import polyopt_torch

        return polyopt_torch.export(*run[:2])

    @staticmethod
    def loaded(run):
        import torch

        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "run.pt")
            torch.save({"model": run[0].state_dict(), "optimizer": run[1].state_dict()}, path)
            return pickle.loads(pickle.dumps(polyopt.load(path)))  # It lets go of the file.


def compact_torch_run():
    return TorchRun.start(
        "Optimizer",
        polyopt.Lion(lr=2**-10),
        dtype="bfloat16",
        shape=LARGE,
        state_dtype="int8",
        rounding="stochastic",
        seed=5,
    )


TORCH_RUNS = {
    "drop-in": lambda: TorchRun.start("NAdam"),
    "drop-in in bfloat16": lambda: TorchRun.start("AdamW", lr=0.125, dtype="bfloat16"),
    "drop-in without a count": lambda: TorchRun.start("SGD", momentum=0.5, dampening=0.25),
    "groups and a schedule": lambda: TorchRun.start("Optimizer", polyopt.NAdam(), threads=1),
    "masters": lambda: TorchRun.start(
        "Optimizer", polyopt.AdamW(), dtype="bfloat16", master_weights=True
    ),
    "eval mode": lambda: TorchRun.start(
        "Optimizer", polyopt.ScheduleFreeAdamW(lr=0.125), evaluating=True
    ),
    "clipping": lambda: TorchRun.start("Optimizer", polyopt.SGD(momentum=0.5), max_grad_norm=0.25),
    "capturable": lambda: TorchRun.start("Optimizer", polyopt.NAdam(), capturable=True),
    "shared state": lambda: TorchRun.start("Optimizer", polyopt.Prodigy()),
    "int8 and stochastic": compact_torch_run,
    "exported checkpoint": lambda: TorchRun.exported(TorchRun.start("NAdam")),
    "exported int8 checkpoint": lambda: TorchRun.exported(compact_torch_run()),
    "loaded checkpoint": lambda: TorchRun.loaded(TorchRun.start("Optimizer", polyopt.AdamW())),
}


def recorded(runs, go_on):
    found = {}
    for name, start in runs.items():
        try:
            run = start()
        except (AttributeError, TypeError) as error:  # This version lacks a rule or an argument.
            print(f"Left out {name!r}: {error}")
        else:
            found[name] = pickletools.optimize(pickle.dumps(run, 4)), go_on(run)
    return found


def loaded_files():
    """Return the pickle of each checkpoint file among the fixtures that this version reads."""
    found = {}
    for path in sorted(FIXTURES.glob("checkpoint-format-*.safetensors")):
        try:
            found[path.name] = pickle.dumps(polyopt.load(path), 4)
        except polyopt.CheckpointError as error:
            print(f"Left out {path.name}: {error}")
    return found


def public_classes():
    """Return a pickle that names every rule, and one that names every optimizer for torch."""
    import torch

    import polyopt_torch.transformers

    members = [*vars(polyopt_torch).values(), polyopt_torch.transformers.Adafactor]
    classes = [x for x in members if inspect.isclass(x) and issubclass(x, torch.optim.Optimizer)]
    return {"rules": pickle.dumps([cls() for cls in RULES], 4), "torch": pickle.dumps(classes, 4)}


if __name__ == "__main__":
    destination = Path(sys.argv[1])
    destination.mkdir()
    sides = {
        "arrays": recorded(ARRAY_RUNS, ArrayRun.go_on),
        "torch": recorded(TORCH_RUNS, TorchRun.go_on),
        "checkpoints": loaded_files(),
        "classes": public_classes(),
    }
    for side, contents in sides.items():
        (destination / f"{side}.pickle").write_bytes(pickle.dumps(contents, 4))
