"""However a library says that memory ran out, the user gets a message and no traceback."""

import errno

import numpy as np
import pyarrow
import pytest
import torch

from fedaudit.cli import check
from fedaudit.cli.run import DEMO_SPEC
from fedaudit.support.errors import InputError
from tests.helpers import command


def raising(error):
    raise error


def blamed_on_the_user():
    try:
        bytearray(2**60)
    except MemoryError:
        raise InputError.at("model.name", "calling build failed", "Mend net.py") from None


@pytest.mark.parametrize(
    "fail",
    [
        lambda: np.empty(2**58),
        lambda: torch.empty(2**58),
        lambda: pyarrow.allocate_buffer(2**60),
        lambda: raising(OSError(errno.ENOMEM, "mmap")),
        lambda: raising(ImportError("libtorch.so: failed to map segment from shared object")),
        blamed_on_the_user,
    ],
)
def test_a_command_says_that_memory_ran_out(capsys, monkeypatch, fail):
    monkeypatch.setattr(check, "check_spec", lambda *_: fail())
    status, _, errors = command(capsys, "check", DEMO_SPEC)
    assert (status, "ran out of memory. Use fewer --workers" in errors) == (1, True)


def test_a_bug_is_not_taken_for_it(capsys, monkeypatch):
    monkeypatch.setattr(check, "check_spec", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        command(capsys, "check", DEMO_SPEC)
