"""A site's ledger: the file in which every round is paid for before its update leaves."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from numbers import Real
from pathlib import Path

from filelock import FileLock
from torch import Tensor

from fedaudit.federation.guarantee import HONEST, OBSERVERS, Guarantee, Observer, rounded_up
from fedaudit.federation.own_loop import AUDITED_ROUND
from fedaudit.privacy.accounting_runs import Charge, guarantee_for, is_within
from fedaudit.privacy.ledger_digests import paid_arrays
from fedaudit.privacy.ledger_format import LedgerContent, PaidRound, read_ledger, write_ledger
from fedaudit.privacy.ledger_format import RoundCost as RoundCost
from fedaudit.support.errors import InputError

DEFAULT_RUN = "default"
_DEFAULT_DELTA = 1e-5
_UNITS = {"record": "single records", "group": "whole groups, such as patients"}

_OWN_LEDGER = "All training on these records was paid for in this ledger."
_NOTHING_FITTED = "No encoding, class weight or other setting was computed from these records."
_FITTED = "The encoding was not made from these records. But it was, so this ε is not proven."
_OWN_GRADIENT = "The Opacus loop uses a record for nothing but that record's own gradient."
_TRUE_GROUPS = "The trainer was told the right group of each record."
_PUBLIC_SIZE = "The site's size, from which its sampling rate and weight come, is public."
_ADAPTIVE = "It adds up all runs in the ledger, by a rule that lets each depend on those before."
_SHARED = (
    "The server opens only sums of {sites} or more sites, and {honest} of these add their noise "
    "at this site's scale and keep it secret."
)
_ROUNDING = "Secure aggregation's clipping and rounding are too slight to change a sum's noise."


class BudgetSpent(RuntimeError):  # noqa: N818
    """A round was refused, as it would pass the site's budget or the run's planned rounds."""


class Ledger:
    """The privacy that a site has spent. All state is in the file, which several jobs may share.

    While an audit runs `federation.train`, a ledger is empty and free, and its file is left alone.

    Args:
        path: The file, which is made if it is missing.
        site: The site's name. A ledger that bears another name is refused.
        budget: The most ε that all runs together may spend. By default, the one last given.

    Raises:
        InputError: If the file is damaged, is another site's, or cannot be written.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, site: str | None = None, budget: float | None = None
    ) -> None:
        is_number = isinstance(budget, Real) and not isinstance(budget, bool)
        if budget is not None and not (is_number and 0 < budget < math.inf):
            raise InputError.at("budget", f"it is {budget!r}", "Give an ε above 0, such as 2.0")
        # A link is followed, so that every way to the file leads to one lock.
        self.path = Path(path).expanduser().resolve()
        self._site, self._budget = site, None if budget is None else float(budget)
        if is_audited():
            return
        with self._locked():
            stored = read_ledger(self.path) if self.path.exists() else None
            if (content := self._as_ours(stored or LedgerContent())) != stored:
                write_ledger(self.path, content)

    @property
    def guarantees(self) -> tuple[Guarantee, ...]:
        """What holds of everything in the ledger, for each set of observers, the main one first."""
        return guarantees_of(self._read().entries)

    @property
    def spent(self) -> Guarantee:
        """The guarantee that the budget applies to, over everything in the ledger."""
        return self.guarantees[0]

    def rounds_paid(self, run: str = DEFAULT_RUN) -> int:
        """Return how many rounds of a run have been paid for."""
        return len(_costs_of(self._read(), run))

    def planned(self, run: str = DEFAULT_RUN) -> RoundCost | None:
        """Return the cost of a run's first round, or None if it has not begun."""
        return next(iter(_costs_of(self._read(), run)), None)

    def require(self, cost: RoundCost, run: str = DEFAULT_RUN) -> None:
        """Raise `BudgetSpent` if `pay` would refuse this round now. It spends nothing."""
        if not is_audited():
            self._require(self._read(), cost, run)

    def pay(
        self,
        cost: RoundCost,
        before: Mapping[str, Tensor],
        after: Mapping[str, Tensor],
        run: str = DEFAULT_RUN,
    ) -> None:
        """Write a round to the disk. Its update may leave only once this has returned.

        Args:
            cost: What the round releases.
            before: The model's whole `state_dict` at the start of the round.
            after: The same at its end.
            run: The name that tells this run from the ledger's others.

        Raises:
            BudgetSpent: If the round would pass the budget or the run's planned rounds.
            InputError: If the ledger is damaged or cannot be written.
        """
        if is_audited():
            return
        now = datetime.now(UTC).replace(microsecond=0)
        entry = PaidRound(run=run, time=now, cost=cost, arrays=paid_arrays(before, after))
        with self._locked():
            content = self._read()
            self._require(content, cost, run)
            entries = (*content.entries, entry)
            write_ledger(self.path, content.model_copy(update={"entries": entries}))

    def _require(self, content: LedgerContent, cost: RoundCost, run: str) -> None:
        costs = [*(entry.cost for entry in content.entries), cost]
        if costs[0].unit != cost.unit:
            cause = f"it counts {_UNITS[costs[0].unit]}, and this round {_UNITS[cost.unit]}"
            remedy = "Train with the same unit and groups as before. The two ε cannot be added up"
            raise InputError.at(self.path, cause, remedy)
        paid = _costs_of(content, run)
        if len(paid) >= min(each.rounds or math.inf for each in (*paid, cost)):
            raise BudgetSpent(
                f"The run '{run}' has had its planned rounds: the ledger holds {len(paid)}. To "
                "train again, give another name as run=. That spends more."
            )
        charges = [_charge(each, is_shared=True) for each in costs]
        if content.budget and not is_within(charges, content.budget, _delta(costs)):
            spent = rounded_up(guarantees_of(content.entries)[0].epsilon)
            raise BudgetSpent(
                f"Another round would pass the budget of ε = {content.budget:g}: the ledger has "
                f"spent {spent}. Only the site can decide on a larger budget."
            )

    def _read(self) -> LedgerContent:
        return LedgerContent() if is_audited() else self._as_ours(read_ledger(self.path))

    def _as_ours(self, content: LedgerContent) -> LedgerContent:
        require_site(content, self._site, self.path)
        given = {"site": self._site or content.site, "budget": self._budget or content.budget}
        return content.model_copy(update=given)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            if self.path.is_file() and self.path.stat().st_nlink > 1:
                cause = "the ledger has a second name, a hard link, which would not see new rounds"
                raise InputError.at(self.path, cause, "Remove that name, or use a symbolic link")
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_name(f".{self.path.name}.lock")):
                yield
        except OSError as error:
            cause = f"the ledger cannot be written: {error.strerror or error}"
            remedy = "Make room, or let this job write to its folder. No update was handed over"
            raise InputError.at(self.path, cause, remedy) from None


def is_audited() -> bool:
    """Return whether an audit is running the caller, so that its training releases nothing."""
    return AUDITED_ROUND.get() is not None


def require_site(content: LedgerContent, site: str | None, path: Path) -> None:
    """Raise `InputError` if the ledger bears another site's name."""
    if site and content.site and site != content.site:
        cause = f"it is the ledger of the site '{content.site}', and this site is '{site}'"
        raise InputError.at(path, cause, "Give this site's own ledger")


def guarantees_of(entries: Sequence[PaidRound]) -> tuple[Guarantee, ...]:
    """Return what holds of these rounds together, for each set of observers, the main one first."""
    costs = [entry.cost for entry in entries]
    applying = {
        _OWN_LEDGER: True,
        _PUBLIC_SIZE: any(cost.size_is_counted for cost in costs),
        _FITTED if any(cost.encoding_is_fitted for cost in costs) else _NOTHING_FITTED: True,
        _TRUE_GROUPS: any(cost.unit == "group" for cost in costs),
        _OWN_GRADIENT: any(cost.trained_by == "opacus" for cost in costs),
        _ADAPTIVE: len({entry.run for entry in entries}) > 1,
    }
    assumptions = [assumption for assumption, applies in applying.items() if applies]

    def claim(observers: tuple[Observer, ...], *trust: str) -> Guarantee:
        charges = [_charge(cost, is_shared=bool(trust)) for cost in costs]
        unit = costs[0].unit if costs else "record"
        return guarantee_for(charges, _delta(costs), unit, observers, (*assumptions, *trust))

    sums = sorted({(c.sites_in_sum, c.honest_sites) for c in costs if c.honest_sites > 1})
    trust = [_SHARED.format(sites=sites, honest=honest) for sites, honest in sums]
    return (claim(HONEST, *trust, _ROUNDING), claim(OBSERVERS)) if sums else (claim(OBSERVERS),)


def _costs_of(content: LedgerContent, run: str) -> list[RoundCost]:
    return [entry.cost for entry in content.entries if entry.run == run]


def _delta(costs: Sequence[RoundCost]) -> float:
    return min((cost.delta for cost in costs), default=_DEFAULT_DELTA)


def _charge(cost: RoundCost, *, is_shared: bool) -> Charge:
    noise = cost.noise_multiplier * math.sqrt(cost.honest_sites if is_shared else 1)
    return Charge(cost.steps, cost.rate, noise, cost.rounds and cost.rounds * cost.steps)
