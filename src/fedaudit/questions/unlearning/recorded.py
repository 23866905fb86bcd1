"""ULIA's ranking for a round in which the site's request to forget was carried out."""

from collections.abc import Sequence

from fedaudit.attacks.unlearning.standalone import ulia
from fedaudit.federation.network import Network
from fedaudit.federation.recording.format import RoundEntry
from fedaudit.federation.round import Round
from fedaudit.jobs.job import Job, Outputs
from fedaudit.models.outputs import find_output_layer
from fedaudit.questions.game import Flag, Game, Judgement
from fedaudit.sources.recorded.rounds import SiteRounds
from fedaudit.sources.recorded.run import RecordedRun
from fedaudit.sources.recorded.site import Site
from fedaudit.support.errors import InputError, raise_faults
from fedaudit.support.exhibits import Table

RANKING = "ulia-round-"
"""How the id of a ranking's table begins. A site keeps these unless it chooses to share them."""
_MOST_LABELS = 20


class RecordedRequests(Game):
    """Shows what ULIA makes of each real request. Single requests give no rate of success."""

    def __init__(self, run: RecordedRun) -> None:
        self._site, self._network = run.site, run.inspection.network

    def jobs(self) -> Sequence[Job]:
        return ()

    def flags(self) -> Sequence[Flag]:
        if self._site.asked_to_forget:
            reason = "One request to forget cannot show how often an attack names the labels."
        else:
            reason = (
                "No round is marked as this site's request to forget, so unlearning was not "
                "tested. Remove [unlearning], or mark the round when you record the run."
            )
        return [Flag("requests-testable", reason, "unlearning")]

    def judge(self, outputs: Outputs) -> Judgement:
        site, judgement = self._site, Judgement()

        def rank(entry: RoundEntry, played: Round) -> None:
            if entry.unlearning == site.index:
                judgement.extend(_ranking_of(site, self._network, played))

        SiteRounds.of(site).read(self._network, rank)
        if judgement.exhibits and not site.settings.share_ranking:
            judgement.warnings.append(
                "The site carried out a request to forget, and keeps ULIA's ranking to itself."
            )
        return judgement


def _ranking_of(site: Site, network: Network, played: Round) -> Judgement:
    """Rank the labels, taking the received global model as the requester's model before."""
    dataset, unpack, own = site.dataset, network.layout.unpack, played.sent_by(site.index)
    before, after = unpack(played.before[0]), unpack(played.after[0])
    try:
        raise_faults(network.task.class_faults("task.name", "it", ""))
        layer = find_output_layer(network.load(network.initial), dataset.inputs(dataset.train[:2]))
        server, participant = (
            ulia(before, sent, before, after, layer=layer, class_names=dataset.class_names)
            for sent in (None if own is None else unpack(own), None)
        )
    except InputError as error:
        cause = error.faults[0].cause
        return Judgement(warnings=[f"ULIA cannot read round {played.number}: {cause}."])
    rows: list[list[str | int | float | None]] = [
        [rank, label, score, "yes" if label in server.guess else "no", participant.labels[rank - 1]]
        for rank, (label, score) in enumerate(server, 1)
    ]
    table = Table(
        id=f"{RANKING}{played.number}",
        title=f"What ULIA takes to have been forgotten in round {played.number}",
        caption=" ".join(
            [
                "Compare the top labels with the request. A wrong guess shows only that this one "
                "attack failed on this one request.",
                *server.notes,
            ]
        ),
        columns=["Rank", "Label", "Score", "Guessed", "By the global change alone"],
        rows=[list(row) for row in rows[:_MOST_LABELS]],
    )
    return Judgement(exhibits=[table])
