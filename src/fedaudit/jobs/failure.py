"""The error for a run that the machine, not the input or a bug, brought to an end."""


class RunError(RuntimeError):
    """A worker died, or memory or disk ran out. Its text is for the user, with no traceback."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}. Finished jobs are kept, so the next run resumes."


LESS_MEMORY = "Use fewer --workers, a smaller model or batch, or a machine with more memory"
