"""Extending the guarantee for one unit to a person, who may have many records at many sites."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fedaudit.data.copies import units_with_copies
from fedaudit.data.dataset import Dataset
from fedaudit.federation.guarantee import Guarantee
from fedaudit.privacy.accounting import at_sites, for_group
from fedaudit.support.arrays import Ints


@dataclass(frozen=True)
class People:
    """What one person amounts to in some data: a group, or else a record with all its copies."""

    has_groups: bool = False
    most_records: int = 1
    most_sites: int = 1

    @classmethod
    def of(cls, dataset: Dataset, clients: Sequence[Ints] = ()) -> Self:
        """Return the largest person among the training records.

        Args:
            dataset: The data. Its real sites count even where a simulation keeps a group whole.
            clients: The records of each simulated client.
        """
        has_groups = dataset.groups is not None
        people = dataset.units if has_groups else units_with_copies(dataset)
        trained = people[dataset.train]
        holders = [np.concatenate([np.unique(people[rows]) for rows in clients or [dataset.train]])]
        if dataset.sites is not None:
            holders.append(np.unique([trained, dataset.sites[dataset.train]], axis=1)[0])
        return cls(has_groups, _most_repeats(trained), max(map(_most_repeats, holders)))

    def are_protected_by(self, claim: Guarantee) -> bool:
        """Return whether a guarantee speaks for the whole of any one person."""
        if claim.sites < self.most_sites:
            return False
        if claim.unit == "client":
            # Taking one person out of a client leaves another client, and not none.
            return claim.relation == "replace"
        return claim.unit == "group" or not self.has_groups

    def with_whole_people(self, claims: Sequence[Guarantee]) -> list[Guarantee]:
        """Return the claims of a mechanism that protects single rows, made to cover a person."""
        if not self.has_groups:
            return [self._for_copies(claim) for claim in claims]
        if any(claim.unit == "group" for claim in claims):
            return list(claims)
        return [*claims, *(for_group(c, self.most_records) for c in claims if c.unit == "record")]

    def with_all_sites(self, claims: Sequence[Guarantee], *, shares_noise: bool) -> list[Guarantee]:
        """Return the claims, followed by what they come to for a person at the most sites.

        Args:
            claims: The guarantees for a unit at one site.
            shares_noise: Whether one noise covers a sum of several sites. A claim that holds
                against a server that cheats never rests on that.
        """
        at_one_site = replace(self, most_sites=1)
        main = {
            (claim.unit, claim.observers): claim
            for claim in reversed(claims)
            if self.most_sites > 1 and at_one_site.are_protected_by(claim)
        }
        joint = [
            at_sites(claim, self.most_sites, own_noise=not shares_noise or _is_own_noise(claim))
            for claim in claims
            if claim in main.values()
        ]
        return [*claims, *(own for own in joint if not any(_is_better(b, own) for b in joint))]

    def _for_copies(self, claim: Guarantee) -> Guarantee:
        if claim.unit != "record" or self.most_records == 1:
            return claim
        joined = f"Equal records count as one, and a record has up to {self.most_records:,} copies."
        whole = for_group(claim, self.most_records)
        return replace(whole, unit="record", assumptions=(*claim.assumptions, joined))


def _is_own_noise(claim: Guarantee) -> bool:
    return "malicious-server" in claim.observers


def _is_better(one: Guarantee, other: Guarantee) -> bool:
    is_wider = one.unit == other.unit and set(one.observers) > set(other.observers)
    return is_wider and one.epsilon < other.epsilon


def _most_repeats(values: Ints) -> int:
    return int(np.unique(values, return_counts=True)[1].max(initial=1))
