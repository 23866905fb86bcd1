"""Making rounds of the tasks that a server hands out and the results that come back.

A round is the results of one task on one model. So a site that trains on another's result, as in
cyclic training, has a round to itself.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from nvflare.app_common.app_constant import AppConstants

from fedaudit.federation.recording.comparing import is_same
from fedaudit.federation.recording.extras import could_hold_records
from fedaudit.federation.recording.folder import Arrays, as_tensors
from fedaudit.federation.recording.inference import as_model
from fedaudit.federation.recording.updates import TRAIN, Update
from fedaudit.federation.recording.writer import RecordingWriter
from fedaudit.nvflare.contents import NEVER_TRAINING, Contents, task_name


@dataclass(frozen=True, eq=False)
class Assignment:
    """A task that one site was given."""

    name: str
    label: object
    """NVFlare's number of the round."""
    source: Arrays
    """The server's model."""
    model: Arrays
    """The server's model as the site got it, after the server's filters."""

    def repeats(self, other: "Assignment") -> bool:
        """Return whether it is the same task as the other, on the same model of the server's."""
        is_same_task = (self.name, self.label) == (other.name, other.label)
        return is_same_task and is_same(self.source, other.source)


@dataclass
class _OpenRound:
    first: Assignment
    asked: dict[str, Assignment] = field(default_factory=dict)
    updates: dict[str, Update] = field(default_factory=dict)
    released: Arrays | None = None
    """The server's result, where a filter may yet change it on its way out."""


class Rounds:
    """Gives a writer the rounds of a job, and all that is sent outside them."""

    def __init__(self, writer: RecordingWriter) -> None:
        self.count = 0
        self.lacks_result = False
        """Whether the last round's global model never showed."""
        self._writer = writer
        self._training = {AppConstants.TASK_TRAIN}
        self._assigned: dict[tuple[str, str], Assignment] = {}
        self._open: _OpenRound | None = None

    def hand_out(
        self, site: str, task_id: str, task: Assignment, others: Mapping[str, object]
    ) -> None:
        """Note that a site was given a task, with these values beside its model."""
        if self._open and task.repeats(self._open.first) and task.model is task.source:
            task = replace(task, source=self._open.first.source, model=self._open.first.source)
        self._assigned[site, task_id] = task
        self._writer.add_extras(None, self._named(task.name), could_hold_records(others))
        if task.model and task.name in self._training:
            self._join(site, task)
        elif task.model:
            if self._open and self._open.released is not None:
                self.finish(self._open.released)
            # The recording has the first model only as it was after the server's filters.
            model = task.source if self.count else task.model
            self._writer.add_sent_out(self._named(task.name), model, [site])

    def model_given(self, site: str, task_id: str) -> Arrays:
        """Return the model of a task that is under way. It is empty if there was none."""
        task = self._assigned.get((site, task_id))
        return task.model if task else {}

    def receive(self, site: str, task_id: str, name: str, result: Contents) -> None:
        """Note a site's result, whether or not the workflow goes on to use it."""
        task = self._assigned.pop((site, task_id), None)
        is_update = bool(task and task.model and result.model) and name not in NEVER_TRAINING
        if task and is_update and name not in self._training:
            self._training.add(name)
            for (other, _), own in {(site, task_id): task, **self._assigned}.items():
                if own.name == name:
                    self._join(other, own)
        current = self._open
        is_in_time = current and current.asked.get(site) is task and site not in current.updates
        if task and current and is_in_time and result.has_arrays:
            current.updates[site] = _update(site, task, current.first, result)
            return
        self._writer.add_extras(site, self._named(name), result.others)
        if result.model:
            whole = _whole(result, task.model) if task else result.model
            self._writer.add_site_model(site, self._named(name), whole)

    def weigh(self, site: str, weight: float) -> None:
        """Correct the weight of a site's update in the open round."""
        if self._open and site in self._open.updates:
            self._open.updates[site] = replace(self._open.updates[site], count=weight)

    def release(self, model: Arrays) -> None:
        """Note the server's new global model."""
        if self._open and self._open.first.model is not self._open.first.source:
            self._open.released = model
        else:
            self.finish(model)

    def save(self, model: Arrays) -> None:
        """Note a model that the server saves, which some workflows do in place of announcing it."""
        if model and self._open and self._open.updates and self._open.released is None:
            self.release(model)

    def finish(self, after: Arrays | None = None) -> None:
        """Write the open round. Without `after`, its result is the one released, if any."""
        current, self._open = self._open, None
        after = after or (current.released if current else None)
        if current is None or not (current.updates or after):
            return
        updates = [current.updates[site] for site in sorted(current.updates)]
        failed = len(current.asked) - len(updates)
        self.count, self.lacks_result = self.count + 1, after is None
        self._writer.add_round(self.count, current.first.model, after, updates, failed=failed)

    def _join(self, site: str, task: Assignment) -> None:
        current = self._open
        if current and not task.repeats(current.first):
            is_waiting = any(own in self._assigned.values() for own in current.asked.values())
            is_same_round = (task.name, task.label) == (current.first.name, current.first.label)
            if not (is_waiting and is_same_round):
                self.finish(task.model if current.updates else None)
        current = self._open = self._open or _OpenRound(task)
        current.asked[site] = task
        if not is_same(task.model, current.first.model):
            self._writer.add_extras(None, TRAIN, {"model": task.model})

    def _named(self, task: str) -> str:
        return TRAIN if task in self._training else task_name(task)


def _update(site: str, task: Assignment, first: Assignment, result: Contents) -> Update:
    """Return a result as an update. A difference from a model of the site's own is added to it."""
    update = result.as_update(site)
    if not result.is_difference or is_same(task.model, first.model):
        return update
    return replace(update, arrays=_whole(result, task.model), form="model")


def _whole(result: Contents, received: Arrays) -> Arrays:
    if not result.is_difference:
        return result.model
    return {
        **result.model,
        **as_model(as_tensors(result.model), "difference", as_tensors(received)),
    }
