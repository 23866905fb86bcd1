"""Jobs packed for another process, with their data and models apart, so that those go once.

Pickles pass only between a runner and its own workers, and never through a file.
"""

import io
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle

from fedaudit.data.dataset import Dataset
from fedaudit.jobs.job import Job
from fedaudit.models.factory import ModelFactory

Bulk = Dataset | ModelFactory


@dataclass(frozen=True)
class Parcel:
    content: bytes
    labels: tuple[int, ...]
    """The data sets and models that were left out of it."""

    def unpack(self, bulk: Mapping[int, Bulk]) -> Job:
        class Unpickler(pickle.Unpickler):
            def persistent_load(self, label: int) -> Bulk:
                return bulk[label]

        job: Job = Unpickler(io.BytesIO(self.content)).load()
        return job


class Packer:
    def __init__(self) -> None:
        self.bulk: dict[int, Bulk] = {}

    def pack(self, job: Job) -> Parcel:
        found: dict[int, Bulk] = {}

        # cloudpickle carries the classes of a script or a notebook, which no worker can import.
        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, value: Any) -> int | None:
                if not isinstance(value, Dataset | ModelFactory):
                    return None
                found[id(value)] = value
                return id(value)

        content = io.BytesIO()
        Pickler(content).dump(job)
        self.bulk.update(found)  # Held, so that no other object can take their ids.
        return Parcel(content.getvalue(), tuple(found))
