"""A server component that turns NVFlare's events into a recording."""

import os
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import FLContextKey, ReservedKey
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.abstract.learnable_persistor import LearnablePersistor
from nvflare.app_common.abstract.model import ModelLearnableKey
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType
from nvflare.app_common.workflows.base_model_controller import BaseModelController
from nvflare.job_config.defs import JobTargetType

from fedaudit.federation.recording.comparing import is_same
from fedaudit.federation.recording.restart import usable_folder
from fedaudit.federation.recording.writer import RecordingWriter
from fedaudit.nvflare.allow_list import allow_recorder
from fedaudit.nvflare.channels import unseen_channels
from fedaudit.nvflare.contents import TRACKING, Contents, copied, crosses_the_network, is_plain
from fedaudit.nvflare.folders import absolute_folder
from fedaudit.nvflare.rounds import Assignment, Rounds
from fedaudit.support.errors import InputError

_ANY_SITE = "any site"


class Recorder(FLComponent):  # type: ignore[misc]
    """Writes a recording of a job's rounds at its server, and changes nothing in them.

    Add it with `Recorder(directory).add_to(job)`, to a `FedJob` or a recipe. It follows the
    tasks and results of any workflow that the server runs, and notes the name and size of all that
    they hold beside the model. What cannot be written is logged as an error, and the job goes on.

    Args:
        directory: A new or empty folder on the server. An interrupted recording there goes on if
            the job starts from one of its models. Any other run goes to `directory-2`, and so on.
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
        self.directory, self.every, self.global_only = (
            absolute_folder(directory),
            every,
            global_only,
        )
        self._writer: RecordingWriter
        self._rounds: Rounds
        self._outgoing: dict[str, Contents] = {}
        self._incoming: dict[str, Contents] = {}
        self._has_started = self._has_failed = False
        self._lock = threading.RLock()

    def add_to(self, job: Any) -> None:
        """Add it to the server of a `FedJob` or of a recipe, which has no method for that."""
        job = getattr(job, "_job", job)
        job.to_server(self, id="fedaudit_recorder")
        allow_recorder(job)

    def get_job_target_type(self) -> str:
        return str(JobTargetType.SERVER)

    def add_to_fed_job(self, job: Any, ctx: Any) -> Any:
        """Add it to a job, into which NVFlare would otherwise copy parts of fedaudit's source."""
        job.set_app_packages([*job.job.app_packages, "fedaudit"])
        return job.add_component(ctx.comp_id, self, ctx)

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        handlers: dict[str, Callable[[FLContext], None]] = {
            EventType.START_RUN: self._start,
            EventType.BEFORE_TASK_DATA_FILTER: self._keep_unfiltered_task,
            EventType.AFTER_TASK_DATA_FILTER: self._hand_out,
            EventType.BEFORE_TASK_RESULT_FILTER: self._keep_unfiltered_result,
            EventType.AFTER_TASK_RESULT_FILTER: self._receive,
            AppEventType.AFTER_CONTRIBUTION_ACCEPT: self._discount_rejected,
            AppEventType.AFTER_AGGREGATION: self._weigh,
            AppEventType.AFTER_SHAREABLE_TO_LEARNABLE: self._release,
            EventType.END_WORKFLOW: lambda _: self._rounds.finish(),
            EventType.END_RUN: self._end,
        }
        is_streamed = crosses_the_network(fl_ctx, "in")
        handler = self._note_streamed if is_streamed else handlers.get(event_type)
        if handler and (self._has_started or event_type == EventType.START_RUN):
            self._guarded(lambda: handler(fl_ctx))

    def _guarded(self, step: Callable[[], None]) -> None:
        with self._lock:
            try:
                step()
            except Exception as error:  # Whatever it is, it must not end the job.
                self._has_failed = True
                if self._has_started:
                    self._writer.lose_message(error)
                else:
                    self.logger.error("RECORDING FAILED: %s. The job goes on.", error)
            if self._has_started:
                self._writer.save()

    def _start(self, fl_ctx: FLContext) -> None:
        wanted = Path(self.directory).expanduser().absolute()
        folder = usable_folder(wanted, "nvflare")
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
        self._rounds, self._has_started = Rounds(self._writer), True
        components = _components(fl_ctx)
        for component in components:
            self._follow(component)
        for values, is_received in unseen_channels(components, self.logger):
            self._writer.add_extras(None if is_received else _ANY_SITE, "job", values)

    def _follow(self, component: object) -> None:
        """Watch for global models that no event shows."""
        if isinstance(component, LearnablePersistor):
            self._watch(component, "save", lambda saved: saved.get(ModelLearnableKey.WEIGHTS))
        if isinstance(component, BaseModelController):
            self._watch(component, "save_model", lambda model: model.params)

    def _watch(self, component: object, name: str, weights_of: Callable[[Any], Any]) -> None:
        method = getattr(component, name)

        @wraps(method)
        def watched(*args: Any, **options: Any) -> Any:
            saved = next(iter((*args, *options.values())))
            self._guarded(lambda: self._rounds.save(copied(weights_of(saved) or {})))
            return method(*args, **options)

        setattr(component, name, watched)

    def _keep_unfiltered_task(self, fl_ctx: FLContext) -> None:
        self._outgoing[_site(fl_ctx)] = Contents.of(fl_ctx.get_prop(FLContextKey.TASK_DATA))

    def _hand_out(self, fl_ctx: FLContext) -> None:
        site, data = _site(fl_ctx), fl_ctx.get_prop(FLContextKey.TASK_DATA)
        unfiltered, sent = self._outgoing.pop(site), Contents.of(data)
        source, model = unfiltered.model, sent.model
        if is_same(source, model):
            model = source
        elif not is_plain(model, source):  # The site's own filter makes a model of it again.
            model, sent = source, unfiltered
        name = fl_ctx.get_prop(FLContextKey.TASK_NAME)
        task = Assignment(name, data.get_header(AppConstants.CURRENT_ROUND), source, model)
        self._rounds.hand_out(site, fl_ctx.get_prop(FLContextKey.TASK_ID), task, sent.others)

    def _keep_unfiltered_result(self, fl_ctx: FLContext) -> None:
        self._incoming[_site(fl_ctx)] = Contents.of(fl_ctx.get_prop(FLContextKey.TASK_RESULT))

    def _receive(self, fl_ctx: FLContext) -> None:
        """Note a result as the server got it, unless only its filter makes a model of it."""
        site, task_id = _site(fl_ctx), fl_ctx.get_prop(FLContextKey.TASK_ID)
        result, start = self._incoming.pop(site), self._rounds.model_given(site, task_id)
        if start and not is_plain(result.model, start):
            filtered = Contents.of(fl_ctx.get_prop(FLContextKey.TASK_RESULT))
            if is_plain(filtered.model, start):
                others = {name: size for name, size in result.others.items() if name not in start}
                result = replace(filtered, others=others, filters=result.filters)
        self._rounds.receive(site, task_id, fl_ctx.get_prop(FLContextKey.TASK_NAME), result)

    def _note_streamed(self, fl_ctx: FLContext) -> None:
        """Note an event that a site sent, such as a figure that it logs to TensorBoard."""
        event = fl_ctx.get_prop(FLContextKey.EVENT_DATA)
        sent = Contents.of(event)
        site = event.get_peer_prop(ReservedKey.IDENTITY_NAME, _ANY_SITE)
        self._writer.add_extras(site, TRACKING, {**sent.others, "model": sent.model})

    def _discount_rejected(self, fl_ctx: FLContext) -> None:
        result = fl_ctx.get_prop(AppConstants.TRAINING_RESULT)
        if result is not None and not fl_ctx.get_prop(AppConstants.AGGREGATION_ACCEPTED, True):
            self._rounds.weigh(_site(fl_ctx), 0)

    def _weigh(self, fl_ctx: FLContext) -> None:
        """Take the weights that `FedAvg` reports: steps times `aggregation_weights`."""
        meta = getattr(fl_ctx.get_prop(AppConstants.AGGREGATION_RESULT), "meta", None) or {}
        for site in meta.get(AppConstants.METRICS_AGGREGATION_INFO, {}).get("site_weights", ()):
            self._rounds.weigh(site["name"], site["weight"])

    def _release(self, fl_ctx: FLContext) -> None:
        model = fl_ctx.get_prop(AppConstants.GLOBAL_MODEL)[ModelLearnableKey.WEIGHTS]
        self._rounds.release(copied(model))

    def _end(self, fl_ctx: FLContext) -> None:
        self._rounds.finish()
        if not self._rounds.count:
            self.logger.error("NOTHING WAS RECORDED: the server ran no round of training.")
        abort = fl_ctx.get_run_abort_signal()
        if not (self._has_failed or self._rounds.lacks_result or (abort and abort.triggered)):
            self._writer.close()


def _site(fl_ctx: FLContext) -> str:
    return str(fl_ctx.get_peer_context().get_identity_name())


def _components(fl_ctx: FLContext) -> list[object]:
    """Return the job's components and workflows at the server."""
    runner = fl_ctx.get_prop(FLContextKey.RUNNER)
    if runner is None:
        return []
    found = [*runner.config.components.values(), *(w.controller for w in runner.config.workflows)]
    return list({id(component): component for component in found}.values())
