"""Keep a lazy rule's meaning: it updates a sparse gradient's rows, and all of a dense one."""

from collections.abc import Collection, Sequence

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.orientation import Placed
from polyopt.checkpoint.reshape import ancestors
from polyopt.checkpoint.weights import Naming
from polyopt.errors import listing
from polyopt.model.groups import NO_PREPROCESSING
from polyopt.rule import Rule, from_record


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
    known, crosses = checkpoint.sparse_gradients or {}, naming.framework != checkpoint.framework
    for each in (x for x in placed if x.name in lazy):
        is_table = "embedding" in (checkpoint.tensors[each.name or ""].layer, each.target.layer)
        # Where the files do not tell, that is what the rule was made lazy for.
        likely = True if is_table and crosses else None
        each.sparse = known.get(ancestors(each.lineage or "")[0], likely)

    for then, kinds in ((True, ("sparse", "dense")), (False, ("dense", "sparse"))):
        omit_lazy_rows(
            findings,
            [x for x in placed if x.sparse is then and x.target.sparse is (not then)],
            f"the saved run had {kinds[0]} gradients and this model gives {kinds[1]} ones, so "
            "other rows would move",
            f"Use a layer that gives {kinds[0]} gradients.",
        )
    if crosses and not naming.sparse_flag:
        omit_lazy_rows(
            findings,
            [each for each in placed if each.sparse and not each.target.role],
            "the target's own layers may give dense gradients, and then every row moves",
            "`resume` checks the gradients: convert --to polyopt.",
        )
