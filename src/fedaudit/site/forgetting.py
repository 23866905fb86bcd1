"""ULIA's ranking for a round in which the site's request to forget was carried out."""

from fedaudit.attacks.unlearning.standalone import ulia
from fedaudit.federation.network import Network
from fedaudit.federation.round import Round
from fedaudit.models.outputs import find_output_layer
from fedaudit.questions.game import Judgement
from fedaudit.site.site import Site
from fedaudit.support.errors import InputError, raise_faults
from fedaudit.support.exhibits import Table

_MOST_LABELS = 20


def ranking_of(site: Site, network: Network, played: Round) -> Judgement:
    """The requester's model before is the global one that it received, as under `sga-ewc`."""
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
        id=f"ulia-round-{played.number}",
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
