"""A real launcher whose ranks are forks of itself, so that none of them imports torch again."""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.forked import forked_process


class _AsPopen:
    """What the tests and torch's launcher ask of a `subprocess.Popen`."""

    stdout = stderr = None

    def __init__(self, process):
        process.start()
        self._process, self.pid = process, process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("a forked process", timeout)
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        self._process.kill()


def _run_python(words, environment):
    """As `python WORDS` would in a session of its own. `words` begins with the interpreter."""
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    words = [word for word in words[1:] if word != "-u"]
    if words[0] == "-m":
        sys.argv = words[1:]
        sys.modules.pop(words[1], None)  # Or runpy warns that it is already imported.
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")


def _rank(words, environment):
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)  # The launcher's handlers would not survive an exec.
    _run_python(words, environment)


def _fork_rank(_handler, words, environment):
    return _AsPopen(multiprocessing.Process(target=_rank, args=(words, environment)))


def _launcher(words, environment, folder, log):
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    # A fork keeps its parent's /proc/PID/environ, so the mark goes into its name.
    Path("/proc/self/comm").write_text(environment["JOB_MARK"])
    multiprocessing.set_start_method("fork", force=True)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.chdir(folder)
    SubprocessHandler._popen = _fork_rank
    _run_python(words, environment)


def start_launcher(words, environment, folder, log):
    return _AsPopen(forked_process(_launcher, words, environment, folder, log))
