"""The reconstruction game at one site, on the updates that it really sent."""

from dataclasses import replace

import numpy as np

from fedaudit.federation.defense import Defense
from fedaudit.jobs.job import Outputs
from fedaudit.questions.game import CoverageGap, Judgement
from fedaudit.questions.reconstruction.game import QUESTION, ReconstructionGame
from fedaudit.questions.reconstruction.question import ReconstructionSettings
from fedaudit.site.federations import (
    RecordedFederations,
    held_by,
    local_candidates,
    site_recipe,
    sized_for,
)
from fedaudit.site.inspection import Inspection
from fedaudit.support.seeding import stream


class SiteReconstructionGame(ReconstructionGame):
    """Half of the held-out records are the attacker's own, and the others the non-members."""

    def __init__(
        self, seen: Inspection, settings: ReconstructionSettings, defenses: tuple[Defense, ...]
    ) -> None:
        site, dataset, seed = seen.site, seen.site.dataset, seen.site.spec.seed
        units = stream(seed, "attacker's half").permutation(np.unique(dataset.units[dataset.test]))
        is_own = np.isin(dataset.units[dataset.test], units[::2])
        judged = replace(dataset, test=dataset.test[~is_own])
        candidates = held_by(local_candidates(judged, 1, None, seed), site.index)
        recipe = site_recipe(site, defenses)
        self._is_masked = site.recording.manifest.secure_aggregation
        recorded = RecordedFederations(
            sized_for(replace(recipe, defenses=()), candidates),
            candidates,
            seed,
            site=site,
            is_exact=seen.all_means or self._is_masked,
        )
        own = stream(seed, "attacker's order").permutation(dataset.test[is_own])
        alone = settings.model_copy(update={"updates": 1})
        super().__init__(recorded.targets, recipe, own, alone, site.spec.base)
        if self._is_masked and site.recording.site_count > 2:
            # The site's own recording holds an update that nobody else saw.
            self.attempts = [attempt for attempt in self.attempts if attempt.observer != "server"]

    def judge(self, outputs: Outputs) -> Judgement:
        judgement = super().judge(outputs)
        if self._is_masked:
            reason = "The recording does not hold the sum that the server unmasked."
            judgement.gaps.append(CoverageGap(QUESTION, "server", reason))
        return judgement
