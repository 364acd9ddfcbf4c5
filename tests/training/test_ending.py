"""A run ends when it copies, no longer gains or is out of time, and keeps its best checkpoint."""

import json

import pytest

from tests.support.forked import command, train
from tests.support.runs import checkpoints, last_step, metrics
from unet3d.runtime.upgrades import upgrade_progress
from unet3d.training.early_stopping import Clock, Ending, Reason
from unet3d.training.state import Progress

WATCHED = ("train.quality_samples=4", "train.validate_every=2", "train.preview_every=0")


def exported(run):
    index = json.loads((run / "model" / "model_index.json").read_text())
    return index["step"], index["copies"]


def ends_at(scores, losses=None, every=100):
    progress, ending = Progress(), Ending(True, Clock(None, 0))
    for score, loss in zip(scores, losses or [1] * len(scores), strict=True):
        progress.step += every
        progress.note_validation({"score": score, "distance": 0, "copying": 0, "val_loss": loss})
        if ending.by_validation(progress):
            return progress.step, progress.best_step
    return None


def test_a_run_ends_after_four_validations_without_a_gain():
    assert ends_at([2, 1, 0.99, 1.2, 0.98, 1.1, 0.1]) == (600, 500)


def test_a_run_goes_on_while_its_score_creeps_down_or_its_held_out_loss_falls():
    assert ends_at([2 - 0.02 * at for at in range(20)]) is None
    assert ends_at([2] * 20, [0.95**at for at in range(20)]) is None


def test_a_long_run_waits_for_a_gain_until_it_has_grown_by_half():
    assert ends_at([3 - 0.1 * at for at in range(20)] + [2] * 20)[0] == 3000


def test_an_old_checkpoint_keeps_its_best_score_and_says_whether_it_copied():
    old = {"step": 4, "best_step": 4, "best_by_score": True}
    sound, copying = (Progress(**upgrade_progress(old | {"best_loss": s})) for s in (0.4, 50.2))
    assert (sound.best_score, sound.copies, copying.copies) == (0.4, False, True)
    assert Ending(True, Clock(None, 0)).on_resuming(copying) == Reason.COPIES
    assert Ending(False, Clock(None, 0)).on_resuming(copying) is None


def copy_from_step_4():
    """Make the model's samples its training scans, as longer training would."""
    from unet3d.training.validation import Validator

    draw = Validator.samples

    def samples(self, cases, phase):
        if self.state.progress.step < 4:
            return draw(self, cases, phase)
        return [self.state.export.scale.denormalise(case.load()) for case in cases]

    Validator.samples = samples


@pytest.mark.parametrize(("condition", "ranks"), [("none", 2), ("mask", 1)])
def test_a_run_that_begins_to_copy_ends_and_its_model_is_the_one_before(tmp_path, condition, ranks):
    def by_heart():
        setup = copy_from_step_4 if condition == "none" else copy_training_scans_from_step_4
        return train(tmp_path, *WATCHED, f"condition={condition}", ranks=ranks, setup=setup)

    words = ("it has begun to copy", "Step 2 is the best", "Next: unet3d")
    by_heart().require(0, *words)
    assert (last_step(tmp_path), exported(tmp_path)) == (4, (2, False))
    if condition == "none":
        train(tmp_path, *WATCHED).require(0, *words)
        assert (last_step(tmp_path), exported(tmp_path)) == (4, (2, False))
        out = tmp_path / "out"
        command("sample", tmp_path, "--count=1", "--out", out).require(0, "that of step 2")
        for verb in ("sample", "export"):
            latest = (verb, tmp_path, "--checkpoint=latest", "--out", tmp_path / verb)
            command(*latest).require(2, "seen to copy", "--allow-copies")


def copy_training_scans_from_step_4():
    """As above, but a held-out patient's mask still gets a new scan."""
    from unet3d.training.validation import Validator

    draw = Validator.samples
    copy_from_step_4()
    copy = Validator.samples

    def samples(self, cases, phase):
        held_out = [case for case in cases if case in self.cases]
        return copy(self, cases[: len(cases) - len(held_out)], phase) + draw(self, held_out, phase)

    Validator.samples = samples


def test_the_clock_ends_a_run_with_a_validation_and_more_minutes_resume_it(tmp_path):
    spent = ("train.steps=5", "train.minutes=1e-9", "train.preview_every=0")
    for _ in range(2):
        train(tmp_path, *spent).require(0, "its minutes are used up", "Done at step 1.")
    assert "val_loss" in metrics(tmp_path)[-1]
    assert len(checkpoints(tmp_path)) == 1
    result = train(tmp_path, *spent, "train.minutes=10").require(0, "Done at step 5.")
    assert "early" not in result.output
