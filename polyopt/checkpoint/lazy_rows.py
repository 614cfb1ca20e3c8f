"""Keep a lazy rule's meaning: it updates a sparse gradient's rows, and all of a dense one.

So an embedding needs the same kind of gradient before and after a move. A live layer tells its
kind, and so does a class that takes only one. Other files do not, and then the user must say.
"""

from collections.abc import Collection, Mapping, Sequence

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.orientation import Placed
from polyopt.checkpoint.patterns import select
from polyopt.checkpoint.reshape import ancestors
from polyopt.checkpoint.weights import UNSURE, Naming
from polyopt.errors import CheckpointError, listing
from polyopt.model.groups import NO_PREPROCESSING
from polyopt.rule import Rule, from_record


def stated_gradients(
    checkpoint: Checkpoint, patterns: str, keys: Mapping[str, str]
) -> dict[str, bool]:
    """Return whether each parameter of a lazy group had sparse gradients, as the user says.

    `keys` has the files' own spelling of each name.
    """
    lazy = {
        name: (name, keys.get(name, name), *checkpoint.tensors[name].aliases)
        for group in checkpoint.groups
        if group.lazy
        for name in group.parameters
    }
    if not lazy:
        raise CheckpointError(
            "--sparse-gradients has no meaning for a run without lazy updates. If the optimizer "
            "had an argument for those, state it with --set. Otherwise leave the option out."
        )
    named = () if patterns == "none" else select(patterns, lazy, "--sparse-gradients")
    for name, was_sparse in (checkpoint.sparse_gradients or {}).items():
        if was_sparse != (name in named):
            raise CheckpointError(
                f"The files show that {name!r} had {'sparse' if was_sparse else 'dense'} "
                "gradients, but --sparse-gradients says otherwise. Correct it, or leave it out."
            )
    return {name: name in named for name in lazy}


def omit_lazy_rows(findings: Findings, tables: Sequence[Placed], problem: str, remedy: str) -> None:
    if tables:
        what = f"The lazy updates of {listing(each.target.keys[0] for each in tables)}: {problem}."
        findings.omit("lazy_rows", what, remedy)


def check_lazy_rows(
    checkpoint: Checkpoint,
    placed: Sequence[Placed],
    naming: Naming,
    classes: Collection[type[Rule]],
    findings: Findings,
) -> None:
    """Set `sparse` where it matters, and list as omitted the tables whose gradients differ."""
    lazy = {
        name
        for group in checkpoint.groups
        if group.lazy
        and not (
            from_record(group.rule, classes)._ignores_zeros()
            and group.preprocessing == NO_PREPROCESSING
        )
        for name in group.parameters
    }
    known, unknown = checkpoint.sparse_gradients, []
    for each in (x for x in placed if x.name in lazy):
        name = ancestors(each.lineage or "")[0]
        layers = {checkpoint.tensors[each.name or ""].layer, each.target.layer}
        may_be_table = each.target.array.ndim == 2 and layers.issubset(UNSURE)
        if known and name in known:
            if known[name] or may_be_table or "embedding" in layers:
                each.sparse = known[name]
        # A live model would have shown an embedding layer, but a file may hide one.
        elif "embedding" in layers or (may_be_table and known is None):
            unknown.append(each)

    # Within one framework the run goes on in the same model, whose gradients stay as they were.
    crosses = naming.framework != checkpoint.framework
    if crosses:
        omit_lazy_rows(
            findings,
            unknown,
            "nothing that was saved says whether the gradients were sparse, and that decides "
            "which rows move",
            "Name the parameters that had sparse gradients with --sparse-gradients PATTERN, or "
            "pass --sparse-gradients 'none'.",
        )
    for then, kinds in ((True, ("sparse", "dense")), (False, ("dense", "sparse"))):
        omit_lazy_rows(
            findings,
            [x for x in placed if x.sparse is then and x.target.sparse is (not then)],
            f"the saved run had {kinds[0]} gradients and this model gives {kinds[1]} ones, so "
            "other rows would move",
            f"Use a layer that gives {kinds[0]} gradients.",
        )
    if crosses and not naming.sparse_flag:
        unchecked = [each for each in placed if each.sparse and not each.target.role]
        omit_lazy_rows(
            findings,
            unchecked,
            "the target's own layers may give dense gradients, and then every row moves",
            "`resume` checks the gradients: convert --to polyopt.",
        )
        for each in unchecked:  # The report must not say what the next run's gradients are.
            each.sparse = None
