"""The command, run in this process."""

import shlex
from typing import NamedTuple

import pytest

from restride._cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


class Command:
    """Runs `restride` in this process, in an empty folder. An exception that escapes it fails the test."""

    def __init__(self, capsys):
        self._capsys = capsys

    def run(self, line):
        with pytest.raises(SystemExit) as ending:
            main(shlex.split(line))
        return Outcome(ending.value.code, *self._capsys.readouterr())

    def __call__(self, line):
        """Expects success, and returns what was printed."""
        status, out, err = self.run(line)
        assert (status, err) == (0, "")
        return out

    def refuses(self, line):
        """Expects one line of complaint, and returns it."""
        status, out, err = self.run(line)
        assert (status, out) == (1, "")
        assert err.startswith("restride: ")
        assert err.count("\n") == 1
        return err
