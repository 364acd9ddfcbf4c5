"""The test behind `distinguishable`: its rate of false alarms, and what it finds."""

import numpy as np
import pytest

from unet3d.evaluation.metrics.descriptors import describe, stack
from unet3d.evaluation.metrics.difference import FALSE_ALARMS, differences, plain_aspects
from unet3d.structs import Geometry

GEOMETRY = Geometry((10, 32, 48), (9.6, 8.0, 8.0), (-1000, 1000))


def false_alarms(aspects, real_count, count, trials):
    """Count the random splits of one cohort that are told apart."""
    rng, total = np.random.default_rng(0), len(next(iter(aspects.values())))
    splits = (rng.permutation(total)[:count] for _ in range(trials))
    tests = ([({name: rows[at] for name, rows in aspects.items()}, real_count)] for at in splits)
    return sum(bool(differences(each)) for each in tests)


@pytest.mark.parametrize("trials", [120, pytest.param(4000, marks=pytest.mark.slow)])
def test_one_cohorts_halves_differ_no_more_often_than_is_stated(trials):
    """Ten skewed aspects. Each alone at the stated rate would give ten times as many alarms."""
    rng = np.random.default_rng(1)
    aspects = {str(number): rng.lognormal(size=(500, 2)) for number in range(10)}
    expected = FALSE_ALARMS * trials
    assert false_alarms(aspects, 8, 19, trials) <= expected + 3 * expected**0.5


def test_unseen_scans_pass_and_faint_noise_is_named(phantoms):
    def described(volumes):
        return stack(describe(each.clip(*GEOMETRY.window), GEOMETRY) for each in volumes)

    real, unseen = described(phantoms[:12]), phantoms[12:24]
    noisy = unseen + np.random.default_rng(0).normal(0, 15, unseen.shape)
    assert differences([(plain_aspects(real, described(unseen)), 12)]) == []
    found = differences([(plain_aspects(real, described(noisy)), 12)])
    assert "fine texture" in found
    assert "coarse anatomy" not in found


def test_aspects_that_are_empty_or_constant_say_nothing():
    assert differences([({"none": np.empty((16, 0)), "flat": np.ones((16, 3))}, 8)]) == []
