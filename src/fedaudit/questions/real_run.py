"""What a real run shows of itself, whatever the questions are."""

from collections.abc import Sequence

from fedaudit.jobs.job import Job, Outputs
from fedaudit.questions.game import Game, Judgement
from fedaudit.questions.results import Control
from fedaudit.sources.real_run import RealRun
from fedaudit.sources.recorded.run import RecordedRun


class RealRunGame(Game):
    """Reports the claims that the run's models refute, and a spec that fits its recording."""

    def __init__(self, run: RealRun) -> None:
        self._run = run

    def jobs(self) -> Sequence[Job]:
        return ()

    def judge(self, outputs: Outputs) -> Judgement:
        run = self._run
        judgement = Judgement(refutations=run.refutations, exhibits=list(run.tables))
        if isinstance(run, RecordedRun) and run.fit.holds:
            fit = Control(question="membership", kind="fit", held=True, detail=run.fit.detail)
            judgement.controls.append(fit)
        return judgement
