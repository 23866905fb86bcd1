"""A recording that a server left unfinished, and whether a new run continues it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count, takewhile
from pathlib import Path
from typing import Self

from fedaudit.federation.recording.comparing import find_model
from fedaudit.federation.recording.folder import Arrays, Folder
from fedaudit.federation.recording.format import File, Manifest, RoundEntry, Source
from fedaudit.support.errors import InputError


@dataclass(frozen=True)
class Interrupted:
    folder: Folder
    manifest: Manifest
    entries: tuple[RoundEntry, ...]

    @classmethod
    def find(cls, folder: Folder, source: Source) -> Self | None:
        """Return the unfinished recording of a server that the folder holds, or None."""
        try:
            manifest = folder.read_manifest()
            entries = tuple(map(folder.read_round, manifest.rounds))
        except InputError:
            return None
        is_servers = manifest.source == source != "simulation" and manifest.share_of is None
        return cls(folder, manifest, entries) if is_servers and not manifest.finished else None

    @classmethod
    def find_all(cls, wanted: Path, source: Source) -> list[Self]:
        """Return the one in `wanted`, and those that it pushed to `wanted-2` and so on."""
        if (first := cls.find(Folder(wanted), source)) is None:
            return []
        _, *beside = takewhile(Path.exists, _numbered(wanted))
        return [first, *filter(None, (cls.find(Folder(root), source) for root in beside))]

    def checkpoint(self, model: Arrays) -> File | None:
        """Return the released model that this is. None if it is the first model, or a new one."""
        first, latest = self.manifest.initial, self.manifest.latest
        if not model or first is None or latest is None:
            return None
        released = [latest.model, *(entry.after for entry in reversed(self.entries))]
        try:
            # A server that is still writing here has not stopped.
            if self.folder.read_manifest() != self.manifest:
                return None
            return find_model(self.folder, model, (m for m in released if m != first.model))
        except InputError:
            return None


def usable_folder(wanted: Path, source: Source | None = None) -> Path:
    """Return the first of `wanted`, `wanted-2` and so on that is missing or empty.

    With `source`, the last one in use comes first if it holds an interrupted run of that kind.
    """
    used: list[Path] = []
    for folder in _numbered(wanted):
        if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
            break
        used.append(folder)
    return used[-1] if source and used and Interrupted.find(Folder(used[-1]), source) else folder


def _numbered(wanted: Path) -> Iterator[Path]:
    return chain([wanted], (Path(f"{wanted}-{number}") for number in count(2)))
