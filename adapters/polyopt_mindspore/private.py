"""Every name of MindSpore's that is not public, and the check of its version."""

import ctypes
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import mindspore
from mindspore import Parameter, Tensor, nn
from mindspore.common.initializer import Constant, One, Zero, initializer

from polyopt.adapter import HOST, Spec, private_attribute, private_name, require_version

require_version(mindspore, "2.7.0")

RELEASE = tuple(map(int, re.findall(r"\d+", mindspore.__version__)[:3]))
_CORE = "mindspore._c_expression"
RowTensor = private_name("mindspore.common.sparse_tensor", "RowTensorInner")
IncompatibleKeys = private_name("mindspore.nn.cell", "_IncompatibleKeys")
SplitWithSize = private_name("mindspore.ops.auto_generate", "SplitWithSize")
Lamb = private_name("mindspore.ops.operations._inner_ops", "Lamb")
Eigh = private_name("mindspore.ops.operations.linalg_ops", "Eigh")
no_grad = private_name("mindspore", "_no_grad")
NORMS_WITH_STATISTICS = tuple(
    private_name("mindspore.nn.layer.normalization", name)
    for name in ("_BatchNorm", "_InstanceNorm")
)
MINT_NORM = private_name("mindspore.mint.nn.layer.normalization", "_NormBase")
EXECUTOR = private_name("mindspore.nn.cell", "_pynative_executor")
_requires_grad = private_name("mindspore", "Tensor._requires_grad").__get__
# Cells in which an optimizer wraps a learning rate that is a Parameter or a list.
LR_WRAPPERS = tuple(
    private_name("mindspore.nn.optim.optimizer", name)
    for name in ("_ConvertToCell", "_IteratorLearningRate")
)
NO_PRECISION = private_name(_CORE, "MixedPrecisionType.NOTSET")

# The public forms of these go through Python, which is too slow for every tensor at every step.
address_of: Callable[[Tensor], int] = private_name(_CORE, "TensorPy._data_ptr")
shape_of: Callable[[Tensor], Any] = private_name(_CORE, "TensorPy._shape").__get__
dtype_of: Callable[[Tensor], Any] = private_name(_CORE, "TensorPy._dtype").__get__
strides_of: Callable[[Tensor], Any] = private_name(_CORE, "TensorPy.stride")

_NO_AUTOCAST: Any = private_name(f"{_CORE}.amp", "AmpLevel.AmpO0"), mindspore.float32, [], []
no_autocast = functools.partial(private_name("mindspore.train.amp", "AmpDecorator"), *_NO_AUTOCAST)
_amp_strategy = private_name(f"{_CORE}.amp", "create_amp_strategy")
_init_groups = private_name("mindspore.nn", "Optimizer._init_group_params")


def can_split(device: str) -> bool:
    """Whether `SplitWithSize` is known to have a kernel. MindSpore lists Ascend alone for it."""
    return device == "Ascend" or (device == HOST and RELEASE >= (2, 10))


def keep_from_autocast(cell: nn.Cell) -> None:
    """Do for a compiled cell what `no_autocast` does for a block."""
    cell.amp_strategy = _amp_strategy(*_NO_AUTOCAST)


class RemembersGroups:
    """For a subclass of `nn.Optimizer`, which forgets which group a parameter came from."""

    def _init_group_params(self, parameters: Any, *others: Any) -> None:
        _init_groups(self, parameters, *others)
        declared = [list(group["params"]) for group in parameters if "params" in group]
        self.__dict__["_declared"] = declared


def gets_gradient(tensor: Tensor) -> bool:
    """Whether a tensor belongs to a function that is being differentiated. 2.7.0 says None."""
    return bool(EXECUTOR.requires_grad()) and _requires_grad(tensor) is not False


def own_parameters(cell: nn.Cell) -> dict[str, Parameter | None]:
    """Return the cell's own dictionary, not a copy."""
    held: dict[str, Parameter | None] = private_attribute(mindspore, cell, "_params")
    return held


def parameter_lists(cell: nn.Cell) -> list[Any]:
    return list(private_attribute(mindspore, cell, "_params_list").values())


def remove_parameters(cell: nn.Cell, parameters: Iterable[Parameter]) -> None:
    """Delete a cell's attributes that are these Parameters, or lists of them."""
    removed = set(map(id, parameters))
    lists = private_attribute(mindspore, cell, "_params_list")
    for held in (own_parameters(cell), lists, vars(cell)):
        for name, value in list(held.items()):
            if not removed.isdisjoint(
                map(id, value if isinstance(value, tuple | list) else [value])
            ):
                del held[name]


def has_device_memory(tensor: Tensor) -> bool:
    """For 2.7.0. This is slow, but asking for an address that is not there logs an error."""
    try:
        tensor.untyped_storage()
    except RuntimeError as error:
        return "has no device" not in str(error)
    return True


def lazy_zeros(spec: Spec) -> Parameter:
    """Return a Parameter without data. `no_init_parameters` would end a script's own such block."""
    before = getattr(Parameter, "init_param", True)
    Parameter.init_param = False
    try:
        return Parameter(initializer("zeros", spec.shape, getattr(mindspore, spec.dtype)), "zeros")
    finally:
        Parameter.init_param = before


def lazy_constant(tensor: Tensor) -> float | None:
    """Return the number that a lazy Parameter will be filled with, or None for any other tensor."""
    init = tensor.init if isinstance(tensor, Parameter) else None
    if isinstance(init, Zero | One):
        return float(isinstance(init, One))
    return float(init.value) if isinstance(init, Constant) else None


def set_lazy_constant(parameter: Parameter, value: float) -> None:
    parameter.init_mode = initializer(value or "zeros", parameter.shape, parameter.dtype)
    parameter.init = parameter.init_mode.init


def register_as_clone(parameter: Parameter, weight: Parameter) -> None:
    """Keep the records of `weight.clone`, which would also copy the weight and keep its dtype."""
    info = weight.param_info
    parameter.param_info, parameter.sliced = info.clone(), bool(weight.sliced)
    info.cloned_obj = [*getattr(info, "cloned_obj", ()), parameter]


def mark_unassigned(parameter: Parameter) -> None:
    """Leave marks by which `was_loaded` and `was_set` can tell who has replaced the data.

    A script's `set_data` sets `sliced` to False, while `load_param_into_net` hands on its value and
    turns `init_param` on. Neither mark changes the values that MindSpore gives a parameter.
    """
    parameter.sliced, parameter.init_param = parameter.sliced or 0, False


def was_set(parameter: Parameter) -> bool:
    return parameter.sliced is False


def was_loaded(parameter: Parameter) -> bool:
    return bool(parameter.init_param) and parameter.sliced is not True


def saved_buffers(cell: nn.Cell) -> dict[str, Tensor | None]:
    unsaved = private_attribute(mindspore, cell, "_non_persistent_buffers_set")
    buffers = private_attribute(mindspore, cell, "_buffers")
    return {k: v for k, v in buffers.items() if k not in unsaved}


def children(cell: nn.Cell) -> Mapping[str, nn.Cell | None]:
    """Unlike `name_cells`, this gives a shared cell under each of its names."""
    return dict(private_attribute(mindspore, cell, "_cells"))


def stream_handle(stream: Any) -> int:
    """Return the device's own handle of a stream. MindSpore 2.7 has it only inside a capsule."""
    if hasattr(stream, "stream_ptr"):
        return int(stream.stream_ptr())
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    opened = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
    return int(opened(private_attribute(mindspore, stream, "device_stream")(), None) or 0)
