import numpy as np
import torch
from monai.transforms import Zoom

from tests.support.forked import train
from unet3d import VolumePipeline
from unet3d.data.stream.augment import Augmentation, _zoomed
from unet3d.structs import AFFINE, AUGMENTATION


def test_a_warp_moves_the_labels_with_the_scan_and_says_so_in_the_vector():
    labels = torch.zeros(1, 16, 28, 24, dtype=torch.uint8)
    labels[:, 3:9, 4:14, 12:20] = 1
    rng, moved = np.random.default_rng(0), 0
    for _ in range(40):
        transform = Augmentation(affine_probability=0.5).draw(rng)
        scan, mask, vector = (
            transform(labels.float()),
            transform.of_mask(labels),
            transform.vector(),
        )
        assert ((scan > 0.5) != mask).sum() < 0.15 * labels.sum()
        assert len(vector) == len(AUGMENTATION + AFFINE)
        assert bool(vector.any()) != torch.equal(scan, labels.float())
        moved += not torch.equal(mask, labels)
    assert 12 <= moved <= 28


def test_the_zoom_equals_monais_bit_for_bit():
    rng = np.random.default_rng(0)
    for _ in range(40):
        factor, shape = rng.uniform(0.5, 2), rng.integers(2, 15, 3)
        volume = torch.from_numpy(rng.integers(0, 200, (2, *shape))).float()
        for mode, values in [
            ("nearest-exact", volume),
            ("bilinear", volume[0]),
            ("linear", volume[0, 0]),
        ]:
            expected = Zoom(factor, mode=mode, padding_mode="edge")(values).as_tensor()
            assert torch.equal(_zoomed(values, factor, mode), expected)


def test_a_warping_run_starts_from_a_plain_one_and_samples(smoke_run, tmp_path):
    keys = ("data.augment.affine_probability=0.5", f"train.init_from={smoke_run}", "train.steps=2")
    train(tmp_path, *keys, "data.augment.tell_model=false").require(2, "tell_model=true")
    train(tmp_path, *keys, "condition=joint").require(0)
    pipeline = VolumePipeline.from_pretrained(tmp_path)
    assert pipeline.denoiser.channels().vector == [*AUGMENTATION, *AFFINE]
    assert pipeline()[0].labels is not None
