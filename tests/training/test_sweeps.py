import json
import os
import signal

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.forked import SMOKE, command, train
from tests.support.launched import Job, accelerate_launch
from tests.support.runs import differences, metrics, status
from unet3d.config.sweeps import sweep_jobs
from unet3d.data.stream.examples import ExampleStream
from unet3d.runtime.errors import InputError

BRIEF = ("train.steps=4", "train.checkpoint_every=2", "train.preview_every=0")
SWEEP = ("--multirun", "train.lr=1e-3,4e-3", "seed=0,1", *BRIEF)
NAMES = [f"seed={seed},train.lr={lr}" for lr in (0.001, 0.004) for seed in (0, 1)]


def kill_the_sweep_in_its_third_job():
    healthy, sweep = ExampleStream.__getitem__, os.getpid()

    def fetch(stream, positions):
        folder = os.environ["THIRD"]
        if os.path.exists(f"{folder}/checkpoints/step-00000002"):  # noqa: PTH110
            os.kill(sweep, signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)
        return healthy(stream, positions)

    ExampleStream.__getitem__ = fetch


@pytest.mark.slow
def test_a_sweep_that_is_killed_in_its_third_job_ends_with_the_same_weights(tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train(whole, *SWEEP).require(0, "Job 4 of 4", "unet3d evaluate")
    assert sorted(each.name for each in whole.iterdir()) == sorted(NAMES)
    assert len({(whole / name / "split.json").read_text() for name in NAMES}) == 1
    assert differences(whole / NAMES[0], whole / NAMES[1])
    third = {"THIRD": str(broken / NAMES[2])}
    train(broken, *SWEEP, env=third, setup=kill_the_sweep_in_its_third_job).require(-signal.SIGKILL)
    assert not (broken / NAMES[3]).exists()
    assert not (broken / NAMES[2] / "checkpoints" / "step-00000004").exists()
    train(broken, *SWEEP).require(0)
    assert [differences(whole / name, broken / name) for name in NAMES] == [[]] * 4


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_failed_job_does_not_end_the_rest(tmp_path, ranks):
    result = train(tmp_path, "-m", "data.crop=liver,null", *BRIEF, ranks=ranks)
    result.require(2, "data.crop=liver", "resumes it")
    assert status(tmp_path / "data.crop=null")["state"] == "done"


@pytest.mark.slow
def test_a_sweep_runs_under_accelerate_launch(tmp_path):
    with Job(accelerate_launch(), "--multirun", "seed=0,1", *BRIEF, f"run.dir={tmp_path}") as job:
        assert job.finish() == 0
        assert job.output.count("2 x cpu") == 2
    assert [status(tmp_path / f"seed={seed}")["state"] for seed in (0, 1)] == ["done"] * 2


def test_hydras_grammar_is_expanded_and_a_mistake_in_any_job_comes_first(tmp_path):
    jobs = sweep_jobs(["seed=range(2)", "data.shape=[8,16,16],[8,32,32]", "run.dir=a,b"], None)
    assert [(job.config.seed, job.config.data.shape[1]) for job in jobs] == [
        (seed, size) for seed in (0, 1) for size in (16, 32)
    ]
    assert {job.config.run.dir for job in jobs} == {"a,b"}
    names = [job.name for job in sweep_jobs(["data.cache_dir=../x,/x"], None)]
    assert len(set(names)) == 2
    assert not any("/" in name for name in names)
    with pytest.raises(InputError, match=r"train\.lr"):
        sweep_jobs(["train.lr=1e-3,-1"], None)
    command("train", *SMOKE, "seed=0,1", f"run.dir={tmp_path}").require(2, "--multirun")


def test_raising_the_steps_is_announced_and_one_schedule_can_be_extended(tmp_path):
    cosine, wsd = tmp_path / "cosine", tmp_path / "wsd"
    train(cosine, "train.preview_every=0").require(0)
    train(cosine, "train.preview_every=0", "train.steps=20").require(0, "learning rate", "wsd")
    train(wsd, "train.preview_every=0", "train.lr_schedule=wsd", "train.steps=20").require(0)
    rates = [line["lr"] for line in metrics(wsd) if "lr" in line]
    assert rates.count(1e-3) >= 0.7 * len(rates)
    assert rates[-1] < 1e-3 / 2


def test_tensorboard_gets_the_settings_and_each_figure(tmp_path):
    train(tmp_path, *BRIEF, "train.quality_samples=4").require(0)
    events = EventAccumulator(str(next(tmp_path.rglob("events.*")).parent)).Reload()
    assert {"val_error", "distance", "variety"} <= set(events.Tags()["scalars"])
    settings = b"".join(events.PluginTagToContent("hparams").values())
    assert b"train.lr" in settings
    assert str(tmp_path).encode() not in settings
    assert json.loads((tmp_path / "model" / "model_index.json").read_text())["step"] == 4


def test_a_part_of_a_sweep_finds_its_own_job(tmp_path):
    def jobs(seeds):
        return sweep_jobs([*SMOKE, f"seed={seeds}", f"run.dir={tmp_path}"], None)

    assert [job.name for job in jobs("1")] == ["job"]
    whole = jobs("0,1")
    for job in whole:
        (tmp_path / job.name).mkdir()
        (tmp_path / job.name / "config.yaml").touch()
    assert jobs("1") == whole[1:]
    assert [(job.name, job.config.data.split_seed) for job in jobs("2")] == [("seed=2", 0)]
