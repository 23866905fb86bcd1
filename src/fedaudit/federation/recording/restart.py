"""A recording that a server left unfinished, and whether a new run continues it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count, takewhile
from pathlib import Path
from typing import Self

from fedaudit.federation.recording.comparing import find_model
from fedaudit.federation.recording.folder import Arrays, Folder
from fedaudit.federation.recording.format import MANIFEST, Claim, File, Manifest, RoundEntry, Source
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


@dataclass(frozen=True)
class Attempts:
    """What a server that was stopped has left in a folder, and in those numbered after it."""

    interrupted: tuple[Interrupted, ...] = ()
    manifests: tuple[Manifest, ...] = ()
    """The manifest of every attempt, whether it was interrupted or finished."""

    @classmethod
    def find(cls, wanted: Path, source: Source) -> Self:
        """Return the attempts in `wanted`, `wanted-2` and so on, if the first was interrupted."""
        if (first := Interrupted.find(Folder(wanted), source)) is None:
            return cls()
        _, *beside = map(Folder, takewhile(Path.exists, _numbered(wanted)))
        stopped = filter(None, (Interrupted.find(folder, source) for folder in beside))
        recorded = (folder for folder in beside if (folder.root / MANIFEST).exists())
        return cls((first, *stopped), (first.manifest, *map(Folder.read_manifest, recorded)))

    @property
    def rounds(self) -> int:
        """All the rounds that were run, which the sites saw wherever training goes on from."""
        known = (manifest.earlier_rounds + manifest.rounds_run for manifest in self.manifests)
        return max([sum(manifest.rounds_run for manifest in self.manifests), *known])

    @property
    def claims(self) -> list[Claim | None]:
        """The claim of each attempt that ran a round."""
        return [manifest.claim for manifest in self.manifests if manifest.rounds_run]

    def releasing(self, model: Arrays) -> tuple[Interrupted, File] | None:
        """Return the newest interrupted recording that released this model, and its file."""
        found = ((one, one.checkpoint(model)) for one in reversed(self.interrupted))
        return next(((one, file) for one, file in found if file), None)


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


def require_newest(root: Path, manifest: Manifest) -> None:
    """Refuse a folder from which the server's recorder has moved on, as its run is an old one."""
    # Only NVFlare's recorder moves on from a finished recording. The others refuse the folder.
    if manifest.source == "simulation" or (manifest.finished and manifest.source != "nvflare"):
        return
    _, *beside = takewhile(lambda folder: (folder / MANIFEST).exists(), _numbered(root.absolute()))
    if beside:
        cause = f"another run was recorded after this one, in {beside[-1].name}"
        raise InputError.at(root, cause, f"Name that folder, or {root / MANIFEST} for this run")


def _numbered(wanted: Path) -> Iterator[Path]:
    return chain([wanted], (Path(f"{wanted}-{number}") for number in count(2)))
