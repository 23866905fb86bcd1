"""A bar with the time remaining on a terminal, and a plain line now and then elsewhere."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from fedaudit.cli.output import say
from fedaudit.data.naming import plural
from fedaudit.jobs.runner import Progress

_SECONDS_BETWEEN_LINES = 15


@contextmanager
def terminal_progress(console: Console) -> Iterator[Progress]:
    progress = Bar(console) if console.is_interactive else Lines(console)
    try:
        yield progress
    finally:
        progress.end()


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


class Lines(Progress):
    def __init__(self, console: Console, clock: Callable[[], float] = time.monotonic) -> None:
        self._console = console
        self._clock = clock
        self._jobs = self._done = 0
        self._share = 0.0
        self._began = self._advanced = self._reported = clock()

    def begin(self, jobs: int, cached: int) -> None:
        self._jobs, self._done, self._share = jobs, 0, 0.0
        self._began = self._advanced = self._reported = self._clock()
        if jobs:
            found = f"; {cached:,} more found in the cache" if cached else ""
            say(self._console, f"Running {plural(jobs, 'job')}{found}.")
        elif cached:
            say(self._console, f"Nothing to train: {plural(cached, 'job')} found in the cache.")

    def advance(self, share: float) -> None:
        self._done += 1
        self._share = share
        self._advanced = self._clock()
        if self._done == self._jobs:
            took = duration(self._advanced - self._began)
            say(self._console, f"Finished {plural(self._jobs, 'job')} in {took}.")
        else:
            self._report()

    def _report(self) -> None:
        if self._advanced - self._reported >= _SECONDS_BETWEEN_LINES:
            self._reported = self._advanced
            say(self._console, self._status())

    def _status(self) -> str:
        now = self._clock()
        status = f"{self._done:,} of {plural(self._jobs, 'job')} in {duration(now - self._began)}"
        if not self._share:
            return status
        # The pace is that up to the last finished job, so the time counts down between jobs.
        left = self._began + (self._advanced - self._began) / self._share - now
        return f"{status}, about {duration(max(left, 1))} left"


class Bar(Lines):
    def __init__(self, console: Console, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(console, clock)
        columns = bars.BarColumn(), bars.TaskProgressColumn(), bars.RenderableColumn(self)
        self._bar = bars.Progress(*columns, console=console, transient=True, refresh_per_second=2)
        self._task = self._bar.add_task("", total=1)

    def begin(self, jobs: int, cached: int) -> None:
        super().begin(jobs, cached)
        if jobs:
            self._bar.reset(self._task)
            self._bar.start()

    def end(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def __rich__(self) -> Text:
        return Text(self._status())

    def _report(self) -> None:
        self._bar.update(self._task, completed=self._share)
