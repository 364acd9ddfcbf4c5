"""Real `accelerate launch` and `torchrun` jobs, on loopback."""

import os
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import suppress

import psutil

from tests.support.paths import CHECKOUT, free_port
from tests.support.runs import last_step
from tests.support.warm_launcher import start_launcher

ACCELERATE = (sys.executable, "-m", "accelerate.commands.accelerate_cli", "launch")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")


def wait_until(condition, seconds=150):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return found


def accelerate_launch(*options):
    """Two ranks. Without a GPU, `--multi_gpu` is the flag that starts them."""
    port = ("--main_process_port", free_port())
    return (*ACCELERATE, "--multi_gpu", "--num_processes", 2, *port, *options)


class Job:
    """A launcher and all that it starts, found through a mark in their environment or name.

    With `warm`, the launcher and its ranks are forked with their imports done.
    """

    def __init__(self, launcher, *overrides, fault=None, env=None, cwd=CHECKOUT, warm=False):
        self._mark = uuid.uuid4().hex[:10]
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 - closed by __exit__
        script = ("-m", "tests.support.faults") if fault else (CHECKOUT / "train.py",)
        environment = {**os.environ, "JOB_MARK": self._mark, "FAULT": fault or "", **(env or {})}
        words = [*map(str, (*launcher, *script, "experiment=smoke", "hardware=cpu", *overrides))]
        if warm:
            self.launcher = start_launcher(words, environment, cwd, self._log.name)
            return
        self.launcher = subprocess.Popen(
            words,
            env=environment,
            cwd=cwd,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind is not None:
            print(self.output)
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        self.launcher.wait()
        self._log.close()

    @property
    def output(self):
        return os.pread(self._log.fileno(), 1 << 26, 0).decode(errors="replace")

    @property
    def last_words(self):
        """The end of the launcher's closing summary."""
        return self.output.rpartition("Root Cause")[2]

    def processes(self):
        return [
            each
            for each in psutil.process_iter(["environ", "name", "status"])
            if self._mark in ((each.info["environ"] or {}).get("JOB_MARK"), each.info["name"])
            and each.info["status"] != psutil.STATUS_ZOMBIE
        ]

    def rank(self, rank):
        for child in psutil.Process(self.launcher.pid).children():
            with suppress(psutil.Error):
                if child.environ().get("RANK") == str(rank):
                    return child
        return None

    def reach(self, run, step):
        wait_until(lambda: last_step(run) >= step or self.launcher.poll() is not None)
        assert self.launcher.poll() is None, "the job ended early"

    def finish(self, seconds=180):
        """Return the launcher's status, once it and everything that it started have ended."""
        status = self.launcher.wait(seconds)
        wait_until(lambda: not self.processes(), seconds=10)
        return status
