"""A command on a machine, whose output can be read while it runs."""

import json
import os
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from . import sandbox

PATIENCE = 240


def wait_until(condition, what="a condition", timeout=PATIENCE, pause=0.2):
    """Returns the first true value of condition(). `what` may be a function, for a late text."""
    deadline = time.monotonic() + timeout
    while not (outcome := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited in vain for {what() if callable(what) else what}")
        time.sleep(pause)
    return outcome


def children(pid):
    return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


class Process:
    def __init__(self, words, title, depth=0, stdin=subprocess.PIPE):
        """`depth` is the count of processes that stand between this one and the command."""
        self.title, self._depth, self._seen = title, depth, 0
        handle, name = tempfile.mkstemp(dir=sandbox.folder(), suffix=".out")
        self._out, self._err = Path(name), Path(name).with_suffix(".err")
        with open(handle, "wb") as out, open(self._err, "wb") as err:
            self._popen = subprocess.Popen(words, stdin=stdin, stdout=out, stderr=err, bufsize=0)

    def __str__(self):
        return f"{self.title}\n{self.stdout[-6000:]}{self.stderr[-6000:]}"

    @property
    def stdout(self):
        return self._out.read_text(errors="surrogateescape")

    @property
    def stderr(self):
        return self._err.read_text(errors="surrogateescape")

    @property
    def output(self):
        return self.stdout + self.stderr

    @property
    def status(self):
        """None while it runs."""
        return self._popen.poll()

    def json(self):
        return json.loads(self.stdout)

    def type(self, text):
        self._popen.stdin.write(text.encode() if isinstance(text, str) else text)

    def signal(self, number):
        pid = self._popen.pid
        for _ in range(self._depth):
            (pid,) = children(pid)
        os.kill(pid, number)

    def resume(self):
        self._popen.send_signal(signal.SIGCONT)

    def expect(self, pattern, timeout=PATIENCE):
        """Waits for a regular expression in stdout, after the last one that was found."""

        def look():
            ended = self.status is not None
            match = re.compile(pattern).search(self.stdout, self._seen)
            assert match or not ended, f"no {pattern!r} came from {self}"
            return match

        match = wait_until(look, lambda: f"{pattern!r} from {self}", timeout, 0.05)
        self._seen = match.end()
        return match

    def answer(self, answers, timeout=PATIENCE):
        """Until the command ends, types a line whenever its output ends in a key of `answers`."""

        def attend():
            text = self.stdout
            for prompt, line in answers.items():
                if re.search(f"(?:{prompt})\\s*\\Z", text[self._seen :]):
                    self._seen = len(text)
                    self.type(line + "\n")
            return self.status is not None

        wait_until(attend, lambda: f"the end of {self}", timeout, 0.05)
        return self

    def finish(self, status=0, says="", timeout=PATIENCE):
        """Waits for the end, and checks the status, unless that is None, and the output."""
        if self._popen.stdin:
            self._popen.stdin.close()
        wait_until(lambda: self.status is not None, lambda: f"the end of {self}", timeout, 0.02)
        assert status in (None, self.status), f"status {self.status}, not {status}, from {self}"
        assert says in self.output, f"no {says!r} came from {self}"
        return self
