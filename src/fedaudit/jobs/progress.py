"""What a runner tells whoever is watching."""

from typing import Protocol


class Progress(Protocol):
    def begin(self, jobs: int, cached: int) -> None:
        """`jobs` are about to run, and `cached` more were found finished."""

    def advance(self, share: float) -> None:
        """A job has finished, and about this share of the work is now done."""

    def end(self) -> None:
        """Called after every `begin`, whether or not the jobs all finished."""


class Silent:
    def begin(self, jobs: int, cached: int) -> None:
        pass

    def advance(self, share: float) -> None:
        pass

    def end(self) -> None:
        pass
