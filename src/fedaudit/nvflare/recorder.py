"""A server component that turns NVFlare's events into a recording."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
from nvflare.apis.dxo import DataKind, MetaKey, from_shareable
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import FLContextKey, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.abstract.model import ModelLearnableKey
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType
from nvflare.job_config.defs import JobTargetType
from torch import Tensor

from fedaudit.federation.recording.folder import Arrays
from fedaudit.federation.recording.writer import RecordingWriter, Update
from fedaudit.support.arrays import Array
from fedaudit.support.errors import InputError

_MODEL_KINDS = (DataKind.WEIGHTS, DataKind.WEIGHT_DIFF)


@dataclass
class _OpenRound:
    """A round whose result is not known yet."""

    label: object
    """NVFlare's number for it."""
    before: Arrays
    asked: int = 0
    updates: dict[str, Update] = field(default_factory=dict)


class Recorder(FLComponent):  # type: ignore[misc]
    """Writes a recording of a job's rounds at its server, and changes nothing in them.

    Add it with `Recorder(directory).add_to(job)`, to a `FedJob` or a recipe. It follows workflows
    that send out one global model and aggregate the results, such as `FedAvg` and
    `ScatterAndGather`. What cannot be written is logged as an error, and the job goes on.

    Args:
        directory: A new or empty folder on the server. If it is in use, as when the job runs a
            second time, the recording goes to `directory-2`, and so on.
        every: Keep every nth round only.
        global_only: Keep no site's update.
    """

    def __init__(
        self, directory: str | os.PathLike[str], every: int = 1, global_only: bool = False
    ) -> None:
        super().__init__()
        if not isinstance(every, int) or every < 1:
            raise InputError.at("every", f"it is {every!r}", "Give a whole number from 1 up")
        # NVFlare builds the component anew at the server, from the attributes of these names.
        self.directory, self.every, self.global_only = os.fspath(directory), every, global_only
        self._writer: RecordingWriter | None = None
        self._round: _OpenRound | None = None
        self._unfiltered: dict[str, Update] = {}
        self._late = Counter[str]()
        self._number = 0
        self._has_failed = False
        self._lock = threading.RLock()

    def add_to(self, job: Any) -> None:
        """Add it to the server of a `FedJob` or of a recipe, which has no method for that."""
        getattr(job, "_job", job).to_server(self, id="fedaudit_recorder")

    def get_job_target_type(self) -> str:
        return str(JobTargetType.SERVER)

    def add_to_fed_job(self, job: Any, ctx: Any) -> Any:
        """NVFlare calls this. It would otherwise copy parts of fedaudit's source into the job."""
        job.set_app_packages([*job.job.app_packages, "fedaudit"])
        return job.add_component(ctx.comp_id, self, ctx)

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        handlers: dict[str, Callable[[FLContext], None]] = {
            EventType.START_RUN: self._start,
            AppEventType.BEFORE_TRAIN_TASK: self._send_out,
            EventType.BEFORE_TASK_RESULT_FILTER: self._receive,
            AppEventType.AFTER_CONTRIBUTION_ACCEPT: self._accept,
            AppEventType.AFTER_AGGREGATION: self._weigh,
            AppEventType.AFTER_SHAREABLE_TO_LEARNABLE: self._release,
            EventType.END_RUN: self._end,
        }
        if event_type in handlers:
            with self._lock:
                try:
                    handlers[event_type](fl_ctx)
                except Exception as error:  # Whatever it is, it must not end the job.
                    self._has_failed = True
                    self.logger.error("RECORDING FAILED: %s. The job goes on.", error)

    def _start(self, _: FLContext) -> None:
        wanted = Path(self.directory).expanduser().absolute()
        folders = chain([wanted], (Path(f"{wanted}-{n}") for n in count(2)))
        folder = next(f for f in folders if not f.is_dir() or not any(f.iterdir()))
        if folder != wanted:
            self.logger.warning("%s is in use, so this run is recorded in %s.", wanted, folder)
        self._writer = RecordingWriter(
            folder,
            every=self.every,
            global_only=self.global_only,
            counts_records=False,
            source="nvflare",
            alarm=self.logger.error,
        )

    def _send_out(self, fl_ctx: FLContext) -> None:
        task = fl_ctx.get_prop(AppConstants.TRAIN_SHAREABLE)
        label, current = task.get_header(AppConstants.CURRENT_ROUND), self._round
        if current is None or current.label != label:
            model = _copied(from_shareable(task).data)
            # A workflow with a server step of its own may never announce the new global model.
            self._finish_round(model, only_if_trained=True)
            current = self._round = _OpenRound(label, model)
        current.asked += 1

    def _receive(self, fl_ctx: FLContext) -> None:
        """Keep a result as the server got it, before a filter or an aggregator changes it."""
        site, result = _sender(fl_ctx), fl_ctx.get_prop(FLContextKey.TASK_RESULT)
        self._unfiltered.pop(site, None)
        update = _update(site, result) if self._round else None
        # A quantised or streamed result is a model only after its filter.
        if (
            update
            and update.arrays
            and self._round
            and _is_plain(update.arrays, self._round.before)
        ):
            self._unfiltered[site] = update

    def _accept(self, fl_ctx: FLContext) -> None:
        site, result = _sender(fl_ctx), fl_ctx.get_prop(AppConstants.TRAINING_RESULT)
        update = self._unfiltered.pop(site, None) or _update(site, result)
        if update is None or self._round is None:
            return
        is_counted = fl_ctx.get_prop(AppConstants.AGGREGATION_ACCEPTED, True)
        trained_in = result.get_cookie(AppConstants.CONTRIBUTION_ROUND)
        if not is_counted and trained_in not in (None, self._round.label):
            # The server saw it, so it counts among the arrays that no attack can read.
            self.logger.error("The late update of '%s' is not recorded.", site)
            self._late[site] += len(update.arrays or ())
            return
        if site in self._round.updates:
            raise ValueError(f"'{site}' sent a second update in one round")
        update = replace(update, further_arrays=update.further_arrays + self._late.pop(site, 0))
        self._round.updates[site] = update if is_counted else replace(update, count=0)

    def _weigh(self, fl_ctx: FLContext) -> None:
        """`FedAvg` multiplies a site's steps by its `aggregation_weights`, and reports that."""
        meta = getattr(fl_ctx.get_prop(AppConstants.AGGREGATION_RESULT), "meta", None) or {}
        updates = self._round.updates if self._round else {}
        for site in meta.get(AppConstants.METRICS_AGGREGATION_INFO, {}).get("site_weights", ()):
            if site["name"] in updates:
                updates[site["name"]] = replace(updates[site["name"]], count=site["weight"])

    def _release(self, fl_ctx: FLContext) -> None:
        model = fl_ctx.get_prop(AppConstants.GLOBAL_MODEL)[ModelLearnableKey.WEIGHTS]
        self._finish_round(_copied(model), only_if_trained=False)

    def _end(self, fl_ctx: FLContext) -> None:
        is_complete = not self._has_failed and not (self._round and self._round.updates)
        self._finish_round(None, only_if_trained=True)
        if not self._number:
            self.logger.error("NOTHING WAS RECORDED: no workflow aggregated a round of training.")
        abort = fl_ctx.get_run_abort_signal()
        if self._writer and is_complete and not (abort and abort.triggered):
            self._writer.close()

    def _finish_round(self, after: Arrays | None, *, only_if_trained: bool) -> None:
        current = self._round
        if current is not None and self._writer and (current.updates or not only_if_trained):
            updates = [current.updates[site] for site in sorted(current.updates)]
            failed = max(0, current.asked - len(updates))
            self._writer.add_round(self._number + 1, current.before, after, updates, failed=failed)
            self._number += 1
        self._round = None


def _sender(fl_ctx: FLContext) -> str:
    return str(fl_ctx.get_peer_context().get_identity_name())


def _update(site: str, result: Any) -> Update | None:
    """None for an error, or for the result of another task, such as validation."""
    if result is None or result.get_return_code(ReturnCode.OK) != ReturnCode.OK:
        return None
    try:
        dxo = from_shareable(result)
    except ValueError:
        return None
    if dxo.data_kind == DataKind.METRICS:
        return None
    # SCAFFOLD sends its control variates in the metadata.
    further = sum(len(_arrays_in(value)) for value in dxo.meta.values())
    return Update(
        site,
        _copied(dxo.data) if dxo.data_kind in _MODEL_KINDS else {},
        dxo.get_meta_prop(MetaKey.NUM_STEPS_CURRENT_ROUND) or 1,
        form="difference" if dxo.data_kind == DataKind.WEIGHT_DIFF else None,
        further_arrays=further,
    )


def _arrays_in(value: object) -> dict[str, Tensor | Array]:
    """The arrays in a mapping. Those that NVFlare has moved to the disk are read back."""
    items = value.items() if isinstance(value, Mapping) else ()
    loaded = {name: a.materialize() if hasattr(a, "materialize") else a for name, a in items}
    return {name: a for name, a in loaded.items() if isinstance(a, Tensor | np.ndarray)}


def _copied(model: Mapping[str, Any]) -> Arrays:
    """Aggregators and server optimisers work in place. Averaging makes counters NumPy scalars."""
    scalars = {name: np.asarray(a) for name, a in model.items() if isinstance(a, np.generic)}
    return {
        name: array.detach().to("cpu", copy=True) if isinstance(array, Tensor) else array.copy()
        for name, array in _arrays_in({**model, **scalars}).items()
    }


def _is_plain(arrays: Arrays, model: Arrays) -> bool:
    def is_real(array: Tensor | Array) -> bool:
        return "float" in str(array.dtype)

    weights = [
        name for name in arrays if name in model and model[name].ndim and is_real(model[name])
    ]
    return bool(weights) and all(
        is_real(arrays[name]) and tuple(arrays[name].shape) == tuple(model[name].shape)
        for name in weights
    )
