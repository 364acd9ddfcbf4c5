"""Run the command line in real processes, forked from a server that has done the slow imports."""

import multiprocessing
import os
import tempfile
from dataclasses import dataclass
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

from tests.support.paths import free_port

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "tests.support.no_collector",
        "tests.support.interpreter",
        "unet3d.jobs.train.job",
        "unet3d.jobs.sample.job",
        "unet3d.jobs.evaluate.compare",
        "unet3d.jobs.export.job",
        "unet3d.jobs.anomaly",
        "torch._dynamo",
        "tests.support.faults",
        "tests.support.composed",
        "tests.support.warm",
    ]
)
SMOKE = ("experiment=smoke", "hardware=cpu", "hardware.preflight=false")
_UNPATCHED = dict(os.environ)


@dataclass
class Result:
    statuses: list
    output: str

    def require(self, status, *phrases):
        assert set(self.statuses) == {status}, self.output
        assert "Traceback" not in self.output or status == 1, self.output
        for phrase in phrases:
            assert phrase in self.output, self.output
        return self


def forked_process(target, *arguments):
    # The server keeps the environment that it starts in, which a test may have patched.
    with mock.patch.dict(os.environ, _UNPATCHED, clear=True):
        forkserver.ensure_running()
    return CONTEXT.Process(target=target, args=arguments)


def _child(arguments, environment, log, setup):
    from tests.support import faults
    from unet3d.cli.main import main

    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if "FAULT" in environment:
        faults.install(environment["FAULT"])
    if setup is not None:
        setup()
    raise SystemExit(main(arguments))


def command(*arguments, ranks=1, env=None, by_rank=None, absent=(), setup=None):
    """`by_rank` adds arguments for single ranks. `setup` must be importable."""
    shared = {"XDG_CACHE_HOME": os.environ["XDG_CACHE_HOME"], **(env or {})}
    if ranks > 1:
        shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with tempfile.NamedTemporaryFile() as log:
        processes = []
        for rank in sorted(set(range(ranks)) - set(absent)):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}
            words = [*map(str, arguments), *(by_rank or {}).get(rank, [])]
            process = forked_process(_child, words, shared | own, log.name, setup)
            process.start()
            processes.append(process)
        for process in processes:
            process.join(120)
        statuses = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
        return Result(statuses, Path(log.name).read_text(encoding="utf-8"))


def train(run, *overrides, fault=None, env=None, **options):
    env = {**(env or {}), **({"FAULT": fault} if fault else {})}
    return command("train", *SMOKE, f"run.dir={run}", *overrides, env=env, **options)
