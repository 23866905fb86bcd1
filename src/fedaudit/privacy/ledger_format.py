"""A ledger's file, as docs/formats.md describes it. It is only ever replaced whole."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Final, Literal

from pydantic import AwareDatetime, Field

from fedaudit.federation.recording.documents import checksum, parse_versioned, parsed_as, read_file
from fedaudit.federation.recording.format import Document
from fedaudit.support.errors import InputError

FORMAT: Final = "fedaudit-ledger"
VERSION: Final = 1
RESTORE = "If this is the ledger, restore its newest copy: a new one would forget what was spent"

AtLeastOne = Annotated[int, Field(ge=1)]


class RoundCost(Document):
    """What one round of private training releases."""

    unit: Literal["record", "group"]
    rounds: AtLeastOne | None
    """How many rounds the run has, if that is known."""
    steps: AtLeastOne
    """The noisy steps of this round."""
    rate: Annotated[float, Field(gt=0, le=1)]
    """The chance that a unit is in a step's batch."""
    noise_multiplier: Annotated[float, Field(gt=0)]
    """The noise that this site adds, in clip norms."""
    delta: Annotated[float, Field(gt=0, lt=1)]
    clip_norm: Annotated[float, Field(gt=0)]
    planned_size: AtLeastOne
    """The number of units from which the rate and the steps come."""
    size_is_counted: bool = False
    """Whether that number was counted on the records, and not stated beforehand."""
    units_held: Annotated[int, Field(ge=0)] = 0
    """The units that the round really drew from. This number never leaves the site."""
    encoding_is_fitted: bool = False
    """Whether the records are known to have decided their own encoding, which voids the ε."""
    weight: AtLeastOne | None = None
    """The weight that the site is to send with its update."""
    honest_sites: AtLeastOne = 1
    """Under shared noise, how many sites' noise a sum is counted on to hold."""
    sites_in_sum: AtLeastOne = 1
    """Under shared noise, the fewest sites in any sum that may be opened."""
    noise_in_sum: Annotated[float, Field(ge=0)] = 0.0
    """Under shared noise, the standard deviation of the noise on each weight, times `weight`."""
    trained_by: Literal["fedaudit", "opacus"] = "fedaudit"


class PaidArray(Document):
    """The digests of one array of the model."""

    name: str
    start: str
    """Its digest before the round."""
    forms: tuple[str, ...] = ()
    """A digest of each form in which it may be sent, its own first. Empty if it did not change."""


class PaidRound(Document):
    run: str
    time: AwareDatetime
    cost: RoundCost
    arrays: tuple[PaidArray, ...]


class LedgerContent(Document):
    site: str | None = None
    budget: Annotated[float, Field(gt=0)] | None = None
    """The budget that was last given."""
    entries: tuple[PaidRound, ...] = ()


def read_ledger(path: Path) -> LedgerContent:
    """Return a ledger's content, or raise `InputError` if it is missing, cut short or altered."""
    text = read_file(path, "Give the file that the site's trainer was given as its ledger")
    content = parse_versioned(text, path, FORMAT, VERSION, RESTORE)
    if content.pop("sha256", None) != checksum(content):
        raise InputError.at(path, "the ledger is damaged: its checksum does not match", RESTORE)
    return parsed_as(LedgerContent, json.dumps(content), path, RESTORE)


def write_ledger(path: Path, ledger: LedgerContent) -> None:
    """Put the content on the disk for good, or raise `OSError`. The caller holds the lock."""
    content = ledger.model_dump(mode="json")
    sealed = {"format": FORMAT, "version": VERSION, "sha256": checksum(content), **content}
    # One name will do under the lock, so drafts of killed jobs do not pile up.
    draft = path.with_name(f".{path.name}.part")
    draft.unlink(missing_ok=True)
    try:
        with draft.open("xb") as file:
            file.write(json.dumps(sealed).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    if os.name == "posix":  # Without this, a power cut could bring the old file back.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
