"""The classifier, the scores that choose the best checkpoint, and the advice on going on."""

import json

import numpy as np
import pytest
from scipy import ndimage

from unet3d.evaluation.history import History
from unet3d.evaluation.metrics.classifier import two_sample_test
from unet3d.evaluation.metrics.descriptors import texture_features
from unet3d.evaluation.metrics.score import scores
from unet3d.evaluation.privacy.memorisation import Match, MemorisationCheck
from unet3d.evaluation.scans import RealScans, Scan
from unet3d.evaluation.scorecard import Scorecard
from unet3d.evaluation.verdicts import Verdict, with_advice
from unet3d.structs import Geometry

WINDOW = (-1000, 1000)


def textures(volumes):
    return np.stack([texture_features(volume, WINDOW) for volume in volumes]).astype(float)


def blurred(volumes):
    return ndimage.gaussian_filter(volumes, (0, 0, 0.6, 0.6))


def test_the_classifier_finds_blur_and_faint_noise_but_not_other_real_scans(phantoms):
    real, unseen, patients = textures(phantoms[:16]), phantoms[16:32], range(16)
    assert "cannot tell" in str(two_sample_test(real, textures(unseen), patients))
    for faulty in (blurred(unseen), unseen + np.random.default_rng(0).normal(0, 15, unseen.shape)):
        found = two_sample_test(real, textures(faulty), patients)
        assert found.accuracy.low > 0.7
        assert "tells the samples from real scans" in str(found)


def alike_by_patient(rng, count, offset=0.0):
    """Patches say far more about their patient than about their side."""
    return offset + rng.normal(size=(count, 1, 12)) + 0.3 * rng.normal(size=(count, 10, 12))


@pytest.mark.parametrize("counts", [(8, 8), (40, 16)])
def test_the_interval_holds_a_coin_toss_when_both_sides_are_alike(counts):
    rng = np.random.default_rng(0)
    found = [
        two_sample_test(*(alike_by_patient(rng, n) for n in counts), range(counts[0])).accuracy
        for _ in range(100)
    ]
    assert np.mean([each.low <= 0.5 <= each.high for each in found]) >= 0.92
    assert np.mean([each.value for each in found]) == pytest.approx(0.5, abs=0.04)


def test_a_patients_several_scans_count_once():
    rng = np.random.default_rng(1)
    real, synthetic = alike_by_patient(rng, 10), alike_by_patient(rng, 10)
    repeated = two_sample_test(real.repeat(4, axis=0), synthetic, np.arange(10).repeat(4))
    assert repeated == two_sample_test(real, synthetic, range(10))
    assert two_sample_test(real, synthetic, "aabbccddee") is None


@pytest.mark.parametrize("shape", [(1, 32, 48), (10, 1, 48), (3, 3, 3)])
def test_thin_and_flat_volumes_give_finite_features(phantoms, shape):
    cut = phantoms[0, : shape[0], : shape[1], : shape[2]]
    assert np.isfinite(textures([cut, 0 * cut])).all()


def test_the_scores_do_not_depend_on_the_number_of_samples():
    rng = np.random.default_rng(0)

    def drawn(count, offset=0.0, spread=1.0):
        return {key: rng.normal(offset, spread, (count, 20)) for key in ("texture", "layout")}

    real = drawn(64)
    few, many = ([scores(real, drawn(count, 0.5, 0.7)) for _ in range(60)] for count in (4, 64))
    for key in ("distance", "variety"):
        means = [np.mean([each[key] for each in found]) for found in (few, many)]
        assert means[0] == pytest.approx(means[1], abs=0.02)
    assert means[1] == pytest.approx(0.7, abs=0.03)


def test_new_scans_beat_blurred_and_collapsed_ones_and_copies_come_last(phantoms):
    training = [Scan.held(str(at), volume) for at, volume in enumerate(phantoms[:12])]
    scorecard = Scorecard(RealScans(Geometry((10, 32, 48), (1, 1, 1), WINDOW), training), 6)
    new = phantoms[20:26]
    sets = (new, blurred(new), new[:1].repeat(6, axis=0), phantoms[:6, :, :, ::-1].copy())
    fresh, blurry, collapsed, copied = (
        scorecard([Scan.held("", each) for each in volumes], [], lambda: None) for volumes in sets
    )
    assert fresh["score"] < min(blurry["score"], collapsed["score"])
    assert (collapsed["variety"], copied["copies"]) == (0, 1)
    assert copied["distance"] < blurry["distance"]
    assert copied["score"] > max(blurry["score"], collapsed["score"])


def test_one_flag_that_chance_explains_does_not_move_the_score(phantoms, monkeypatch):
    training = [Scan.held(str(at), volume) for at, volume in enumerate(phantoms[:4])]
    scorecard = Scorecard(RealScans(Geometry((10, 32, 48), (1, 1, 1), WINDOW), training), 4)
    samples = [Scan.held(str(at), each) for at, each in enumerate(phantoms[20:24])]

    def score(flagged, is_sure=False):
        def match(_, scan):
            is_flagged = int(scan.name) < flagged
            return Match(scan.name, "", 0.9, 0.7, is_flagged, is_flagged and is_sure)

        monkeypatch.setattr(MemorisationCheck, "match", match)
        return scorecard(samples, [], lambda: None)["score"]

    assert score(0) == score(1) < score(2) < score(1, is_sure=True)


@pytest.mark.parametrize(
    ("distances", "copies", "code", "words"),
    [
        ([2, 1, 0.5, 0.3], [0, 0, 0, 0], "go-on", "0.50 at step 3 to 0.30 at step 4"),
        ([2, 0.3, 0.29, 0.31], [0, 0, 0.1, 0], "stop-no-gain", "Step 3 is the best"),
        ([2, 0.5, 0.1, 0], [0, 0.1, 0.5, 1], "stop-copying", "by step 3, and 100%"),
        ([1, 0], [0.5, 1], "stop-copying", "every validation"),
    ],
)
def test_the_advice_follows_from_the_curves(tmp_path, distances, copies, code, words):
    points = [
        {
            "step": step,
            "copies": share,
            "distance": distance,
            "score": distance + 100 * share * (share > 0.25),
        }
        for step, (distance, share) in enumerate(zip(distances, copies, strict=True), 1)
    ]
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, points)))
    verdict = History.read(tmp_path).verdict()
    assert verdict.code == code
    assert words in verdict.text


@pytest.mark.parametrize(
    ("found", "advice", "kept"),
    [("undertrained", "stop-no-gain", "stop-no-gain"), ("overfitting", "go-on", "overfitting")],
)
def test_the_report_never_says_both_to_stop_and_to_go_on(found, advice, kept):
    assert with_advice([Verdict(found, "")], Verdict(advice, "")) == [Verdict(kept, "")]
