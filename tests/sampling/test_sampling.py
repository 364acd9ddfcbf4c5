import json
import shutil

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from tests.support.forked import command
from unet3d import VolumePipeline
from unet3d.reports.montage import montage
from unet3d.structs import Volume


def read_all(folder):
    return np.stack(
        [np.asarray(nib.load(path).dataobj) for path in sorted(folder.glob("*.nii.gz"))]
    )


def test_the_model_folder_alone_gives_marked_int16_hu_with_true_geometry(smoke_run, tmp_path):
    model = shutil.copytree(smoke_run / "model", tmp_path / "copied")
    command("sample", model, "--count=2", "--out", tmp_path / "out").require(0, "phantoms")
    image = nib.load(tmp_path / "out" / "sample_0_0001.nii.gz")
    assert (image.shape, image.get_data_dtype()) == ((16, 12, 6), np.int16)
    np.testing.assert_allclose(
        np.multiply(image.shape, image.header.get_zooms()), (384, 256, 96), 1e-5
    )
    assert nib.aff2axcodes(image.affine) == ("R", "A", "S")
    assert image.header.get_xyzt_units()[0] == "mm"
    assert image.header["descrip"].item().startswith(b"SYNTHETIC unet3d seed=0 index=1")
    assert (image.get_fdata().min(), image.get_fdata().max()) == (-1000, 1000)
    assert Image.open(tmp_path / "out" / "montage_0.png").width > 400


@pytest.mark.parametrize("sampler", ["ddpm", "dpm++sde"])
def test_a_sample_depends_on_its_seed_and_index_only(smoke_run, tmp_path, sampler):
    def sample(name, *options, ranks=1):
        words = ("sample", smoke_run, "--count=3", f"--sampler={sampler}", "--device=cpu")
        command(*words, "--out", tmp_path / name, *options, ranks=ranks).require(0)
        return read_all(tmp_path / name)

    plain = sample("plain")
    np.testing.assert_array_equal(sample("ranks", ranks=2), plain)
    np.testing.assert_allclose(sample("batched", "--batch-size=2"), plain, atol=1)
    assert np.abs(sample("seeded", "--seed=1") - plain).mean() > 100
    assert np.abs(plain[0] - plain[1]).mean() > 100
    (volume,) = VolumePipeline.from_pretrained(smoke_run / "model").sample([2], sampler=sampler)
    np.testing.assert_array_equal(volume.voxels[0].T, plain[2])


def test_a_pipeline_survives_saving(smoke_run, tmp_path):
    pipeline = VolumePipeline.from_pretrained(smoke_run / "model")
    pipeline.save_pretrained(tmp_path)
    loaded = VolumePipeline.from_pretrained(tmp_path)
    assert loaded.geometry == pipeline.geometry
    assert {weight.data_ptr() % 64 for weight in loaded.unet.parameters()} == {0}
    np.testing.assert_array_equal(loaded(1)[0].voxels, pipeline.sample(1)[0].voxels)


def test_bad_requests_are_refused_and_nothing_is_overwritten(smoke_run, tmp_path):
    out = ("--out", tmp_path / "out")
    command("sample", tmp_path, *out).require(2, "holds no exported model")
    command("sample", smoke_run, *out, "--steps=1001").require(2, "Use 1 to 1000")
    command("sample", smoke_run, *out, "--count=0").require(2, "--count")
    assert not (tmp_path / "out").exists()
    command("sample", smoke_run, *out).require(0)
    command("sample", smoke_run, *out, "--steps=2").require(2, "another steps", "--overwrite")
    command("sample", smoke_run, *out, "--steps=2", "--overwrite").require(0)
    (tmp_path / "out" / "records" / "sample_0_0001.json").unlink()
    command("sample", smoke_run, *out, "--overwrite").require(2, "may be a real scan")
    command("sample", *out, ranks=2, by_rank={0: [str(smoke_run)], 1: ["gone"]}).require(
        2, "gone holds no"
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [({"format_version": 99}, "Upgrade unet3d"), ({"unet": ["os", "system"]}, "not describe")],
)
def test_a_foreign_model_index_is_refused(smoke_run, tmp_path, change, words):
    index = shutil.copytree(smoke_run / "model", tmp_path / "model") / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    command("sample", tmp_path, "--out", tmp_path / "out").require(2, words)


def test_cut_weights_are_named(smoke_run, tmp_path):
    (weights,) = shutil.copytree(smoke_run / "model", tmp_path / "model").rglob("*.safetensors")
    weights.write_bytes(weights.read_bytes()[:5000])
    command("sample", tmp_path, "--out", tmp_path / "out").require(2, "damaged or incomplete")


def test_the_montage_shows_the_patients_right_on_the_left_and_the_front_on_top():
    voxels = np.full((1, 8, 8, 8), -1000)
    voxels[0, :, 4:, 4:] = 1000  # Anterior and right.
    axial = np.array(montage([Volume(voxels, np.eye(4))], (-1000, 1000), size=64))[4:68, 4:68, 0]
    assert [axial[16, 16], axial[16, 48], axial[48, 16]] == [255, 0, 0]


def test_the_same_command_finishes_a_cut_job_on_any_number_of_ranks(smoke_run, tmp_path):
    words = ("sample", smoke_run, "--count=5", "--out", tmp_path)
    command(*words).require(0)
    whole, files = read_all(tmp_path), sorted(tmp_path.glob("*.nii.gz"))
    for lost in (files[1], files[4], tmp_path / "records" / "sample_0_0004.json"):
        lost.unlink()
    stamps = [files[index].stat().st_mtime_ns for index in (0, 2, 3)]
    command(*words, ranks=2).require(0, "3 were already done")
    np.testing.assert_array_equal(read_all(tmp_path), whole)
    assert [files[index].stat().st_mtime_ns for index in (0, 2, 3)] == stamps


def test_a_checkpoint_can_stand_in_for_the_export(smoke_run, tmp_path):
    def sample(checkpoint):
        out = tmp_path / checkpoint
        command("sample", smoke_run, "--count=1", "--checkpoint", checkpoint, "--out", out).require(
            0
        )
        return read_all(out)

    np.testing.assert_array_equal(sample("best"), sample("latest"))
    assert (sample("4") != read_all(tmp_path / "latest")).any()
    command("sample", smoke_run, "--checkpoint=5", "--out", tmp_path).require(2, "[4, 8, 10]")
