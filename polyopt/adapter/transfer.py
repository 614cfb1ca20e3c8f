"""`export`, `restore` and the common steps of `resume`, for any framework."""

import abc
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from typing_extensions import Unpack

from polyopt.adapter.export import copy_to_checkpoint, read_optimizers, warn_of_findings
from polyopt.adapter.live import LiveModel, LiveOptimizer
from polyopt.adapter.probe import take_probe
from polyopt.adapter.restore import restore_run
from polyopt.adapter.saved_run import RESTORING, RestoreOptions, ResumeOptions, SavedRun
from polyopt.advice import advising, advising_only
from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Findings, Omission
from polyopt.checkpoint.info import Scaler
from polyopt.checkpoint.weights import state_layouts
from polyopt.conversion.assembly import Provenance
from polyopt.frameworks.group_schedules import MOMENTUM_LOST
from polyopt.frameworks.load_options import check_count
from polyopt.frameworks.raw import scaler_in, scaler_state
from polyopt.runtime.controls import Controls
from polyopt.runtime.unsafe import StepLock
from polyopt.schedules import OneCycle

_NO_SCHEDULER = Omission(
    "schedule", "The schedule's position.", "Give the scheduler to `export` as scheduler=."
)
_OPTIMIZER_OPTIONS = ResumeOptions.__optional_keys__ - RestoreOptions.__optional_keys__


class Transfer(abc.ABC):
    """Moves runs out of one framework and into it.

    An adapter sets `live_model`, implements `live_optimizer`, and publishes the `export` and
    `restore` of one instance. Its `resume` calls `fit`, builds an optimizer, and calls `fill`.
    """

    live_model: ClassVar[type[LiveModel]]
    # The key of each field of `Scaler` in the state dict of the framework's loss scaler.
    scaler_keys: ClassVar[Mapping[str, str]] = {}
    # The error for a scheduler that drives none of the optimizers.
    foreign_scheduler = "The scheduler belongs to another optimizer. Pass this one's."

    @abc.abstractmethod
    def live_optimizer(
        self, optimizer: Any, scheduler: Any = None, restoring: bool = False
    ) -> LiveOptimizer:
        """Wrap an optimizer, or raise `CheckpointError` for a class whose update is not known.

        With `restoring`, its state is about to be overwritten and need not be valid.
        """

    def unwrap(self, wrapped: Any, kind: str) -> Any:
        """Return the "optimizer" or the "scheduler" inside a library's wrapper."""
        return wrapped

    def drives(self, scheduler: Any, optimizer: Any) -> bool:
        """Whether a scheduler sets this optimizer's learning rate."""
        return self.unwrap(getattr(scheduler, "optimizer", None), "optimizer") is optimizer

    def lock(self, optimizer: Any) -> contextlib.AbstractContextManager[Any]:
        """Keep other threads from stepping one of our optimizers, and hold signals back."""
        return optimizer._stepper.lock if isinstance(optimizer, Controls) else StepLock()

    def read_scaler(self, scaler: Any) -> Scaler | None:
        """Return the state of the framework's loss scaler."""
        return scaler_in(scaler.state_dict(), self.scaler_keys)

    def write_scaler(self, scaler: Any, saved: Scaler) -> None:
        """Give the framework's loss scaler a saved state."""
        scaler.load_state_dict(scaler.state_dict() | self.scaler_entries(saved))

    def scaler_entries(self, saved: Scaler) -> dict[str, Any]:
        """Return a saved loss scaler as entries of the framework's state dict."""
        return scaler_state(saved, self.scaler_keys)

    # The rest is the same for every framework.

    def export(
        self,
        model: Any,
        optimizer: Any,
        *,
        scheduler: Any = None,
        transposed: Mapping[str, bool] | None = None,
        scaler: Any = None,
        average: Any = None,
        sample: int | None = None,
        probe: Any = None,
    ) -> Checkpoint:
        """Copy a live run into a checkpoint, which any framework can resume.

        Args:
            model: The model that holds everything the optimizer trains.
            optimizer: polyopt's optimizer or the framework's own, or a list of them.
            scheduler: A scheduler that the optimizer does not hold, or a list of them. That is
                every scheduler of PyTorch and of MindSpore's `experimental.optim`. If you leave it
                out, `resume` warns and `convert` needs `without=["schedule"]`.
            transposed: For a matrix outside a Linear layer, whether the model stores it as (in,
                out), as in `{"head.table": True}`.
            scaler: The loss scaler: a `GradScaler`, or MindSpore's `amp.DynamicLossScaler`.
            average: A copy of the model that holds its averaged weights, such as an EMA.
            sample: If the schedule's function is not known, store a table of its learning rates
                below this position.
            probe: One batch: the model's arguments as a tuple, or its keywords as a dictionary. It
                is run twice in evaluation mode, and stored with a sample of each layer's output.
                With these, `resume` and `restore` find which layer is which, and refuse a model
                that gives other outputs. The checkpoint then holds your data.
                What the passes write to the model's tensors is undone, and so is their use of the
                random generator.

        Returns:
            A checkpoint that shares no memory with the run.

        Raises:
            CheckpointError: A checkpoint cannot describe the optimizer, or the model's output for
                the probe is random or has NaN.
            ValueError: A scheduler belongs to none of the optimizers.

        Warns:
            MigrationWarning: A part of the run is not in the checkpoint.

        Examples:
            The call is the same in each adapter. In PyTorch:

            >>> import polyopt_torch, torch
            >>> model = torch.nn.Linear(4, 2)
            >>> optimizer = torch.optim.AdamW(model.parameters())
            >>> polyopt_torch.export(model, optimizer, probe=(torch.ones(1, 4),))
            <Checkpoint from 'torch': 2 tensors, ['AdamW'], step 0>
        """
        live = self.live_model(model)
        saved_scaler = self.read_scaler(scaler) if scaler else None
        outputs = None if probe is None else take_probe(live, probe)
        averaged = None if average is None else self.live_model(average).weights()
        with self.open(optimizer, scheduler) as optimizers:
            weights, findings = live.weights(), Findings(dropped=live.unsaved_state())
            state_layouts(weights, transposed)
            check_count("sample=", sample)
            with advising_only((), "Save the run's files, and give those to `polyopt.load`."):
                stored = read_optimizers(optimizers, weights, sample, findings)
            warn_of_findings(findings, stacklevel=2)
            origin = Provenance([], {}, findings, stored)
            checkpoint = copy_to_checkpoint(live, weights, origin, saved_scaler, averaged)
        checkpoint.probe = outputs
        holds_cycle = all(isinstance(group.schedule, OneCycle) for group in checkpoint.groups)
        if scheduler is None and any(each.has_outside_scheduler for each in optimizers):
            checkpoint.omissions += (_NO_SCHEDULER,)
        elif any(each.cycles_momentum for each in optimizers) and not holds_cycle:
            checkpoint.omissions += (Omission("momentum_cycle", *MOMENTUM_LOST),)
        return checkpoint

    def restore(
        self,
        checkpoint: Checkpoint,
        model: Any,
        optimizer: Any,
        *,
        scheduler: Any = None,
        **options: Unpack[RestoreOptions],
    ) -> None:
        """Fill a model and an optimizer that you built, and move its schedule to where it was.

        A pattern names tensors or layers, with `*` for any text and commas between alternatives.

        Args:
            checkpoint: What `export` or `polyopt.load` returned.
            model: The model to fill.
            optimizer: polyopt's optimizer or the framework's own, or a list of them.
            scheduler: A new scheduler that the optimizer does not hold, or a list of them.

        Keyword Args:
            rename: Maps the checkpoint's names to the model's. It is a function of a name, or a
                dictionary of tensors, layers or patterns, as in `{"model.*": "*"}`.
            accept_pairing: Whether to accept, with a warning, a pairing of layers that only their
                order suggests.
            skip: A pattern of buffers and frozen tensors that only one of the two has. The
                checkpoint's are dropped, and the model's keep their values.
            layer: Maps patterns to the kind of the saved run's layers, as in `polyopt.load`.
            transposed: For a matrix outside a Linear layer, whether the model stores it as (in,
                out), as in `{"head.table": True}`.
            qkv_blocks: How often q, k and v take turns in a matrix that holds all three: 1 if each
                is whole, or the number of key heads.
            steps_per_epoch: The length of an epoch, where the saved schedule counts epochs and the
                framework counts steps.
            average: A copy of the model, to be filled with the averaged weights.
            scaler: A loss scaler of the framework's own, to be given the saved state.
            rules: The classes of your own rules that the run used.
            without: A list of what to leave out: "probe", which skips the check of the model's
                outputs, or anything that `polyopt.convert` takes, such as "schedule" or "clipping".
            approximate: Whether to accept that later updates differ from the saved run's, as when
                Adafactor's matrix is split or reshaped.

        Raises:
            CheckpointError: The model or the optimizer differs from the saved run's, or later
                updates would differ. Nothing was written.
            TypeError: A keyword is unknown.
            ValueError: A scheduler belongs to none of the optimizers, or `without` names something
                unknown.

        Warns:
            MigrationWarning: Something was dropped, rounded, upcast or assumed.

        Examples:
            The call is the same in each adapter. In PyTorch:

            >>> import polyopt_torch, torch
            >>> old, new = torch.nn.Linear(4, 2), torch.nn.Linear(4, 2)
            >>> checkpoint = polyopt_torch.export(old, torch.optim.AdamW(old.parameters()))
            >>> polyopt_torch.restore(checkpoint, new, torch.optim.AdamW(new.parameters()))
            >>> torch.equal(new.weight, old.weight)
            True
        """
        saved = SavedRun(checkpoint, self.live_model(model), options)
        with self.open(optimizer, scheduler, restoring=True) as optimizers:
            self.fill(saved, optimizers)

    def fit(
        self,
        checkpoint: Checkpoint,
        model: Any,
        options: ResumeOptions,
        builds_schedule: bool = False,
    ) -> SavedRun:
        """Begin `resume`: find the checkpoint's tensors in a model, as `SavedRun` describes."""
        for_model = {name: x for name, x in options.items() if name not in _OPTIMIZER_OPTIONS}
        return SavedRun(checkpoint, self.live_model(model), for_model, builds_schedule)

    def fill(self, saved: SavedRun, optimizers: Sequence[LiveOptimizer]) -> None:
        """Check the optimizers against a saved run. Then fill them, the model and the scaler."""
        with advising(RESTORING):
            restore_run(saved, optimizers)
        if saved.scaler and saved.checkpoint.scaler:
            self.write_scaler(saved.scaler, saved.checkpoint.scaler)

    @contextlib.contextmanager
    def open(
        self, optimizer: Any, scheduler: Any = None, restoring: bool = False
    ) -> Iterator[list[LiveOptimizer]]:
        """Lock one optimizer or several, and wrap each with the scheduler that drives it."""
        optimizers = self.unwrap_all(optimizer, "optimizer")
        schedulers = self.unwrap_all(scheduler, "scheduler")
        if not optimizers:
            raise ValueError(f"optimizer= must be one or a list of several, not {optimizer!r}.")
        driving = [
            next((each for each in schedulers if self.drives(each, own)), None)
            for own in optimizers
        ]
        if len({id(each) for each in driving if each is not None}) < len(schedulers):
            raise ValueError(self.foreign_scheduler)
        with contextlib.ExitStack() as stack:
            for each in optimizers:
                stack.enter_context(self.lock(each))
            yield [
                self.live_optimizer(own, each, restoring)
                for own, each in zip(optimizers, driving, strict=True)
            ]

    def unwrap_all(self, given: Any, kind: str) -> list[Any]:
        """Return a user's optimizers or schedulers, be they none, one or several, as a list."""
        if given is None:
            return []
        several = given if isinstance(given, list | tuple) else [given]
        return [self.unwrap(each, kind) for each in several]
