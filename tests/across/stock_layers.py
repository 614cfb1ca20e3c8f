"""Each framework's stock layers with parameters, beside their twins, and a short run of each."""

import functools
import inspect
import warnings
from typing import NamedTuple

import numpy as np
from sides import side_of

import polyopt

RATE, MOMENTUM = 0.05, 0.9


class Twins(NamedTuple):
    """A layer as each framework builds it, or None. `inputs` are shapes, or "words" for indices.

    `layer` is what only the user can tell of torch's or MindSpore's files. `skip` names what one
    of the twins lacks. `needs_template` says that no file tells enough without one.
    """

    inputs: list
    torch: str | None
    paddle: str | None
    mindspore: str | None
    layer: dict | None = None
    skip: str | None = None
    needs_template: bool = False
    evaluates: bool = False


def _dense(inputs, outputs):
    same = f"({inputs}, {outputs})"
    layers = f"nn.Linear{same}", f"nn.Linear{same}", f"nn.Dense{same}"
    return Twins([(2, inputs)], *layers, {"it": "linear"})


def _convolution(axes, inputs, outputs, groups=1, transposed=False):
    ending, sizes = "Transpose" * transposed, f"{inputs}, {outputs}, 3"
    return Twins(
        [(2, inputs, *[5] * axes)],
        f"nn.Conv{ending}{axes}d({sizes}, groups={groups})",
        f"nn.Conv{axes}D{ending}({sizes}, groups={groups})",
        f"nn.Conv{axes}d{ending}({sizes}, group={groups}, pad_mode='valid', has_bias=True)",
    )


def _recurrent(name, inputs, depth, directions):
    both, sizes = directions == 2, f"{inputs}, 4, {depth}"
    torch_like = f"nn.{name}({sizes}, batch_first=True, bidirectional={both})"
    direction = "bidirect" if both else "forward"
    paddle = f"nn.{name.replace('RNN', 'SimpleRNN')}({sizes}, direction={direction!r})"
    return Twins([(2, 3, inputs)], torch_like, paddle, torch_like)


def _transformer(name, inputs, hidden, depth=None):
    layer = f"nn.Transformer{name}Layer(4, 2, {hidden}, 0.0%s)"
    layer = f"nn.Transformer{name}({layer}, {depth})" if depth else layer
    torch_like = layer % ", batch_first=True"

    return Twins([(2, 3, 4)] * inputs, torch_like, layer % "", torch_like, LINEARS)


def _normed(inputs, torch, paddle, dim="", **more):
    """Yield a layer under each function and form, which MindSpore has none of."""
    for function in ("weight_norm", "spectral_norm"):
        for form in ("", "parametrizations."):
            own = dim if function == "weight_norm" else ""
            layers = f"nn.utils.{form}{function}({torch})", f"nn.utils.{function}({paddle}{own})"
            # The long form takes the two halves of a power iteration in the other order.
            options = {"needs_template": bool(form), "evaluates": bool(form)}
            yield f"{form}{function}", Twins([inputs], *layers, None, **options, **more)


LINEARS = {"*1.weight": "linear", "*2.weight": "linear"}
NO_AFFINE = "weight_attr=False, bias_attr=False"
LAYERS = {
    "Linear": _dense(3, 4),
    "square Linear": _dense(4, 4),
    "Linear in torch's style": Twins(
        [(2, 3)], "nn.Linear(3, 4)", "compat.Linear(3, 4)", "mint.Linear(3, 4)", needs_template=True
    ),
    "Embedding": Twins(["words"], *["nn.Embedding(4, 4)"] * 3, {"it": "embedding"}),
    "mint's Embedding": Twins(
        ["words"],
        *["nn.Embedding(4, 4)"] * 2,
        "mint.Embedding(4, 4)",
        {"it": "embedding"},
        None,
        True,
    ),
    "EmbeddingLookup": Twins(
        ["words"],
        *["nn.Embedding(4, 4)"] * 2,
        "nn.EmbeddingLookup(4, 4, target='DEVICE', sparse=False)",
        {"it": "embedding"},
    ),
    "PReLU": Twins([(2, 4, 3)], *["nn.PReLU(4)"] * 3, {"it": "prelu"}),
    "mint's PReLU": Twins([(2, 4, 3)], *["nn.PReLU(4)"] * 2, "mint.PReLU(4)", needs_template=True),
    "LayerNorm": Twins([(2, 4)], *["nn.LayerNorm(4)"] * 2, "nn.LayerNorm([4], epsilon=1e-5)"),
    "LayerNorm over two axes": Twins(
        [(2, 4, 4)],
        *["nn.LayerNorm([4, 4])"] * 2,
        "nn.LayerNorm([4, 4], 1, 1, epsilon=1e-5)",
        needs_template=True,
    ),
    "LayerNorm without bias": Twins(
        [(2, 4)],
        "nn.LayerNorm(4, bias=False)",
        "nn.LayerNorm(4, bias_attr=False)",
        "mint.LayerNorm(4, bias=False)",
        needs_template=True,
    ),
    "GroupNorm": Twins([(2, 4, 3, 3)], *["nn.GroupNorm(2, 4)"] * 3),
    "mint's GroupNorm": Twins(
        [(2, 4, 3, 3)], *["nn.GroupNorm(2, 4)"] * 2, "mint.GroupNorm(2, 4)", needs_template=True
    ),
    "BatchNorm without affine": Twins(
        [(3, 4)],
        "nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3, affine=False))",
        f"nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1D(3, {NO_AFFINE}))",
        "nn.SequentialCell(nn.Dense(4, 3), nn.BatchNorm1d(3, affine=False))",
        evaluates=True,
    ),
    "GroupNorm without affine": Twins(
        [(2, 3, 3, 3)],
        "nn.Sequential(nn.Conv2d(3, 4, 1, bias=False), nn.GroupNorm(2, 4, affine=False))",
        None,  # On CPU, it gives a wrong gradient for its input.
        "nn.SequentialCell(nn.Conv2d(3, 4, 1), nn.GroupNorm(2, 4, affine=False))",
        skip="it.1",
        needs_template=True,
    ),
    "Paddle's older BatchNorm": Twins(
        [(3, 4, 2, 2)], "nn.BatchNorm2d(4)", "nn.BatchNorm(4)", "nn.BatchNorm2d(4)", evaluates=True
    ),
    "SyncBatchNorm": Twins(
        [(3, 4, 2, 2)], *["nn.SyncBatchNorm(4)"] * 2, "nn.SyncBatchNorm(4)", evaluates=True
    ),
    "mint's SyncBatchNorm": Twins(
        [(3, 4, 2, 2)],
        *["nn.SyncBatchNorm(4)"] * 2,
        "mint.SyncBatchNorm(4)",
        needs_template=True,
        evaluates=True,
    ),
    "LSTM with a projection": Twins(
        [(2, 3, 4)],
        "nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True, proj_size=4)",
        "nn.LSTM(4, 5, 2, direction='bidirect', proj_size=4)",
        None,
        needs_template=True,
    ),
    "GRU without biases": Twins(
        [(2, 3, 4)],
        "nn.GRU(4, 4, 2, bias=False, batch_first=True)",
        None,  # It crashes the process.
        "nn.GRU(4, 4, 2, has_bias=False, batch_first=True)",
    ),
    "GRUCell without biases": Twins(
        [(2, 4)] * 2,
        "nn.GRUCell(4, 4, bias=False)",
        "nn.GRUCell(4, 4, bias_ih_attr=False, bias_hh_attr=False)",
        "nn.GRUCell(4, 4, has_bias=False)",
        needs_template=True,
    ),
    "Transformer": Twins(
        [(2, 3, 4)] * 2,
        "nn.Transformer(4, 2, 2, 2, 4, 0.0, batch_first=True)",
        "normed(nn.Transformer(4, 2, 2, 2, 4, 0.0))",
        "nn.Transformer(4, 2, 2, 2, 4, 0.0, batch_first=True)",
        LINEARS,
    ),
    "weight_norm of the whole": Twins(
        [(2, 3)],
        "nn.utils.weight_norm(nn.Linear(3, 4), dim=None)",
        "nn.utils.weight_norm(nn.Linear(3, 4), dim=None)",
        None,
    ),
    "attention in torch's style": Twins(
        [(2, 3, 4)] * 3,
        "nn.MultiheadAttention(4, 2, batch_first=True)",
        "compat.MultiheadAttention(4, 2, batch_first=True)",
        "nn.MultiheadAttention(4, 2, batch_first=True)",
        needs_template=True,
    ),
    "attention with more keys": Twins(
        [(2, 3, 4)] * 3,
        "nn.MultiheadAttention(4, 2, add_bias_kv=True, batch_first=True)",
        None,
        "nn.MultiheadAttention(4, 2, add_bias_kv=True, batch_first=True)",
    ),
}
for sizes in ((3, 4, 5), (4, 4, 4)):
    built = *[f"nn.Bilinear{sizes}"] * 2, f"nn.BiDense{sizes}"
    LAYERS[f"Bilinear{sizes}"] = Twins([(2, n) for n in sizes[:2]], *built, {"it": "bilinear"})
for keys, values in ((4, 4), (4, 3), (5, 3)):
    widths = f"4, 2, kdim={keys}, vdim={values}"
    built = f"nn.MultiheadAttention({widths}, batch_first=True)"
    LAYERS[f"attention({widths})"] = Twins(
        [(2, 3, n) for n in (4, keys, values)], built, f"nn.MultiHeadAttention({widths})", built
    )
for name, count in (("Encoder", 1), ("Decoder", 2)):
    LAYERS[f"Transformer{name}Layer"] = _transformer(name, count, 6)
    LAYERS[f"Transformer{name}"] = _transformer(name, count, 4, depth=2)
for name in ("RNN", "LSTM", "GRU"):
    LAYERS[name] = _recurrent(name, 3, 1, 1)
    LAYERS[f"deep {name} in both directions"] = _recurrent(name, 4, 2, 2)
    cell = f"nn.{name}Cell(4, 4)"
    states = [(2, 4)] * (3 if name == "LSTM" else 2)
    LAYERS[f"{name}Cell"] = Twins(states, cell, cell.replace("RNN", "SimpleRNN"), cell)
for axes in (1, 2, 3):
    for transposed in (False, True):
        name = f"Conv{'Transpose' * transposed}{axes}d"
        LAYERS[name] = plain = _convolution(axes, 3, 3, transposed=transposed)
        LAYERS[f"grouped {name}"] = _convolution(axes, 4, 6, 2, transposed)
        if axes == 2 or not transposed:
            LAYERS[f"mint's {name}"] = plain._replace(
                mindspore=plain.torch.replace("nn.", "mint."), needs_template=True
            )
    shape, name = [(3, 4, *[2] * (axes if axes > 1 else 0))], f"BatchNorm{axes}d"
    built = f"nn.{name}(4)", f"nn.BatchNorm{axes}D(4)"
    LAYERS[name] = Twins(shape, *built, built[0], evaluates=True, needs_template=axes == 3)
    LAYERS[f"mint's {name}"] = Twins(
        shape, *built, f"mint.{name}(4)", needs_template=True, evaluates=True
    )
    shape, name = [(2, 4, *[3] * axes)], f"InstanceNorm{axes}d"
    built = f"nn.{name}(4, affine=True)", f"nn.InstanceNorm{axes}D(4)"
    LAYERS[name] = Twins(shape, *built, None, {"it": "instance-norm"})
    built = f"nn.{name}(4, affine=True, track_running_stats=True)", None, f"nn.{name}(4)"
    LAYERS[f"{name} with statistics"] = Twins(shape, *built)
for name, inputs, *built in (
    ("Conv1d", (2, 3, 4), "nn.Conv1d(3, 4, 2)", "nn.Conv1D(3, 4, 2)"),
    ("ConvTranspose2d", (2, 3, 2, 2), "nn.ConvTranspose2d(3, 3, 3)", "nn.Conv2DTranspose(3, 3, 3)"),
    ("Linear", (2, 3), "nn.Linear(3, 4)", "nn.Linear(3, 4)", ", dim=1"),
    ("square Linear", (2, 4), "nn.Linear(4, 4)", "nn.Linear(4, 4)", ", dim=1"),
):
    told = {"it": "linear"} if "Linear" in name else {}
    LAYERS |= {f"{x} of {name}": each for x, each in _normed(inputs, *built, layer=told)}

# The layers that have no kernel on CPU, by a pattern of their code.
NO_KERNEL = {
    "paddle": r"SyncBatchNorm",
    "mindspore": r"InstanceNorm|mint\.(Embedding|LayerNorm|Conv|BatchNorm)",
}
# The reason for each layer that is not in the table.
WITHOUT_TWIN = {
    "torch": {
        "Neither other framework has it.": "EmbeddingBag LinearCrossEntropyLoss RMSNorm",
        "Paddle's does not save its tail, and MindSpore has none.": "AdaptiveLogSoftmaxWithLoss",
        "It is a base class.": "RNNBase RNNCellBase",
    },
    "paddle": {
        "Neither other framework has it.": "HSigmoidLoss SpectralNorm",
        "It does not save the weights of its tail.": "AdaptiveLogSoftmaxWithLoss",
        "It holds the user's own parameters.": "ParameterList",
    },
    "mindspore": {
        "Neither other framework has it.": "MultiFieldEmbeddingLookup",
        "It only puts layers of the table in a row.": "Conv2dBnAct DenseBnAct",
        "It is for MindSpore's own THOR.": "Conv2dThor DenseThor EmbeddingLookupThor EmbeddingThor",
        "It only checks whether an argument is a Parameter.": "BCEWithLogitsLoss ParameterUpdate",
        "It is a part of the training loop.": "DynamicLossScaleUpdateCell PipelineGradReducer "
        "TrainOneStepCell TrainOneStepWithLossScaleCell",
    },
}


def _namespaces(framework):
    library = getattr(side_of(framework), framework)
    if framework == "paddle":
        from paddle.compat import nn as compat

        return {"nn": library.nn, "compat": compat}
    return {"nn": library.nn} | ({"mint": library.mint.nn} if framework == "mindspore" else {})


def _base(framework):
    return getattr(_namespaces(framework)["nn"], "Cell" if framework == "mindspore" else "Module")


def _with_final_norms(transformer):
    """Paddle's Transformer has these only under normalize_before."""
    for half in (transformer.encoder, transformer.decoder):
        half.norm = _namespaces("paddle")["nn"].LayerNorm(4)
    return transformer


def build(framework, code):
    if framework == "paddle":
        side_of(framework).paddle.utils.unique_name.switch()
    model = _base(framework)()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some of the layers are deprecated.
        model.it = eval(code, _namespaces(framework) | {"normed": _with_final_norms})
    return model


def untested_layers(framework):
    """Return the names of the framework's layers that make parameters, and are not in the table."""
    base = _base(framework)
    classes = [
        (name, cls)
        for space in _namespaces(framework).values()
        for name, cls in vars(space).items()
        if inspect.isclass(cls) and issubclass(cls, base) and ".optim" not in cls.__module__
    ]

    @functools.cache
    def has_parameters(cls):
        own = [each.__init__ for each in cls.__mro__ if each is not base and issubclass(each, base)]
        used = {name for each in own for name in inspect.unwrap(each).__code__.co_names}
        inner = {each for name, each in classes if name in used} - set(cls.__mro__)
        makes = used & {"Parameter", "UninitializedParameter", "create_parameter"}
        return bool(makes) or any(map(has_parameters, inner))

    codes = {getattr(each, framework) for each in LAYERS.values()} - {None}
    tested = {type(build(framework, code).it) for code in codes}
    # One of torch's lazy layers becomes the ordinary one when it first runs.
    found = {
        getattr(cls, "cls_to_become", None) or cls for _, cls in classes if has_parameters(cls)
    }
    return {cls.__name__ for cls in found - tested}


def _tensors(framework, model):
    if framework == "mindspore":
        return model.parameters_dict()
    return model.state_dict(**({"keep_vars": True} if framework == "torch" else {}))


def trained(framework, model):
    if framework == "mindspore":
        return model.trainable_params()
    every = model.parameters()
    return [x for x in every if (x.requires_grad if framework == "torch" else not x.stop_gradient)]


def _pass(framework, model, twins):
    """Return the output, the gradients of the parameters, and those of the first input."""
    side, random = side_of(framework), np.random.default_rng(0)
    library = getattr(side, framework)
    tensor = {"torch": "tensor", "paddle": "to_tensor", "mindspore": "Tensor"}[framework]
    tensor = getattr(library, tensor)
    inputs = [
        tensor(np.array([[0, 2, 3], [2, 1, 2]]))
        if each == "words"
        else side.parameter(random.standard_normal(each, np.float32), f"input{at}")
        for at, each in enumerate(twins.inputs)
    ]
    wanted = trained(framework, model) + (inputs[:1] if twins.inputs != ["words"] else [])
    if "LSTMCell" in twins.torch:
        inputs[1:] = [tuple(inputs[1:])]

    def forward():
        output = model.it(*inputs)
        output = output[0] if isinstance(output, tuple) else output
        factors = np.random.default_rng(1).standard_normal(tuple(output.shape), np.float32)
        return (output * tensor(factors)).mean(), output

    if framework == "mindspore":
        (_, output), grads = library.value_and_grad(forward, None, wanted, has_aux=True)()
    else:
        loss, output = forward()
        grads = library.autograd.grad(loss, wanted)
    return side.read(output), [side.read(each) for each in grads]


def _train(framework, model, optimizer, twins, runs):
    """Take two steps. Return the outputs and the inputs' gradients, before and after them.

    Without a kernel, the gradients are a function of the weights, which stand for the outputs.
    """
    side, params, seen = side_of(framework), trained(framework, model), []
    if framework == "mindspore":
        model.set_train(not twins.evaluates)
    elif twins.evaluates:
        for layer in model.modules():
            layer.training = False
    statistics = [
        x for key, x in _tensors(framework, model).items() if "mean" in key or "var" in key
    ]
    for step in range(3):
        if runs:
            output, grads = _pass(framework, model, twins)
            seen.append([output, *grads[len(params) :]])
        else:
            grads = [np.sin(3 * side.read(each)) for each in params]
            seen.append([side.read(each).ravel() for each in (*params, *statistics)])
        if step < 2:
            side.step(optimizer, params, grads[: len(params)])
    return seen[0], seen[-1]


def native(framework):
    """Return SGD with momentum. Adam would magnify the rounding of gradients that are zero."""
    if framework == "torch":
        return "SGD", {"lr": RATE, "momentum": MOMENTUM}
    return "Momentum", {"learning_rate": RATE, "momentum": MOMENTUM}


def save_fresh(framework, name, folder):
    folder.mkdir(parents=True)
    side_of(framework).save(folder, build(framework, getattr(LAYERS[name], framework)), None)
    return next(folder.iterdir())


def begin(framework, name, folder, runs):
    """Train, and save the run in both ways. Return what it goes on to compute."""
    side, twins, random = side_of(framework), LAYERS[name], np.random.default_rng(2)
    model = build(framework, getattr(twins, framework))
    params = trained(framework, model)
    for key, tensor in _tensors(framework, model).items():
        values = 0.5 * random.standard_normal(tuple(tensor.shape), np.float32)
        if "var" in key or key.endswith(("_g", "original0")):
            side.write(tensor, np.asarray(0.5 + abs(values)))
        elif "mean" in key or any(tensor is each for each in params):
            side.write(tensor, np.asarray(values))
    optimizer = side.native(params, *native(framework))
    _train(framework, model, optimizer, twins, runs)
    (folder / "files").mkdir(parents=True)
    side.save(folder / "files", model, optimizer)
    side.adapter.export(model, optimizer).save(folder / "run.safetensors")
    return _train(framework, model, optimizer, twins, runs)


def go_on(framework, name, runs, how, source, **options):
    """Fill a new model by "resume", "restore" or the "code" of a conversion, and train it."""
    side, twins = side_of(framework), LAYERS[name]
    model = build(framework, getattr(twins, framework))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", polyopt.MigrationWarning)
        if how == "code":
            exec(source, scope := {"model": model})
            optimizer = scope["optimizer"]
        elif how == "resume":
            optimizer = side.adapter.resume(source, model)
        else:
            optimizer = side.native(trained(framework, model), *native(framework))
            side.adapter.restore(source, model, optimizer, **options)
    return _train(framework, model, optimizer, twins, runs)


def record(framework, name, checkpoint, folder):
    side, twins = side_of(framework), LAYERS[name]
    model = build(framework, getattr(twins, framework))
    optimizer = side.adapter.resume(checkpoint, model)
    with side.adapter.record(model, optimizer, folder, steps=2):
        _train(framework, model, optimizer, twins, True)


def exported(framework, code):
    """Return the checkpoint of a run that has not stepped."""
    side, model = side_of(framework), build(framework, code)
    return side.adapter.export(model, side.native(trained(framework, model), *native(framework)))


def resume(framework, code, checkpoint):
    """Return the checkpoint of the model that has taken this one."""
    side, model = side_of(framework), build(framework, code)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", polyopt.MigrationWarning)
        return side.adapter.export(model, side.adapter.resume(checkpoint, model))
