"""A client component with which a site records itself."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.utils.fl_context_utils import gen_new_peer_ctx
from nvflare.apis.utils.task_utils import contains_lazy_download_ref
from nvflare.app_common.app_constant import AppConstants
from nvflare.job_config.defs import JobTargetType

from fedaudit.federation.recording.extras import could_hold_records
from fedaudit.federation.recording.site_writer import SiteWriter, site_folder
from fedaudit.federation.recording.updates import TRAIN
from fedaudit.nvflare.allow_list import allow_recorder
from fedaudit.nvflare.channels import is_from, unseen_channels
from fedaudit.nvflare.contents import (
    NEVER_TRAINING,
    TRACKING,
    Contents,
    crosses_the_network,
    task_name,
)
from fedaudit.nvflare.folders import absolute_folder, run_name
from fedaudit.support.errors import InputError

_TENSOR_STREAMING = "nvflare.app_opt.tensor_stream."
_PASSES_BY = (
    "the model goes straight to an external process. Train in process, or record at the server"
)


class SiteRecorder(FLComponent):  # type: ignore[misc]
    """Keeps the models that a site receives and sends, and lists all else that it sends.

    `fedaudit site` then needs nothing from the server. Add it to a job with `add_to`. What cannot
    be written is logged as an error, and the job goes on.

    Args:
        directory: A folder at the site. Each run gets a folder in it, named by site and run.
        sites: How many sites the federation has.
    """

    def __init__(self, directory: str | os.PathLike[str], sites: int) -> None:
        super().__init__()
        if not isinstance(sites, int) or sites < 2:
            raise InputError.at("sites", f"it is {sites!r}", "Give a whole number from 2 up")
        # NVFlare builds the component anew at each site, from the attributes of these names.
        self.directory, self.sites = absolute_folder(directory), sites
        self._tasks: dict[str, tuple[Contents, int]] = {}
        self._rounds: int | None = None
        self._lost = 0
        self._has_joined = False
        self._lock = threading.RLock()

    def add_to(self, job: Any) -> None:
        """Add it to every client of a `FedJob` or of a recipe."""
        if hasattr(job, "_job"):
            job._add_to_client_apps(self, id="fedaudit_site_recorder")
        else:
            job.to_clients(self, id="fedaudit_site_recorder")
        allow_recorder(getattr(job, "_job", job))

    def get_job_target_type(self) -> str:
        return str(JobTargetType.CLIENT)

    def add_to_fed_job(self, job: Any, ctx: Any) -> Any:
        """Add it to a job, into which NVFlare would otherwise copy parts of fedaudit's source."""
        job.set_app_packages([*job.job.app_packages, "fedaudit"])
        return job.add_component(ctx.comp_id, self, ctx)

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        handlers: dict[str, Callable[[FLContext], None]] = {
            EventType.AFTER_TASK_DATA_FILTER: self._receive,
            EventType.AFTER_TASK_RESULT_FILTER: self._send,
        }
        handler = self._stream if crosses_the_network(fl_ctx, "out") else handlers.get(event_type)
        if handler is None:
            return
        with self._lock:
            try:
                handler(fl_ctx)
            except Exception as error:  # Whatever it is, it must not end the job.
                self._lost += 1
                self.logger.error("RECORDING FAILED: %s. The job goes on.", error)
            if self._lost:
                with suppress(Exception):
                    self._writer(fl_ctx).count_lost(self._lost)

    def _receive(self, fl_ctx: FLContext) -> None:
        task = fl_ctx.get_prop(FLContextKey.TASK_DATA)
        label, planned = map(task.get_header, (AppConstants.CURRENT_ROUND, AppConstants.NUM_ROUNDS))
        self._rounds = planned if isinstance(planned, int) else self._rounds
        number = label + 1 if isinstance(label, int) else 0
        self._tasks[fl_ctx.get_prop(FLContextKey.TASK_ID)] = Contents.of(task), number
        if not self._has_joined:
            self._join(fl_ctx)
            self._has_joined = True
        if contains_lazy_download_ref(task):
            raise ValueError(_PASSES_BY)

    def _join(self, fl_ctx: FLContext) -> None:
        """Take a place among the job's components, and note the channels that they open."""
        handlers = fl_ctx.get_engine().handlers
        # The tensor streamer takes the arrays out of a result, in the event in which it is read.
        own = handlers.index(self)
        first = next((at for at in range(own) if is_from(_TENSOR_STREAMING, handlers[at])), own)
        handlers[first : own + 1] = [self, *handlers[first:own]]
        writer = self._writer(fl_ctx)
        for values, is_received in unseen_channels(handlers, self.logger):
            writer.add_extras("job", values, from_server=is_received)

    def _send(self, fl_ctx: FLContext) -> None:
        task, number = self._tasks.pop(fl_ctx.get_prop(FLContextKey.TASK_ID))
        public = gen_new_peer_ctx(fl_ctx).get_all_public_props()
        result = Contents.of(fl_ctx.get_prop(FLContextKey.TASK_RESULT), public)
        name, writer = fl_ctx.get_prop(FLContextKey.TASK_NAME), self._writer(fl_ctx)
        is_update = bool(task.model and result.has_arrays) and name not in NEVER_TRAINING
        name = TRAIN if is_update else task_name(name)
        writer.add_extras(name, could_hold_records(task.others), from_server=True)
        if is_update:
            update = result.as_update(str(fl_ctx.get_identity_name()))
            for loss in writer.add_training(max(number, writer.rounds_run + 1), task.model, update):
                self.logger.error("RECORDING INCOMPLETE: %s", loss)
            return
        writer.add_extras(name, result.others, from_server=False)
        if result.model:  # A site cannot see where it goes, and cross-site evaluation passes it on.
            writer.add_own_model(name, result.model, to_sites=True)

    def _stream(self, fl_ctx: FLContext) -> None:
        sent = Contents.of(fl_ctx.get_prop(FLContextKey.EVENT_DATA))
        values = {**sent.others, "model": sent.model}
        self._writer(fl_ctx).add_extras(TRACKING, values, from_server=False)

    def _writer(self, fl_ctx: FLContext) -> SiteWriter:
        site, run = str(fl_ctx.get_identity_name()), run_name(fl_ctx)
        folder = site_folder(Path(self.directory).expanduser(), site, run)
        return SiteWriter(folder, "nvflare", run, site, self.sites, self._rounds)
