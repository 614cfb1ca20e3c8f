"""Runs of native classes and their drop-ins. Each module loads in its framework's own process.

Each has `run(setting, problem, dtype, ours, device)`, whose state is under the native keys.
"""

import inspect
import pkgutil

from polyopt.frameworks.catalogue import CLASSES


def class_of(native, ours=False):
    path = f"polyopt_{native.framework}.{native.dialect.name}" if ours else native.path
    return pkgutil.resolve_name(path)


def defaults(native):
    """Read a constructor's defaults. MindSpore's decorators hide the signature in a closure."""
    function = class_of(native).__init__
    while not {"params", "parameters"} & inspect.signature(function).parameters.keys():
        cells = [cell.cell_contents for cell in function.__closure__]
        function = next(each for each in cells if inspect.isfunction(each))
    return {key: each.default for key, each in inspect.signature(function).parameters.items()}


def defaults_by_name(name):
    found = defaults(CLASSES[name])
    return {key: value for key, value in found.items() if value is not inspect.Parameter.empty}
