import io
from types import SimpleNamespace

import pytest
from rich.console import Console

from fedaudit.cli.progress import Bar, Lines, duration, terminal_progress


def test_a_log_gets_few_plain_lines_with_the_time_left():
    log, clock = io.StringIO(), SimpleNamespace(now=0)
    progress = Lines(Console(file=log), lambda: clock.now)
    progress.begin(4, cached=2)
    for clock.now, share in (1, 0.01), (30, 0.25), (31, 0.9), (40, 1.0):
        progress.advance(share)
    assert log.getvalue().splitlines() == [
        "Running 4 jobs; 2 more found in the cache.",
        "2 of 4 jobs in 30 s, about 1 min 30 s left",
        "Finished 4 jobs in 40 s.",
    ]


def test_a_terminal_gets_a_bar_that_counts_down_between_jobs():
    screen, clock = io.StringIO(), SimpleNamespace(now=0)
    console = Console(file=screen, force_terminal=True, force_interactive=True, _environ={})
    progress = Bar(console, lambda: clock.now)
    progress.begin(4, cached=0)
    clock.now = 10
    progress.advance(0.25)
    clock.now = 15
    progress.end()
    assert all(part in screen.getvalue() for part in ("━", "25%", "about 25 s left"))


@pytest.mark.parametrize("is_terminal", [True, False])
def test_ctrl_c_gives_a_terminal_its_cursor_back_and_a_log_gets_no_escapes(is_terminal):
    screen = io.StringIO()
    console = Console(file=screen, force_terminal=is_terminal, _environ={})

    def interrupted():
        with terminal_progress(console) as progress:
            progress.begin(2, cached=0)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert ("\x1b[?25h" in screen.getvalue()) == ("\x1b" in screen.getvalue()) == is_terminal


@pytest.mark.parametrize(
    ("seconds", "text"), [(0.2, "0 s"), (59.6, "1 min 0 s"), (9000, "2 h 30 min")]
)
def test_durations(seconds, text):
    assert duration(seconds) == text
