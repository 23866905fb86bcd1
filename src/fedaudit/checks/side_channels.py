"""What a real run sent beside its rounds' models."""

from collections import Counter
from collections.abc import Iterator

from fedaudit.checks.check import Check, Failures
from fedaudit.checks.recording import NOT_RECORDED, on_recording
from fedaudit.data.naming import plural
from fedaudit.federation.guarantee import Observer
from fedaudit.federation.recording.extras import FEW_NUMBERS, describe
from fedaudit.federation.recording.updates import TRAIN
from fedaudit.questions.game import Flag
from fedaudit.questions.registry import QUESTIONS
from fedaudit.sources.recorded.passed import passed_models
from fedaudit.sources.recorded.run import RecordedRun

_PASSED = "passed-models-read"
_REPLIES_A_ROUND = 2
"""One to training, and one to an evaluation."""


def _bulk_from_the_site(run: RecordedRun) -> Iterator[str]:
    extras = run.site.recording.extras(run.site.index)
    numbers = sum(extra.messages * extra.largest for extra in extras.unlisted(()))
    usual = _REPLIES_A_ROUND * FEW_NUMBERS * (run.site.rounds + 1)
    if bulk := extras.bulk:
        yield (
            f"The server got more than a few numbers beside the site's model, which no attack has "
            f"read: {describe(bulk)}. Stop sending them, and record the run again."
        )
    elif numbers > usual and numbers >= len(run.site.dataset.train):
        yield (
            f"In many small messages the server got up to {numbers:,} numbers beside the site's "
            f"model, enough for one of each record: {describe(extras.unlisted(()))}. No attack has "
            "read them. Send metrics once a round, and record the run again."
        )
    elif any(update.further_arrays for update in run.site.updates):
        yield "The site sent arrays beside its model, which no attack has read."


def _unrecorded_messages(run: RecordedRun) -> Iterator[str]:
    recording = run.site.recording
    if not recording.extras(run.site.index).is_known:
        yield (
            "The recording is of an older format, and does not say what else the site sent, such "
            "as metrics or replies to an evaluation. Record the run again."
        )
    if lost := recording.manifest.lost_messages:
        yield f"The recorder failed to write {plural(lost, 'message')}. Record the run again."


def _few_numbers(run: RecordedRun) -> Iterator[str]:
    extras = run.site.recording.extras(run.site.index)
    if few := [extra for extra in extras.unlisted(()) if extra not in extras.bulk]:
        yield f"Beside its model the site sent these, which no attack or ε covers: {describe(few)}."


def _bulk_from_the_server(run: RecordedRun) -> Iterator[str]:
    if sent := run.site.recording.extras(None).items:
        is_personal = any((extra.task, extra.name) == (TRAIN, "model") for extra in sent)
        start = " Some sites trained from another model than the recorded one."
        yield (
            "The sites got more than the global model, and it may hold what another site sent: "
            f"{describe(sent)}. No attack has read it.{start if is_personal else ''}"
        )


def _unread_models(run: RecordedRun) -> Failures:
    passed = passed_models(run.site)
    tasks = Counter(own.task for own in passed)
    for to_sites in {own.to_sites for own in passed}:
        observer: Observer = "participant" if to_sites else "server"
        models = [own for own in passed if own.to_sites == to_sites]
        got = f"{'The other sites' if to_sites else 'The server'} got"
        got += f" {plural(len(models), 'model')} of this site outside the rounds"
        got += f" ({tasks.most_common(1)[0][0]})"
        is_crowded = len({own.round for own in models}) < len(models)
        if is_crowded or run.hides_updates or not all(own.model for own in models):
            message = f"{got}, and not all could be attacked. Record every update, or send fewer."
            yield Flag(_PASSED, message, observer=observer)
            continue
        for question in QUESTIONS.keys() - {"membership"}:
            message = f"{got}, on which only membership is tested. Stop passing them round."
            yield Flag(_PASSED, message, question, observer)


CHECKS = (
    Check(
        "nothing-else-sent",
        "unseen-leak",
        "The site sent no more than a few numbers beside its model.",
        before=on_recording(_bulk_from_the_site),
        observer="server",
        not_for=NOT_RECORDED,
    ),
    Check(
        "every-message-recorded",
        "unseen-leak",
        "The recording says what each of the site's messages held.",
        before=on_recording(_unrecorded_messages),
        observer="server",
        not_for=NOT_RECORDED,
    ),
    Check(
        "no-metrics-sent",
        "note",
        "The site sent no metrics.",
        before=on_recording(_few_numbers),
        observer="server",
        not_for=NOT_RECORDED,
    ),
    Check(
        "only-the-model-sent-out",
        "unseen-leak",
        "The server sent the sites nothing large beside the global model.",
        waiver="ledger",
        before=on_recording(_bulk_from_the_server),
        observer="participant",
        not_for=NOT_RECORDED,
    ),
    Check(
        _PASSED,
        "unseen-leak",
        "Every model of the site that was passed round has been attacked.",
        waiver="ledger",
        before=on_recording(_unread_models),
        observer="participant",
        not_for=NOT_RECORDED,
    ),
)
