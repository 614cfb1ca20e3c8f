"""The answers of `inspect` and `explain`."""

import inspect
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from polyopt.checkpoint import file
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.weights import Weight
from polyopt.conversion.assembly import provenance_of
from polyopt.conversion.load import model_of, open_run, read_files
from polyopt.conversion.target import choose
from polyopt.conversion.training import carried
from polyopt.errors import CheckpointError
from polyopt.formats.arrays import hollow
from polyopt.formats.schema import to_json
from polyopt.frameworks.catalogue import (
    COMPARABLE,
    FRAMEWORKS,
    WITHOUT_FILES,
    cause,
    namesakes,
    related,
)
from polyopt.frameworks.constructor import Constructor
from polyopt.frameworks.load_options import LoadOptions, prepared, reading
from polyopt.frameworks.run import OptimizerState, stored_param
from polyopt.frameworks.snippet import literal
from polyopt.model.arrays import Spec
from polyopt.model.dialect import NativeClass, mishandled, native_for
from polyopt.model.entries import Entry, Stacked
from polyopt.model.groups import ParamGroup
from polyopt.rule import Rule, differences


def _summary(tensors: list[dict[str, Any]]) -> dict[str, Any]:
    types = Counter(each["dtype"] for each in tensors)
    return {
        "values": sum(each.pop("size") for each in tensors),
        "dtypes": dict(types),
        "tensors": tensors,
    }


def _tensor(name: str, array: Any, layer: str, **more: Any) -> dict[str, Any]:
    return {
        "name": name,
        "shape": array.shape,
        "dtype": array.dtype.name,
        "layer": layer,
        "size": array.size,
        **more,
    }


def describe_files(paths: Sequence[Path], options: LoadOptions) -> dict[str, Any]:
    """Say what the files hold. What would stop a conversion is reported as `needs`, not raised."""
    try:
        checkpoint = open_run(paths, options)
    except CheckpointError as refusal:
        if len(paths) == 1 and file.find(paths[0]):
            raise
        with reading(paths):
            saved = read_files(paths, prepared(options))
            weights, state = model_of(saved), saved.contents.optimizer
            fitting = [] if state is None else saved.framework.candidates(state)
        if not weights and state is None:
            raise
        return {
            "framework": saved.framework.name,
            "optimizer": None,
            "candidates": list(map(str, fitting)),
            "needs": str(refusal),
            **_summary([_tensor(each.keys[0], each.array, each.layer) for each in weights]),
        }
    provenance = provenance_of(checkpoint)
    optimizer_name = "polyopt" if checkpoint.groups else None
    stored = {name: (each.keys[0], each.array) for name, each in provenance.weights.items()}
    tensors = [
        _tensor(
            *stored.get(name, (name, checkpoint.weights[name])),
            info.layer,
            role=info.role,
            step=getattr(checkpoint.state.get(name), "step", None),
        )
        for name, info in checkpoint.tensors.items()
    ]
    return {
        "framework": checkpoint.framework,
        "optimizer": provenance.optimizer.name if provenance.optimizer else optimizer_name,
        "needs": None,
        "step": max((state.step for state in checkpoint.state.values()), default=0),
        "schedule_position": checkpoint.schedule_position,
        "groups": [
            {
                "parameters": x.parameters,
                "rule": x.rule,
                "base_lr": x.base_lr,
                "schedule": x.schedule and repr(x.schedule),
                "precision": asdict(x.precision) if x.precision.is_random else {},
            }
            for x in checkpoint.groups
        ],
        **json.loads(to_json(carried(checkpoint))),
        "average": list(checkpoint.average),
        **provenance.findings.as_json(),
        **_summary(tensors),
    }


def _optimizer_of(rule: Rule, framework: str, lazy: bool) -> OptimizerState:
    param_state = stored_param(Weight([""], [""], hollow(Spec((2, 2), "float32"))))
    return OptimizerState(
        framework, None, [ParamGroup(rule, [param_state], base_lr=rule.lr, lazy=lazy)], None
    )


def class_for(rule: Rule, framework: str, lazy: bool) -> NativeClass | None:
    """Return the framework's class that follows a rule, if there is one."""
    if framework in WITHOUT_FILES:
        dialect = None if lazy else native_for(WITHOUT_FILES[framework].dialects, rule)
        return NativeClass(framework, dialect) if dialect else None
    return choose(_optimizer_of(rule, framework, lazy), Findings())


def constructor_of(
    rule: Rule, framework: str, lazy: bool, native: NativeClass | None
) -> Constructor:
    """Return the call of a class, or without one of our `Optimizer`, for one group."""
    if framework in WITHOUT_FILES:
        return WITHOUT_FILES[framework].constructor(rule, native)
    optimizer = _optimizer_of(rule, framework, lazy)
    optimizer.native, optimizer.groups[0].dialect = native, native.dialect if native else None
    optimizer.drop_in = bool(native and mishandled(native.dialect, [rule]))
    return FRAMEWORKS[framework].constructor(optimizer)


def _meaning(entry: Entry) -> str:
    if isinstance(entry, Stacked):
        return "past gradients"
    return getattr(entry, "state", "from the step count")


def _state_keys(native: NativeClass) -> dict[str, str]:
    return {entry.key: _meaning(entry) for entry in native.dialect.entries}


def explain(
    native: NativeClass, given: Mapping[str, Any], targets: Sequence[str]
) -> dict[str, Any]:
    """Say what a class computes, and what computes the same elsewhere."""
    lr = native.rate_argument
    # The learning rate changes no formula, so it need not be asked for.
    defaults = {
        name: 0.9 if name == "momentum" else 0.001
        for name in (lr, "momentum")
        if name in native.dialect.arguments
    }
    arguments = defaults | native.defaults | native.known(given)
    rule, elsewhere = native.rule(arguments), []
    for framework in targets or [each for each in FRAMEWORKS if each != native.framework]:
        same = class_for(rule, framework, native.dialect.lazy)
        constructor = constructor_of(rule, framework, native.dialect.lazy, same)
        others = {}
        for other in namesakes(native):
            if other.framework == framework and other != same:
                found = (
                    differences(rule, other.rule(other.dialect.nearest_arguments(rule)))
                    if related(native, other)
                    else None
                )
                sides = str(native), str(other)
                others[str(other)] = (
                    ["it is an unrelated algorithm"]
                    if found is None
                    else [
                        cause(option, dict(zip(sides, values, strict=True)))
                        for option, values in found.items()
                    ]
                )
        elsewhere.append(
            {
                "framework": framework,
                "native": same and str(same),
                "constructor": COMPARABLE[framework].example_call(constructor),
                "state": same and _state_keys(same),
                "namesakes": others,
            }
        )
    documented = next(cls for cls in type(rule).__mro__ if "update" in vars(cls))
    paragraphs = (inspect.getdoc(documented) or "").split("\n\n")
    equations = [x for x in paragraphs if not x.startswith(("Choose it", "Raises:", "Examples:"))]
    return {
        "optimizer": str(native),
        "arguments": arguments,
        "rule": literal(rule),
        "mathematics": "\n\n".join(equations),
        "state": _state_keys(native),
        "unsupported": dict(native.dialect.unsupported),
        "targets": elsewhere,
    }
