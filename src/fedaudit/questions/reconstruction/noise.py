"""A defence's noise beside the size of the update that it has to hide."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedaudit.federation.simulator import train_clients
from fedaudit.federation.training import ClientFit
from fedaudit.jobs.job import Effort, Job, Output, Outputs
from fedaudit.questions.reconstruction.updates import Attacker, SeenUpdate, SentUpdates
from fedaudit.support.exhibits import Table
from fedaudit.support.seeding import derive_seed


@dataclass(frozen=True, eq=False)
class NoiseJob(Job):
    """Gives root mean squares for a round: the smallest client's `update` and the added noise.

    The client trains twice with the defence and twice without. Its noise is how much more the
    first two differ.
    """

    attacker: Attacker
    sent: SentUpdates
    number: int

    def needs(self) -> Sequence[Job]:
        return (self.sent,)

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        if (real := SeenUpdate.read(inputs[0], f"{self.number}/start", device)) is None:
            return {}
        recipe, (holder,) = self.attacker.recipe, real.holders
        if not len(records := self.sent.source.clients[holder]):
            return {}
        network, client = recipe.network(0, device), min(holder, len(recipe.client_sizes) - 1)
        seeds = [derive_seed(self.attacker.seed, "noise", run) for run in range(2)]

        def squares(is_defended: bool) -> tuple[float, float]:
            """Return the update's mean square, and the variance between two runs."""
            training = recipe.setup.training(recipe.defenses if is_defended else ())
            fits = [ClientFit(client, real.before, records, seed, self.number) for seed in seeds]
            moves = train_clients(network, training, fits) - real.before
            moves = moves[:, : network.layout.parameters].double()
            return float(moves.square().mean()), float(moves.var(dim=0).mean())

        (size, chance), (_, spread) = squares(is_defended=False), squares(is_defended=True)
        return {
            "update": np.sqrt(size),
            "client": np.sqrt(max(spread - chance, 0.0)),
            "server": inputs[0][f"{self.number}/sigma"],
        }

    def effort(self) -> Effort:
        recipe = self.attacker.recipe
        return Effort(recipe, 2 / recipe.federation.rounds / len(recipe.client_sizes))


def noise_table(jobs: Sequence[NoiseJob], outputs: Outputs) -> list[Table]:
    """Return the table of noise against the update, if any round has noise."""
    rows: list[list[str | int | float | None]] = []
    for job in jobs:
        sizes = np.array(
            [outputs[job].get(name, np.nan) for name in ("update", "client", "server")]
        )
        if np.isfinite(sizes).all() and sizes[0] > 0 and sizes[1:].any():
            shown = sizes[0], *sizes[1:] / sizes[0]
            rows.append([job.number, *(f"{float(f'{value:.2g}'):g}" for value in shown)])
    table = Table(
        id="noise-beside-update",
        title="Noise beside the update",
        caption=(
            "The size is the root mean square of the smallest client's update with no defence. "
            "Noise is given as a multiple of it. Records can be rebuilt through noise that is as "
            "large as the update."
        ),
        columns=["Round", "Size of the update", "Noise at the client", "Noise at the server"],
        rows=[list(row) for row in rows],
    )
    return [table] if rows else []
