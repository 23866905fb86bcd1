"""What a runner and its gateway to Ray say to each other. Importing it loads no PyTorch."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedaudit.jobs.parcel import Bulk, Parcel


@dataclass(frozen=True)
class Connect:
    """Answered with the number of jobs that may be under way."""

    address: str
    folder: Path
    code_digest: str
    workers: int | None
    gpus: bool


@dataclass(frozen=True)
class Task:
    key: str
    parcel: "Parcel"
    bulk: "dict[int, Bulk]"
    """Only what has not been sent before."""
    needs: list[str]
    bytes: int


@dataclass(frozen=True)
class Done:
    key: str
    room: int
    """The number of jobs that may be under way, which follows the size of the cluster."""
