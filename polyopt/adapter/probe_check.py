"""Run a checkpoint's probe on its weights in a live model, which finds and checks the pairing."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from polyopt.adapter.live import LiveModel
from polyopt.adapter.pairing_search import Partners, Search
from polyopt.adapter.probe import run_probe
from polyopt.adapter.probe_comparison import difference, layer_names, outputs_agree
from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.fit import TargetModel, fit
from polyopt.checkpoint.orientation import Placed
from polyopt.checkpoint.pairing import GUESS, SAME_NAME, Pairing, rename_options
from polyopt.checkpoint.probe import Call, Probe
from polyopt.conversion.assembly import source_of
from polyopt.errors import CheckpointError

_BY_PROBE = "the probe"


class Outcome(NamedTuple):
    """The best pairing, and how the outputs differ under it, if they do."""

    pairing: Pairing
    difference: str | None
    # How they differ under the names as they stand, if this pairing takes namesakes apart.
    by_names: str | None = None


class _Runner:
    """Fills the model under any pairing, and runs the probe."""

    def __init__(
        self, model: LiveModel, checkpoint: Checkpoint, probe: Probe, target: TargetModel
    ) -> None:
        self._model, self._checkpoint, self._probe = model, checkpoint, probe
        self._target = target._replace(accept_pairing=True, revise=self._keep)
        self._partners: Partners = {}

    def _keep(self, proposal: Pairing) -> Pairing:
        self.proposal = proposal
        moved = {x: y for x, y in self._partners.items() if y != proposal.partners[x]}
        return proposal.revised(moved, GUESS)

    def _fitted(self, partners: Partners) -> tuple[Checkpoint, list[Placed]]:
        self._partners, source = partners, source_of(self._checkpoint)
        fitted, placed, _ = fit(self._checkpoint, source, self._target, Findings())
        return fitted, [each for each in placed if each.name is not None]

    def run(self, partners: Partners) -> list[Call]:
        (fitted, placed), backend = self._fitted(partners), self._model.backend
        with backend.stepping():
            for each in placed:
                backend.write(each.target.tensor, np.asarray(each.values(fitted)))
        try:
            return run_probe(self._model, self._probe)
        except Exception as error:
            raise CheckpointError(
                f"The model cannot run the checkpoint's probe ({error!r:.300}). Give it the saved "
                "model's arguments, or pass without=['probe']."
            ) from error

    def attempt(self, partners: Partners) -> list[Call] | None:
        try:
            return self.run(partners)
        except (
            CheckpointError
        ):  # Under a wrong pairing, a tensor may not fit or the model may fail.
            return None

    def difference(self, partners: Partners, calls: Sequence[Call]) -> str | None:
        names = layer_names(
            (each.lineage, each.target.names[0])
            for each in self._fitted(partners)[1]
            if isinstance(each.lineage, str)
        )
        return difference(self._probe.calls, calls, names)


@contextlib.contextmanager
def _own_weights_back(model: LiveModel, target: TargetModel) -> Iterator[None]:
    own = [(each.tensor, model.backend.read(each.tensor)) for each in target.model or ()]
    try:
        yield
    finally:
        with model.backend.stepping():
            for tensor, array in own:
                model.backend.write(tensor, array)


def _search(runner: _Runner, probe: Probe) -> Outcome:
    calls = runner.run({})
    proposal = runner.proposal
    if outputs_agree(probe.calls[-1], calls[-1]) and not proposal.guesses:
        return Outcome(proposal, None)
    search = Search(proposal, probe.calls, runner.attempt)
    first, doubted = search.judged(proposal.partners, calls), proposal.doubted()
    # Equal names are the user's word, unless a guess shows that they may be chance.
    paired = {one for one, evidence in proposal.evidence.items() if evidence != SAME_NAME}
    ours_to_move = paired.union(doubted)
    best = search.best(first, doubted, ours_to_move if first.agrees else proposal.partners)
    moved = {one for one, other in best.partners.items() if other != proposal.partners[one]}
    if not best.agrees:
        shown = best if moved <= ours_to_move else first
        return Outcome(proposal, runner.difference(shown.partners, shown.calls))
    found = {one: best.partners[one] for one in proposal.partners if one in moved}
    found |= {one: best.partners[one] for one in proposal.guesses}
    doubts = {one: found[one] for one in search.unconfirmed(best, found)}
    pairing = proposal.revised(found, _BY_PROBE).revised(doubts, GUESS)
    by_names = None if moved <= ours_to_move else runner.difference({}, calls)
    return Outcome(pairing, None, by_names)


def find_pairing(
    model: LiveModel, checkpoint: Checkpoint, probe: Probe, target: TargetModel
) -> Outcome:
    """Look for a pairing under which the model gives the probe's outputs. It keeps its weights."""
    with _own_weights_back(model, target):
        return _search(_Runner(model, checkpoint, probe, target), probe)


def confirmed_pairing(
    model: LiveModel, checkpoint: Checkpoint, probe: Probe, target: TargetModel
) -> Pairing:
    """Return the pairing under which the model gives the probe's outputs, or raise."""
    pairing, found, by_names = find_pairing(model, checkpoint, probe, target)
    if by_names:
        raise CheckpointError(
            f"Layers of the same name seem to do different jobs in the two models. {by_names} The "
            "outputs agree under another pairing. Fix the model or, if that pairing is meant, "
            f"pass {rename_options(pairing.renames())}"
        )
    if found and any(one != other for one, other in pairing.partners.items()):
        skipping = " with accept_pairing=True" if pairing.guesses else ""
        raise CheckpointError(
            "The pairing of layers whose names differ was suspected first, but no other that was "
            f"tried gives the saved outputs. {found} Fix the model, state the pairing with "
            f"rename=, or pass without=['probe']{skipping}."
        )
    if found:
        raise CheckpointError(f"{found} Fix the model, or pass without=['probe'].")
    if pairing.guesses and not target.accept_pairing:
        raise pairing.refusal(
            "The probe's batch does not show which. accept_pairing=True takes it as an assumption."
        )
    return pairing
