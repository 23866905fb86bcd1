"""Jobs that look at a trained federation's cloaks as their owners can."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedaudit.data.phash import as_8bit, phash
from fedaudit.defenses.augmixcloak.defense import AugMixCloak
from fedaudit.defenses.augmixcloak.picture import before_and_after
from fedaudit.federation.defense import Defense, Query
from fedaudit.federation.records import Records
from fedaudit.jobs.job import Effort, Job, Output
from fedaudit.sources.jobs import FederationJob
from fedaudit.support.arrays import Bools
from fedaudit.support.seeding import stream

MEMBERS, NON_MEMBERS, FAR_MEMBERS = KINDS = (
    "Members",
    "Non-members",
    "Members, asking a client that is not their holder's neighbour",
)
_MOST_OF_A_KIND = 4000
_SECONDS_A_QUERY = 1e-4
_PICTURED = 8


@dataclass(frozen=True, eq=False)
class GateJob(Job):
    """Asks a cloaked federation about members and non-members.

    For some records (`rows`) of each `kind`, it gives whether the gate `fired`, whether the hash is
    `listed` by the node itself, and whether the answer was `right` as served and `bare`.
    """

    training: FederationJob
    cloak: AugMixCloak
    defenses: tuple[Defense, ...]

    def needs(self) -> Sequence[Job]:
        return (self.training,)

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        served = self.training.served(inputs[0], self.defenses, device)
        bare = self.training.served(inputs[0], (), device)
        parts = []
        for node, asked in self._questions():
            cloak, query = self.cloak.cloak(served.host(node)), served(node)
            parts += [
                {
                    "kind": np.full(len(block), KINDS.index(kind)),
                    "rows": block.rows,
                    "fired": cloak.fires(block.features()),
                    "listed": np.isin(phash(block.features()), cloak.hashes),
                    "right": _right(query, block),
                    "bare": _right(bare(node), block),
                }
                for kind, records in asked.items()
                for block in map(records.take, records.blocks())
            ]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def effort(self) -> Effort:
        recipe = self.training.recipe
        asked = len(KINDS) * min(_MOST_OF_A_KIND, sum(recipe.client_sizes) // 2)
        return Effort(recipe, queries=2 * asked, seconds=asked * _SECONDS_A_QUERY)

    def _questions(self) -> Iterator[tuple[int | None, dict[str, Records]]]:
        """Yield each serving node, with the records of each kind that are put to it.

        Without a server, a record is put to the model of the client that would hold it.
        """
        training, rng = self.training, stream(self.training.seed, "gate sample")
        topology, clients = training.recipe.topology, training.clients
        if len(training.candidate_set):
            outside = training.candidate_set.candidates(training.recipe.dataset).take(
                ~training.mask
            )
            holders = training.candidate_set.holders[~training.mask]
        else:
            outside = Records.of(training.recipe.dataset, training.recipe.dataset.test)
            holders = np.arange(len(outside)) % topology.size
        nodes: Sequence[int | None] = [None] if topology.has_server else range(topology.size)
        most = -(-_MOST_OF_A_KIND // len(nodes))
        for node in nodes:
            if node is None:
                asked = {MEMBERS: Records.joined(clients), NON_MEMBERS: outside}
            else:
                asked = {MEMBERS: clients[node], NON_MEMBERS: outside.take(holders == node)}
                group = topology.aggregation_group(node)
                if far := [own for client, own in enumerate(clients) if client not in group]:
                    asked[FAR_MEMBERS] = Records.joined(far)
            yield (
                node,
                {k: some.take(rng.permutation(len(some))[:most]) for k, some in asked.items()},
            )


@dataclass(frozen=True, eq=False)
class PictureJob(Job):
    """Gives the `png` of some test images, changed as if they were members."""

    training: FederationJob
    cloak: AugMixCloak

    def needs(self) -> Sequence[Job]:
        return (self.training,)

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        recipe = self.training.recipe
        node = None if recipe.topology.has_server else 0
        cloak = self.cloak.cloak(self.training.served(inputs[0], (), device).host(node))
        always = self.cloak.model_copy(update={"gate": "always", "radius": None})
        rows = stream(self.training.seed, "picture").permutation(recipe.dataset.test)[:_PICTURED]
        images = as_8bit(recipe.dataset.features[rows])
        png = before_and_after(replace(cloak, settings=always), images)
        return {"png": np.frombuffer(png, dtype=np.uint8)}

    def effort(self) -> Effort:
        recipe = self.training.recipe
        return Effort(recipe, seconds=sum(recipe.client_sizes) * _SECONDS_A_QUERY)


def _right(query: Query, records: Records) -> Bools:
    return np.asarray(query(records.features()).argmax(axis=1) == records.labels)
