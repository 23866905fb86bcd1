"""A site's models that were passed round outside the rounds, as in cross-site evaluation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedaudit.federation.guarantee import Observer
from fedaudit.federation.network import Network
from fedaudit.federation.recording.format import File, PassedModel, RoundEntry
from fedaudit.federation.round import Round
from fedaudit.sources.recorded.rounds import RecordedJob
from fedaudit.sources.recorded.site import Site


def passed_models(site: Site) -> list[PassedModel]:
    """Return the site's passed models, but for one that became the run's first global model."""
    passed = site.recording.passed_models(site.index)
    first = site.recording.initial.model
    return [own for own in passed if own.model != first and (own.round or own.model)]


def held_models(site: Site) -> dict[Observer, tuple[File, ...]]:
    """Return the kept models that the other sites got, and those that only the server did."""
    held: dict[Observer, tuple[File, ...]] = {}
    for own in passed_models(site):
        if own.model:
            observer: Observer = "participant" if own.to_sites else "server"
            held[observer] = (*held.get(observer, ()), own.model)
    return held


@dataclass(frozen=True, eq=False, kw_only=True)
class PassedJob(RecordedJob):
    """The real run as seen by one who holds these models of the site, and none of its updates.

    Each model takes the place of the site's update that it is nearest to, and the last one is the
    model that is queried.
    """

    models: tuple[File, ...]

    def play(self, network: Network, show: Callable[[Round], None]) -> Tensor:
        source, site = self.source, self.source.site
        latest = source.recording.latest_model()
        arrays = (latest | source.recording.folder.read_model(file) for file in self.models)
        models = [source.model.pack(own).to(network.device) for own in arrays]
        held = dict(zip(self._nearest_rounds(network, models), models, strict=True))

        def show_held(entry: RoundEntry, played: Round) -> None:
            seen, model = source.as_simulated(entry, played), held.get(entry.number)
            if model is None:
                show(replace(seen, senders=(), sent=seen.sent[:0], counts=()))
                return
            own = seen.sent_by(site)
            count = 1.0 if own is None else seen.counts[seen.senders.index(site)]
            # The round's mean tells the others' models only beside the update that went into it.
            total = seen.total_count if own is not None and own.allclose(model) else count
            show(
                replace(seen, senders=(site,), sent=model[None], counts=(count,), total_count=total)
            )

        source.read(network, show_held)
        return models[-1][None]

    def _nearest_rounds(self, network: Network, models: Sequence[Tensor]) -> list[int]:
        distances: dict[int, list[float]] = {}

        def measure(entry: RoundEntry, played: Round) -> None:
            own = played.sent_by(self.source.site)
            near = played.before[0] if own is None else own
            distances[entry.number] = [float(torch.dist(near, model)) for model in models]

        self.source.read(network, measure)
        places = range(len(models))
        return [min(distances, key=lambda n: distances[n][at], default=0) for at in places]
