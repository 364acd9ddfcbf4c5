"""Faults in real `accelerate launch` jobs of two ranks."""

import re
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support import forked, runs
from tests.support.launched import TORCHRUN, Job, accelerate_launch
from tests.support.paths import CHECKOUT, free_port

ENDLESS = ("train.steps=1000000", "train.checkpoint_every=5")


def launch(run, *overrides, options=(), **settings):
    job = ("hardware.preflight=false", f"run.dir={run}", *overrides)
    return Job(accelerate_launch(*options), *job, warm=True, **settings)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def planted_case(output):
    return re.search(r"planted in (\S+)", output)[1]


def test_a_frozen_rank_is_named_with_default_settings(tmp_path):
    with Job(accelerate_launch(), f"run.dir={tmp_path}", *ENDLESS) as job:
        job.reach(tmp_path, 7)
        assert "Transport: gloo, tested" in job.output
        forked.train(tmp_path).require(2, "is in use by another job")
        frozen = job.rank(1)
        frozen.suspend()
        assert job.finish(seconds=60) != 0
        assert f"rank 1 (process {frozen.pid} on" in job.last_words
        assert "is frozen" in job.last_words
    (report,) = tmp_path.glob("stall-*.txt")
    _, first, second = report.read_text().split("=== Rank")
    for section in (first, second):
        assert "training/loop.py" in section
        assert "Host memory" in section
    assert runs.status(tmp_path)["exit_status"] == 3


def test_a_stalled_data_worker_is_reported_with_its_file(tmp_path):
    overrides = ("hardware.workers=1", "watchdog.timeout=8", *ENDLESS)
    with launch(tmp_path, *overrides, fault="sleep:1:9") as job:
        assert job.finish() != 0
        assert "rank 1" in job.last_words
        assert "phase 'fetch' of step 5" in job.last_words
        assert planted_case(job.output) in job.last_words
        assert "support/faults.py" in job.output  # The worker's own stack.


@pytest.mark.parametrize(
    ("fault", "overrides", "status", "words"),
    [
        ("exception:1:9", (), 1, r"Rank 1 failed in phase 'fetch' of step 5.*planted fault"),
        slow("out-of-memory:0:8", (), 6, r"Rank 0 ran out of memory(.|\n)*fits? .*GiB"),
        slow("kill:1:9", (), 1, r"Rank 1 \(process \d+\) died|rank +: 1 (.|\n)*SIGKILL"),
        ("kill:1:9", ("hardware.workers=1",), 1, r"A data worker of rank 1 died"),
    ],
    ids=["exception", "out of memory", "killed rank", "killed worker"],
)
def test_the_first_cause_is_the_last_thing_printed(tmp_path, fault, overrides, status, words):
    with launch(tmp_path, *ENDLESS, *overrides, fault=fault) as job:
        assert job.finish() != 0
        assert re.search(words, job.last_words)
        assert "Connection" not in job.output.replace("Connection to", "")
    assert runs.status(tmp_path)["exit_status"] == status


def test_persistent_divergence_on_one_rank_stops_with_the_good_checkpoint(tmp_path):
    overrides = (*ENDLESS, "train.max_skipped_steps=12", "train.keep_checkpoints=1")
    with launch(tmp_path, *overrides, fault="nan-from-now-on:1:12") as job:
        assert job.finish() != 0
        assert f"Step 7 skipped: non-finite loss with {planted_case(job.output)}." in job.output
        assert "Training diverged: the 12 steps up to step 18" in job.last_words
    assert runs.status(tmp_path)["exit_status"] == 4
    assert [path.name for path in runs.checkpoints(tmp_path)] == ["step-00000005"]


def test_sigterm_to_the_launcher_saves_the_last_step(tmp_path):
    with launch(tmp_path, "train.steps=1000000", "train.checkpoint_every=1000000") as job:
        job.reach(tmp_path, 3)
        job.launcher.send_signal(signal.SIGTERM)
        job.finish()
    assert runs.status(tmp_path)["state"] == "preempted"
    assert runs.checkpoints(tmp_path)[-1].name == f"step-{runs.last_step(tmp_path):08d}"


@pytest.mark.slow
def test_max_restarts_continues_in_the_same_folder_to_the_same_bits(tmp_path):
    overrides = ("train.checkpoint_every=3", "hardware.preflight=false")
    launcher, env = accelerate_launch("--max_restarts", 1), {"PYTHONPATH": str(CHECKOUT)}
    with Job(launcher, *overrides, fault="kill:0:14", cwd=tmp_path, env=env) as job:
        assert job.finish() == 0
        assert "Resuming from step 6" in job.output
    (run,) = (tmp_path / "runs").iterdir()
    forked.train(tmp_path / "whole", *overrides, ranks=2).require(0)
    assert runs.differences(run, tmp_path / "whole") == []


def node(port):
    rendezvous = ("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=drill")
    return (*TORCHRUN, "--nnodes=2", "--nproc-per-node=1", "--local-addr=127.0.0.1", *rendezvous)


@pytest.mark.slow
@pytest.mark.parametrize("caches", [slow("aa"), "ab"], ids=["shared cache", "a cache each"])
def test_two_nodes_train_as_two_local_ranks_do(tmp_path, caches):
    launcher, run = node(free_port()), tmp_path / "run"
    first, second = ((f"run.dir={run}", f"data.cache_dir={tmp_path / name}") for name in caches)
    with Job(launcher, *first, warm=True) as one, Job(launcher, *second, warm=True) as other:
        assert (one.finish(), other.finish()) == (0, 0)
    forked.train(tmp_path / "local", ranks=2).require(0)
    assert runs.differences(run, tmp_path / "local") == []


@pytest.mark.slow
def test_nodes_with_different_code_are_refused(tmp_path):
    for part in ("unet3d", "configs"):
        shutil.copytree(CHECKOUT / part, tmp_path / part)
    with (tmp_path / "unet3d" / "structs.py").open("a") as file:
        file.write("# edited\n")
    launcher, run = node(free_port()), f"run.dir={tmp_path / 'run'}"
    edited = [*map(str, launcher), "-m", "unet3d.train", "experiment=smoke", "hardware=cpu", run]
    with Job(launcher, run) as job, subprocess.Popen(edited, cwd=tmp_path) as other:
        assert job.finish() != 0
        assert other.wait(60) != 0
        assert re.search(r"unet3d version: .* on rank 0, .* on rank 1", job.last_words)


@pytest.mark.slow
def test_a_rank_that_holds_the_gil_is_named_with_default_deadlines(tmp_path):
    with launch(tmp_path, *ENDLESS, fault="hold-gil:1:21") as job:
        job.reach(tmp_path, 10)
        assert job.finish(seconds=60) != 0
        assert "rank 1" in job.last_words


@pytest.mark.slow
def test_ranks_save_and_leave_when_their_launcher_is_killed(tmp_path):
    with launch(tmp_path, "train.steps=1000000") as job:
        job.reach(tmp_path, 3)
        job.launcher.kill()
        job.finish()
    assert runs.checkpoints(tmp_path)[-1].name == f"step-{runs.last_step(tmp_path):08d}"


@pytest.mark.slow
def test_a_busy_machine_raises_no_false_alarm(tmp_path):
    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    try:
        with Job(accelerate_launch(), f"run.dir={tmp_path}", "train.steps=2000") as job:
            assert job.finish(seconds=1200) == 0
            assert "Watchdog" not in job.output
    finally:
        for hog in hogs:
            hog.kill()
    assert runs.last_step(tmp_path) == 2000
