"""The length of a proposed run. Costs are given here, and nothing is timed."""

import math
import random
import re
from dataclasses import replace

import pytest

from tests.audit.test_audit import NO_CARD, audit
from tests.support.forked import command
from unet3d.config.load import load_config
from unet3d.jobs.propose import sizing
from unet3d.jobs.propose.length import Costs, counted_costs, fit_length, most_steps
from unet3d.runtime.errors import InputError
from unet3d.training.loop import is_due

ENDLESS = 10**9, 10**7  # The most steps, and those of an epoch, of a huge cohort.


def simulate(config, train, costs, held_out):
    """Go through the loop's steps. Return the whole time, and that of validation and previews."""

    def due(every, step):
        return is_due(every, step, step == train.steps)

    monitoring, saves = 0.0, 0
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
        train = fit_length(config, costs, held_out, seconds, *ENDLESS)
        total, monitoring = simulate(config, train, costs, held_out)
        assert total == pytest.approx(seconds, rel=0.08)
        assert monitoring <= 0.205 * total
        assert train.warmup_steps <= train.steps / 10


def test_without_a_time_the_recipe_stands_unless_sampling_is_costly():
    config = load_config(["experiment=quick"])
    train = fit_length(config, counted_costs(config), 14, None, 1000, 25)
    assert train == replace(config.train, validate_every=125, checkpoint_every=125)
    patched = replace(config, data=replace(config.data, shape=[32, 128, 128], patch=[32, 32, 32]))
    train = fit_length(patched, costs := counted_costs(patched), 14, None, 1000, 400)
    total, monitoring = simulate(patched, train, costs, 14)
    assert (train.steps, train.validate_every > 0) == (config.train.steps, True)
    assert 0 < monitoring <= 0.2 * total


@pytest.mark.parametrize("scoring", [0.01, 50])
def test_a_run_that_may_copy_is_screened_eight_times_whatever_that_costs(scoring):
    config, costs = load_config(["experiment=quick"]), Costs(1, 0.1, 0.1, scoring)
    train = fit_length(config, costs, 2, 36_000, most_steps(4.5), 4.5)
    assert (train.steps, train.validate_every, train.quality_samples) == (900, 113, 8)


def test_too_little_time_is_refused_with_the_time_that_would_do():
    config, costs = load_config(["experiment=quick"]), Costs(20, 1, 1, start=15)
    with pytest.raises(InputError, match="Give --minutes 4 or more"):
        fit_length(config, costs, 4, 60, *ENDLESS)
    assert fit_length(config, costs, 4, 240, *ENDLESS).steps >= 10


@pytest.fixture
def scans(labelled, tmp_path):
    (tmp_path / "scans").symlink_to(labelled)
    return tmp_path / "scans"


def time_briefly():
    sizing._MOST_TIMED_SECONDS = 0.1


def test_minutes_are_timed_here_and_written_as_steps(scans, tmp_path):
    file = tmp_path / "mine.yaml"
    words = ("data.shape=[4,8,8]", "condition=mask", "--hours=0.5", "--write-config", file)
    page = ("--html", tmp_path / "audit.html")
    result = command("audit", scans, *words, *page, env=NO_CARD, setup=time_briefly)
    train = load_config([f"experiment={file}"]).train
    result.require(0, f"{train.steps:,} steps are 200 epochs", "as timed on this machine")
    assert 28 < train.minutes < 30


def test_a_budget_is_an_upper_limit_and_few_scans_get_a_small_warped_model(scans, tmp_path):
    file, card = tmp_path / "mine.yaml", ("--gpu=titan-rtx", "--gpus=2", "--hours=12")
    result = audit(scans, "data.shape=[8,32,32]", "--write-config", file, *card)
    result.require(0, "by the planner's estimate for 2 x titan-rtx", "will end early")
    config = load_config([f"experiment={file}"])
    train, augment = config.train, config.data.augment
    patients = int(re.search(r"epochs of (\d+) patients", result.output)[1])
    assert patients < len(list(scans.glob("imagesTr/*")))
    assert (train.epochs, train.steps * train.batch_size * 2) == (None, 200 * patients)
    assert 710 < train.minutes < 720
    assert math.ceil(train.steps / train.validate_every) >= 8
    assert max(config.model.block_out_channels) == 64
    assert (augment.affine_probability, augment.tell_model) == (0.5, True)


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
