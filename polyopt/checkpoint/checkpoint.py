"""What a checkpoint holds."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from typing_extensions import Self

from polyopt.checkpoint import file
from polyopt.checkpoint.description import Description, checkpoint_fields, describe
from polyopt.checkpoint.findings import Omission
from polyopt.checkpoint.info import Lora, Scaler, TensorInfo, Training
from polyopt.checkpoint.pickles import pickled_state, unpickled_attributes
from polyopt.checkpoint.probe import Probe
from polyopt.formats.output import replacing_file
from polyopt.formats.refusals import RefusalError, blaming, needing_memory
from polyopt.formats.schema import FieldError, validated
from polyopt.model.arrays import NumpyArray
from polyopt.model.groups import SavedGroup
from polyopt.model.state import ParamState


@dataclass(repr=False)
class Checkpoint:
    """A framework-neutral training run: NumPy arrays, with torch's names and layouts.

    An adapter's `export` or `polyopt.load` makes one. An adapter's `resume` or `restore` takes
    it, and so does `polyopt.convert`.

    Args:
        framework: Where the run was trained, as "torch".
        weights: The parameters and buffers, by name. A tied tensor appears once.
        tensors: How the model uses each of the weights.
        groups: The parameter groups, each with its rule in JSON form.
        state: The optimizer state of each parameter that has stepped.
        schedule_position: How often the schedule has stepped, or None without a schedule.
        evaluating: Whether the weights are those for evaluation, under a rule that keeps two sets.
        average: Running averages of some or all weights.
        scaler: The dynamic loss scale.
        training: What the training loop knew, such as its step and epoch.
        config: The model's config.json.
        lora: The settings of the adapters, if the weights are LoRA adapters.
        probe: One batch and each layer's output for it, to check a ported model with.
        omissions: What later updates depend on, and the checkpoint does not hold.
        sparse_gradients: Whether the parameters of lazy groups had those, where that is known.
        provenance: How the run was read, for `convert` to report. No copy or file keeps it.

    Examples:
        >>> import polyopt_torch, torch
        >>> model = torch.nn.Linear(3, 2)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> model(torch.ones(3)).sum().backward()
        >>> optimizer.step()
        >>> checkpoint = polyopt_torch.export(model, optimizer)
        >>> checkpoint.groups[0].rule["options"]["lr"], checkpoint.state["weight"].step
        (0.001, 1)
        >>> checkpoint.save("run.safetensors")
    """

    __module__ = "polyopt"  # Pickles name the class by this.

    framework: str
    weights: dict[str, NumpyArray]
    tensors: dict[str, TensorInfo]
    groups: list[SavedGroup]
    state: dict[str, ParamState]
    schedule_position: int | None
    evaluating: bool
    average: dict[str, NumpyArray] = field(default_factory=dict, kw_only=True)
    scaler: Scaler | None = field(default=None, kw_only=True)
    training: Training = field(default=Training(), kw_only=True)
    config: dict[str, Any] | None = field(default=None, kw_only=True)
    lora: Lora | None = field(default=None, kw_only=True)
    probe: Probe | None = field(default=None, kw_only=True)
    omissions: tuple[Omission, ...] = field(default=(), kw_only=True)
    sparse_gradients: dict[str, bool] | None = field(default=None, kw_only=True)
    # This is a `conversion.assembly.Provenance`.
    provenance: Any = field(default=None, kw_only=True, compare=False)

    def _contents(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "provenance"}

    def __reduce__(self) -> tuple[Any, ...]:
        # A user's subclass keeps its name, but ours are internal.
        classes = (cls for cls in type(self).__mro__ if not cls.__module__.startswith("polyopt."))
        return object.__new__, (next(classes),), pickled_state(self._contents())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(unpickled_attributes(state))

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(self._contents())
        return twin

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, which `polyopt.load` reads.

        Args:
            path: The file to write. An existing file is replaced only once the new one is complete.

        Raises:
            OSError: The file cannot be written.
        """
        with needing_memory(f"writing {os.fspath(path)!r}"), replacing_file(path) as new:
            file.write(new, *describe(self))

    def __repr__(self) -> str:
        rules = sorted({group.rule["name"] for group in self.groups})
        step = max((state.step for state in self.state.values()), default=0)
        contents = f"{len(self.weights)} tensors, {rules}, step {step}"
        return f"<Checkpoint from {self.framework!r}: {contents}>"


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a file that `file.find` found. Its arrays stay mapped."""
    with blaming(path):
        saved, arrays = file.read(path)
        try:
            return Checkpoint(**checkpoint_fields(validated(Description, saved), arrays))
        except FieldError as error:
            raise RefusalError(
                f"has a damaged description ({error})", "Export the run again"
            ) from None
