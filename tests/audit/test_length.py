"""The length of a proposed run. Costs are given here, and nothing is timed."""

import random
from dataclasses import replace

import pytest

from tests.audit.test_audit import NO_CARD, audit
from tests.support.forked import command
from unet3d.checks.audit.length import Costs, counted_costs, fit_length
from unet3d.config.load import load_config
from unet3d.jobs import proposal
from unet3d.runtime.errors import InputError
from unet3d.training.loop import Intervals


def simulate(config, train, costs, held_out):
    """Go through the loop's steps. Return the whole time, and that of validation and previews."""
    due, monitoring, saves = Intervals(train.steps, 0, 0, 0, False).is_due, 0.0, 0
    for step in range(1, train.steps + 1):
        passes = 2 if config.keeps_guide and step > train.steps // 2 else 1
        sample = passes * train.preview_steps * costs.sampling_step
        if due(train.validate_every, step):
            monitoring += min(held_out, train.validation_cases) * costs.validation_case
            monitoring += train.quality_samples * (sample + costs.scoring)
        if due(train.preview_every, step):
            monitoring += train.preview_count * sample
        saves += due(train.checkpoint_every, step)
    if train.validate_every and train.quality_samples:
        monitoring += costs.scoring_setup
    others = costs.start + train.steps * costs.step + saves * costs.checkpoint
    return monitoring + others, monitoring


@pytest.mark.parametrize("experiment", ["quick", "full", "translate"])
def test_a_run_fills_its_time_and_monitoring_takes_a_fifth_at_most(experiment):
    config, rng = load_config([f"experiment={experiment}"]), random.Random(0)
    for _ in range(60):
        step, held_out = 10 ** rng.uniform(-1, 1), rng.randrange(40)
        costs = Costs(step, *(step * 10 ** rng.uniform(-2, 0.5) for _ in range(5)), start=15)
        seconds = 15 + step * 10 ** rng.uniform(2, 3.7)
        train = fit_length(config, costs, held_out, seconds)
        total, monitoring = simulate(config, train, costs, held_out)
        assert total == pytest.approx(seconds, rel=0.08)
        assert monitoring <= 0.205 * total
        assert train.warmup_steps <= train.steps / 10


def test_without_a_time_the_recipe_stands_unless_sampling_is_costly():
    config = load_config(["experiment=quick"])
    assert fit_length(config, counted_costs(config), 14, None) == config.train
    patched = replace(config, data=replace(config.data, shape=[32, 128, 128], patch=[32, 32, 32]))
    train = fit_length(patched, costs := counted_costs(patched), 14, None)
    total, monitoring = simulate(patched, train, costs, 14)
    assert (train.steps, train.validate_every > 0) == (config.train.steps, True)
    assert 0 < monitoring <= 0.2 * total


def test_too_little_time_is_refused_with_the_time_that_would_do():
    config, costs = load_config(["experiment=quick"]), Costs(20, 1, 1, start=15)
    with pytest.raises(InputError, match="Give --minutes 4 or more"):
        fit_length(config, costs, 4, 60)
    assert fit_length(config, costs, 4, 240).steps >= 10


@pytest.fixture
def scans(labelled, tmp_path):
    (tmp_path / "scans").symlink_to(labelled)
    return tmp_path / "scans"


def time_briefly():
    proposal._MOST_TIMED_SECONDS = 0.1


def test_minutes_are_timed_here_and_written_as_steps(scans, tmp_path):
    file = tmp_path / "mine.yaml"
    words = ("data.shape=[4,8,8]", "condition=mask", "--hours=0.5", "--write-config", file)
    page = ("--html", tmp_path / "audit.html")
    result = command("audit", scans, *words, *page, env=NO_CARD, setup=time_briefly)
    steps = load_config([f"experiment={file}"]).train.steps
    result.require(0, f"{steps:,} steps fill 30 minutes", "as timed on this machine")


def test_another_cards_time_is_the_planners(scans, tmp_path):
    def steps(*words):
        file = tmp_path / f"{len(list(tmp_path.iterdir()))}.yaml"
        result = audit(scans, "data.shape=[4,4,4]", "--write-config", file, *words)
        result.require(0, "by the planner's estimate for 2 x titan-rtx")
        return load_config([f"experiment={file}"]).train.steps

    card = ("--gpu=titan-rtx", "--gpus=2")
    assert steps(*card, "--hours=2") / steps(*card, "--minutes=60") == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (("--minutes=5",), "--write-config FILE"),
        (("--minutes=0", "--write-config=a.yaml"), "above 0"),
        (("--minutes=5", "--hours=1"), "not allowed with"),
        (("--minutes=5", "--memory=24GB", "--write-config=a.yaml"), "Name it with --gpu"),
        (("--gpu=voodoo",), "is not known"),
    ],
)
def test_a_time_that_cannot_be_used_is_refused(scans, tmp_path, monkeypatch, words, phrase):
    monkeypatch.chdir(tmp_path)
    audit(scans, *words).require(2, phrase)
