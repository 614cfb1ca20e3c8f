"""The target that is a framework's own files, without a trainer."""

from pathlib import Path

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.orientation import Placed
from polyopt.frameworks.group_schedules import in_steps
from polyopt.frameworks.interface import Framework
from polyopt.frameworks.raw import AVERAGE_FILE
from polyopt.frameworks.snippet import literal
from polyopt.trainers.destination import Destination, File, Result


class FrameworkDestination(Destination):
    """A file for the model and one for the optimizer, as the framework's state dicts."""

    def prepare(self, checkpoint: Checkpoint) -> Checkpoint:
        if self.framework.counts_steps:
            return in_steps(checkpoint, self.request.steps_per_epoch, self.findings)
        return checkpoint

    def files(self, result: Result) -> dict[str, File]:
        framework = self.framework
        trees = framework.state_dicts(result.values(), result.weights, result.optimizer)
        names = framework.file_names
        return {name: File(framework.name, x) for name, x in zip(names, trees, strict=False)}

    def _sparse_check(self, result: Result) -> list[str]:
        """No file tells whether a layer gives sparse gradients, so the code asks the model."""
        tables = {x.target.keys[0]: x.sparse for x in result.placed if x.sparse is not None}
        flag = self.framework.naming.sparse_flag
        if not (tables and flag):
            return []
        return [
            "# A lazy rule moves other rows unless the gradients are as sparse as they were.",
            f"for key, sparse in {literal(tables)}.items():",
            f"    layers = [x for x in {flag[0]} if getattr(x, 'weight', None) is params[key]]",
            f"    is_sparse = all(getattr(x, {flag[1]!r}, False) for x in layers)",
            "    assert not layers or is_sparse == sparse, f'{key} needs sparse={sparse}'",
        ]

    def code(self, result: Result) -> list[str]:
        paths = (self.request.folder / name for name in self.framework.file_names)
        lines, checkpoint = self.framework.resume_code(result.optimizer, *paths), result.checkpoint
        lines += self._sparse_check(result)
        if checkpoint.scaler:
            lines += self.framework.scaler_code(checkpoint.scaler)
        counters = {"step": checkpoint.training.step, "epoch": checkpoint.training.epoch}
        if result.optimizer:
            lines += [f"{name} = {literal(x)}" for name, x in counters.items() if x is not None]
        return lines


def average_file(framework: Framework, result: Result, findings: Findings) -> dict[str, File]:
    """Return the file of the averaged weights, if there are any. A trainer's folder gets it too."""
    if not result.checkpoint.average:
        return {}
    (tree,) = framework.state_dicts(result.values(Placed.average), result.weights, None)
    name = AVERAGE_FILE + Path(framework.file_names[0]).suffix
    findings.notes.append(f"{name} has the averaged weights, as a model of their own.")
    return {name: File(framework.name, tree)}
