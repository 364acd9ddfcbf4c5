import tracemalloc

import numpy as np
import pytest
import torch
from scipy import ndimage

from tests.support.forked import train
from unet3d import VolumePipeline
from unet3d.data.preparation.cache import CachedCase
from unet3d.data.stream.augment import Augmentation
from unet3d.data.stream.examples import ExampleStream
from unet3d.diffusion import patches
from unet3d.diffusion.patches import positions, sliding_window

SHAPE, PATCH = (8, 24, 32), (4, 12, 16)


def ramps(tmp_path, shape):
    """A cached case whose three channels are each voxel's own coordinates."""
    whole = positions(torch.tensor([[[-1.0] * 3, [1.0] * 3]]), torch.empty(1, 1, *shape))[0].numpy()
    np.save(tmp_path / "case.npy", np.rint(whole * 32767).astype(np.int16))
    return CachedCase("case", "", str(tmp_path / "case.npy"), {}, [1, 1, 1], "")


def test_a_patch_is_told_where_it_lies_and_every_voxel_is_seen(tmp_path):
    stream = ExampleStream(
        [ramps(tmp_path, SHAPE)], Augmentation(0.5, tell_model=True), 0, patch=PATCH
    )
    batch = stream[range(200)]
    told = positions(batch.metadata["box"], batch.voxels)
    told[:, 2] *= (1 - 2 * batch.metadata["augmentation"][:, 0]).view(-1, 1, 1, 1)
    torch.testing.assert_close(told, batch.voxels, atol=1e-4, rtol=0)
    for edge, side in ((-1, 0), (1, 1)):
        assert ((batch.metadata["box"][:, side] == edge).float().mean(dim=0) > 0.1).all()


def test_a_zoomed_patch_lies_where_it_would_in_the_zoomed_volume(tmp_path):
    stream = ExampleStream(
        [ramps(tmp_path, (40, 40, 40))], Augmentation(0, 1, (1.25, 1.25)), 0, patch=(10,) * 3
    )
    batch, inner = stream[range(9)], (..., *[slice(1, -1)] * 3)
    told = positions(batch.metadata["box"], batch.voxels)
    torch.testing.assert_close(told[inner], 1.25 * batch.voxels[inner], atol=1e-3, rtol=0)


def test_only_the_patch_is_read(tmp_path):
    stream = ExampleStream([ramps(tmp_path, (64, 128, 128))], Augmentation(), 0, patch=PATCH)
    stream[range(1)]
    tracemalloc.start()
    stream[range(1)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "case.npy").stat().st_size / 20


def test_windows_of_any_size_cover_the_volume_and_blend_to_what_they_agree_on():
    for size in range(1, 30):
        for side in range(1, size + 1):
            volume = torch.rand(1, 2, 3, 1, size)
            torch.testing.assert_close(
                sliding_window(volume.__getitem__, volume, (2, 1, side), volume.shape[1]), volume
            )


def seam_ratio(volumes):
    """The mean step between neighbouring voxels at windows' borders, over that elsewhere.

    The mean volume is taken off first, or the anatomy's own edges would decide it.
    """
    residual, at_borders, elsewhere = volumes - volumes.mean(axis=0), [], []
    for axis in (1, 2):
        steps = np.abs(np.diff(residual, axis=1 + axis)).mean(axis=tuple({0, 1, 2, 3} - {1 + axis}))
        spans = patches.patch_spans(SHAPE[axis] // 2, PATCH[axis] // 2)  # In Haar blocks.
        edges = {2 * at for span in spans for at in (span.start, span.stop)}
        for at in range(4, SHAPE[axis] - 2, 2):  # The rim is air.
            (at_borders if at in edges else elsewhere).append(steps[at - 1])
    return np.mean(at_borders) / np.mean(elsewhere)


@pytest.mark.slow
def test_a_model_trained_on_patches_samples_one_body_without_seams(tmp_path, monkeypatch):
    sizes = (f"data.shape={list(SHAPE)}", f"data.patch={list(PATCH)}", "data.phantoms=12")
    options = (
        "experiment=demo",
        "train.steps=200",
        "train.preview_every=0",
        "train.validate_every=200",
    )
    train(tmp_path, *sizes, *options).require(0)
    pipeline = VolumePipeline.from_pretrained(tmp_path / "model")
    volumes = np.stack([each.voxels[0] for each in pipeline.sample(8, steps=8)]).astype(float)
    assert np.median(volumes[volumes > -500]) == pytest.approx(0, abs=100)
    for volume in volumes:
        parts = np.bincount(ndimage.label(volume > -500)[0].ravel())[1:]
        assert parts.max() > 0.98 * parts.sum()
        assert 0.5 < parts.max() / volume.size < 0.75
        assert volume[:, [0, 0, -1, -1], [0, -1, 0, -1]].mean() < -800
    blended = seam_ratio(volumes)
    monkeypatch.setattr(patches, "_OVERLAP", 0)
    abutting = seam_ratio(np.stack([each.voxels[0] for each in pipeline.sample(8, steps=8)]))
    print(f"steps at borders over elsewhere: {blended:.2f}, and {abutting:.2f} without overlap")
    assert blended < 1.05 < 1.1 < abutting
