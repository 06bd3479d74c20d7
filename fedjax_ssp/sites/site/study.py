"""An approved study at a site. Whatever answers it gets its rows here, so that they are the ones that were reviewed."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_ssp.analysis import new_rows
from fedjax_ssp.analysis.local_ask import all_rows_of
from fedjax_ssp.analysis.site_scores import TestRows
from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.deploy.own_model import OwnModel, move_aside
from fedjax_ssp.disclosure.differencing import Footprint
from fedjax_ssp.disclosure.gate import NeedsOfficer
from fedjax_ssp.disclosure.regression import rare_levels_concern
from fedjax_ssp.disclosure.review import Review, review_evaluation, review_fit
from fedjax_ssp.disclosure.site_file import SiteFile
from fedjax_ssp.disclosure.studies import STUDIES
from fedjax_ssp.disclosure.tables import SiteTable
from fedjax_ssp.errors import Declined, InputError
from fedjax_ssp.inputs.paths import file_digest
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.scoring.tally import Row
from fedjax_ssp.sites.secure_aggregation.site_side import Masking
from fedjax_ssp.sites.site import protocols
from fedjax_ssp.sites.site.approvals import Study
from fedjax_ssp.sites.site.review import Findings, Proposal
from fedjax_ssp.sites.site.state import SiteState
from fedjax_ssp.sites.stored_keys import count_hash
from fedjax_ssp.storage.folder import writing

_log = logging.getLogger(__name__)


class ApprovedStudy:
    """`data_version` is from before the review. `model_digest` names the model of an evaluation.

    `analysis` is the study's name in a protocol, whose approval `decision` then is.
    """

    def __init__(
        self,
        state: SiteState,
        decision: Study,
        proposal: Proposal,
        findings: Findings,
        run: str,
        data_version: str | None,
        model_digest: str | None,
        analysis: str | None = None,
    ) -> None:
        if findings.error:  # nothing is known of what the answers would reveal
            raise findings.error
        self.kind = proposal.kind
        self.config = proposal.config
        self.place = proposal.place
        self.run = run
        self.words = decision.words  # that were approved
        self.model_digest = model_digest
        self.analysis = analysis
        self.folder = state.studies.folder_of(decision.hash, analysis)
        self._state = state
        self._decision = decision
        self._earlier = proposal.earlier
        self._findings = findings
        self._data_version = data_version
        self._consent = state.consent()
        # The other kinds of study send nothing that could be masked, and need no helper.
        self.masking = Masking.if_needed(state.masker, self.config, run) if STUDIES[self.kind].has_sums else None
        self.demands_masks = bool(self.config.privacy.secure_sum or state.policy.secure_sum)
        self.must_round = decision.rounds_counts
        if self.must_round and findings.file:
            findings.file.round_counts()
        self.allows_small_cells = state.policy.allow_small_cells or decision.by_officer
        has_rare_levels = rare_levels_concern(findings.review.rare_levels, self.config)
        self.may_expose_rare_levels = self.allows_small_cells or not has_rare_levels

    # The rows.

    def table_to_describe(self) -> SiteTable:
        assert self._findings.table
        return self._findings.table

    def own_file(self) -> SiteFile:
        """Return the rows of a regression or of a training run."""
        if self._findings.file:
            return self._findings.file
        if self.config.privacy.level == "example":
            return self._state.data.split_privately(self.config, self._consent, self._noised_count)
        file = self._state.data.split(self.config, self._consent, self.place, self._earlier)
        if file.is_table:
            raise InputError(f"{self._state.data.path}: holds a table, but is not named like one, as in .csv")
        return file

    def _noised_count(self, people: int) -> int:
        assert self._state.account
        table = count_hash(self.config, self._consent, map(file_digest, self._state.data.files()))
        return self._state.account.noised_count(table, self.config.privacy, people)

    def rows_to_score(self, model: TrainedModel) -> tuple[Dataset, dict[str, int]]:
        """Read and review the rows as the model needs them. Return them, and the number of the others by reason."""
        state = self._state
        data, left_out = new_rows.read_for(model, None, state.data.as_source(self.config), self._consent)
        if state.data.version() != self._data_version:
            raise Declined("this site's table has changed since the study was approved")
        rows = TestRows(all_rows_of(data), left_out, self.config.privacy.smallest_cell)
        subgroups = rows.subgroups(rows.labelled(model)).rows.values() if self.config.data.by else ()
        self._require_covered(review_evaluation(data, subgroups, self.config, state.history, state.secret))
        return data, left_out

    def require_reviewed(self, fitted_rows: np.ndarray) -> None:
        """Review the rows of a regression again, if the coordinator's terms use others than the review expected."""
        file, state = self.own_file(), self._state
        if not np.array_equal(fitted_rows, file.fitted_rows):
            self._require_covered(review_fit(file.table.data, fitted_rows, self.config, state.history, state.secret))

    def _require_covered(self, review: Review) -> None:
        """Remember rows that are reviewed after the approval, or raise `NeedsOfficer` if it does not cover them."""
        if waiting := self._put_to_officer_if_uncovered(review):
            remedy = f"To take part all the same, run {self._state.studies.command_for(waiting)}."
            raise NeedsOfficer(f"{' '.join(review.differences)} {remedy}")
        assert review.footprint
        self._remember(review.footprint)

    def _put_to_officer_if_uncovered(self, review: Review) -> Study | None:
        """Return the study as it now waits, if the approval does not cover these rows' differences."""
        state = self._state
        if self.analysis:
            protocol = state.studies.find(self._decision.hash) or self._decision
            uncovered = protocols.uncovered_differences(state, protocol, self.analysis, review)
            return protocols.ask_again(state, protocol, self.analysis, review, uncovered) if uncovered else None
        covered = self._decision.concerns if self._decision.by_officer else []
        if set(review.differences) <= set(covered):
            return None
        return state.studies.put_to_officer(self._decision, list(review.differences))

    def remember_rows(self) -> None:
        """Add the reviewed rows to the site's history. Call it before anything about them leaves."""
        for footprint in self._findings.footprints:
            self._remember(footprint)

    def _remember(self, footprint: Footprint) -> None:
        if self.analysis:
            self._state.studies.cover(self._decision.hash, footprint.name)
        self._state.history.add(footprint)
        if self._decision.concerns and not self.analysis:  # the approval covers no later change of the table
            self._state.studies.clear_concerns(self._decision.hash)

    # The results.

    def summand(self, totals: np.ndarray) -> dict[str, Any]:
        """Return this site's part of a sum over sites, which is masked under secure aggregation."""
        return self.masking.summand(totals) if self.masking else {"totals": totals}

    @property
    def scores(self) -> Row:
        """The newest scores on this site's own test split."""
        return self._state.display.scores

    def show_scores(self, scores: Row) -> None:
        """Keep scores for the site's own screen."""
        self._state.display.note_scores(scores)

    def keep(self, model: OwnModel) -> None:
        own = model._replace(translation=self._consent.translation)
        self.keep_with(lambda path: own.keep(path, self._state.name))

    def keep_with(self, save: Callable[[Path], None]) -> None:
        """Save the final model as `model` among the keys. If more may follow, that links to the study's folder."""
        state = self._state
        newest = state.folder / "model"
        path = self.folder / "model" if state.stays or self.analysis else newest
        save(path)
        if path != newest:
            with writing(newest):
                move_aside(newest)
                newest.symlink_to(path.relative_to(state.folder))
            _log.info("Its model is in %s, and until the next in %s.", path, newest)
        if not self.analysis:  # a protocol has no one final model
            state.display.note_model()
