"""All that polyopt needs to know of a framework's stored state."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from polyopt.checkpoint.info import Scaler
from polyopt.checkpoint.weights import Naming, Weight
from polyopt.formats.blocks import Progress
from polyopt.frameworks.constructor import Constructor, constructor_for
from polyopt.frameworks.load_options import ReadContext
from polyopt.frameworks.raw import FileContents, RunContents
from polyopt.frameworks.run import OptimizerState, StoredGroup
from polyopt.frameworks.snippet import example_call
from polyopt.model.dialect import Bug, Dialect, NativeClass
from polyopt.rule import Rule


@dataclass(frozen=True, kw_only=True, eq=False)
class Framework:
    """A package adds one through the entry-point group `polyopt.frameworks`."""

    title: str
    naming: Naming

    # Its optimizer classes
    dialects: Mapping[str, Dialect]
    # Gives the class under whose keys our `Optimizer` saves each of these groups.
    own_dialects: Callable[[Sequence[StoredGroup]], list[Dialect | None]]
    bugs: Mapping[str, Bug] = field(default_factory=dict)
    libraries: Mapping[str, Dialect] = field(default_factory=dict)  # other packages' classes
    starts_lazily: bool = False  # A parameter that has not stepped may have no state.

    # Its files
    file_names: tuple[str, str]  # of the model and the optimizer, as `convert` writes them
    read: Callable[[Path, memoryview], FileContents | None]  # None is for another format.
    write: Callable[[IO[bytes], Any, Progress | None], None]
    find_run: Callable[[Mapping[Path, FileContents], ReadContext], RunContents]
    other_suffixes: tuple[str, ...] = ()  # that are read from a folder, besides those of the two
    folder_index: str | None = None  # the file that makes a folder one "distributed" checkpoint
    owns_safetensors: Callable[[Any, dict[str, str]], bool] = lambda arrays, metadata: False

    # Its state dicts
    # The options of `load` that it takes, of those that only some frameworks do.
    load_options: Collection[str] = ("group", "model_key", "optimizer_key")
    candidates: Callable[[Any], list[NativeClass]]  # the classes that could have written one
    # Gives the groups of a run in files. A live optimizer tells its own.
    describe: Callable[[RunContents, Sequence[Weight], ReadContext], OptimizerState]
    # Gives the parameters their state, from files or live. The number is a guess at the step.
    read_state: Callable[[Any, OptimizerState, int | None, ReadContext], None]
    # Given the model's tensors by key, gives the tree of each file.
    state_dicts: Callable[[dict[str, Any], Sequence[Weight], OptimizerState | None], list[Any]]

    # Its schedules, clipping and loss scaler
    counts_steps: bool = False  # A schedule is a function of the step, which no loop advances.
    cycles_momentum: bool = False
    # Says why one of its schedulers cannot give these groups their learning rates.
    schedule_obstacle: Callable[[OptimizerState], str | None] = lambda optimizer: None
    # Says whether a class can clip all these groups by one norm.
    clips: Callable[[NativeClass, OptimizerState], bool] = lambda native, optimizer: False
    scaler_code: Callable[[Scaler], list[str]] = lambda scaler: []

    # Its code
    constructor: Callable[[OptimizerState], Constructor] = constructor_for
    # Given the path of each file, gives lines that need `model` and leave `optimizer`.
    resume_code: Callable[[OptimizerState | None, Path, Path], list[str]]
    example_call: Callable[[Constructor], str] = example_call
    environment: Mapping[str, str] = field(default_factory=dict)  # for a process that imports it

    @property
    def name(self) -> str:
        return self.naming.framework

    @property
    def suffixes(self) -> tuple[str, ...]:
        return (*(Path(name).suffix for name in self.file_names), *self.other_suffixes)

    @property
    def kinds(self) -> set[str]:
        """The formats that its `read` reports."""
        return {self.name, "distributed"} if self.folder_index else {self.name}

    @cached_property
    def classes(self) -> list[NativeClass]:
        return [NativeClass(self.name, dialect) for dialect in self.dialects.values()]


@dataclass(frozen=True, kw_only=True, eq=False)
class FrameworkWithoutFiles:
    """A framework whose optimizers can be compared and explained, but whose runs do not move."""

    name: str
    dialects: Mapping[str, Dialect]
    # Gives the call of a class that follows a rule, or without one the call of our adapter.
    constructor: Callable[[Rule, NativeClass | None], Constructor]
    example_call: Callable[[Constructor], str]

    @cached_property
    def classes(self) -> list[NativeClass]:
        return [NativeClass(self.name, dialect) for dialect in self.dialects.values()]
