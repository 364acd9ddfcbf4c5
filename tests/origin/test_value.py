import json
import random
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest

from tests.support import scans
from unet3d import DicomWriter, Origin, Sample, Vocabulary, VolumePipeline
from unet3d.config.load import load_config
from unet3d.data.formats.volumes import read_origin, read_volume
from unet3d.jobs.convert import convert

PATIENT, SYNTHETIC = Origin(), Origin("synthetic")
RELEASED = Path(__file__).parents[1] / "released"


@pytest.mark.parametrize(
    ("images", "masks", "expected"),
    [
        ([], [], SYNTHETIC),
        ([SYNTHETIC], [SYNTHETIC], SYNTHETIC),
        ([SYNTHETIC, PATIENT], [], Origin("derived")),
        ([Origin("derived")], [], Origin("derived")),
        ([], [PATIENT], Origin("synthetic", True)),
        ([], [Origin("derived")], Origin("synthetic", True)),
        ([], [Origin("synthetic", True)], Origin("synthetic", True)),
        ([Origin("synthetic", True)], [], Origin("synthetic", True)),
    ],
)
def test_the_rule(images, masks, expected):
    assert Origin.generated(images, masks) == expected
    assert expected.may_be_shown == (expected == SYNTHETIC)


@pytest.mark.parametrize("voxels", ["synthetic", "derived"])
@pytest.mark.parametrize("follows", [True, False])
def test_a_mark_reads_back_and_a_cut_one_is_never_freer(voxels, follows):
    origin = Origin(voxels, follows, "0123abcd").as_sample(12345, 999_999_999, "from scans")
    assert Origin.from_mark(origin.mark[:79]) == origin
    for length in range(len(origin.mark)):
        assert Origin.from_mark(origin.mark[:length]).may_be_shown <= origin.may_be_shown


@pytest.mark.parametrize("text", ["", "Doe^Jane", "SYNTHETIC", "SYNTHETIC unet3d phantom seed=0"])
def test_what_is_unknown_is_a_patients_and_its_text_is_not_passed_on(text):
    assert Origin.from_mark(text) == PATIENT
    assert Origin.from_mark(text).mark == ""


@pytest.mark.parametrize("release", ["0.1.0", "5dcc57a"])
def test_a_released_sample_is_shown_only_if_its_record_clears_it(release, tmp_path):
    free = shutil.copytree(RELEASED / release / "latent" / "generated", tmp_path / "free")
    (sample,) = free.glob("*.nii.gz")
    (masked,) = (RELEASED / release / "patches" / "generated").glob("*.nii.gz")
    assert read_origin(sample).may_be_shown
    assert read_origin(free / "labels" / sample.name).may_be_shown
    assert (read_origin(masked).voxels, read_origin(masked).follows_patient) == ("synthetic", True)
    shutil.rmtree(free / "records")
    assert read_origin(sample).is_sample
    origin = read_origin(sample)
    assert not origin.may_be_shown
    assert Origin.generated([Origin.from_mark(origin.mark)], []).voxels == "derived"


def test_a_variation_that_the_first_release_called_synthetic_is_derived(tmp_path):
    folder = shutil.copytree(RELEASED / "0.1.0" / "latent" / "generated", tmp_path / "varied")
    (path,) = folder.glob("records/*.json")
    record = json.loads(path.read_text())
    record["request"]["scan"] = {"name": "patient.nii.gz", "sha256": "0"}
    path.write_text(json.dumps(record))
    assert read_origin(next(folder.glob("*.nii.gz"))).voxels == "derived"


@dataclass(frozen=True)
class Tracked:
    """A volume on disk, and what the test itself knows of its past."""

    path: Path
    labels: Path | None
    has_patients_voxels: bool
    has_patients_contours: bool


class Chain:
    """Each step takes a volume and an empty folder, and puts the next volume there."""

    def __init__(self, ward, patient, rng):
        self.patient, self.rng = patient, rng
        self.models = {
            name: VolumePipeline.from_pretrained(ward / name)
            for name in ("plain", "mask", "joint", "denoiser")
        }

    def _saved(self, sample, folder, voxels, contours):
        """As a scan that passes for CT, since these models have learnt nothing."""
        values = scans.scan(self.rng.randrange(99), sample.shape)[0].T[None]
        path = folder / "volume.nii.gz"
        labels = None if sample.labels is None else folder / "labels" / path.name
        replace(sample, voxels=values).save(path, labels)
        return Tracked(path, labels, voxels, contours)

    def fresh(self, _volume, folder):
        return self._saved(self.models["joint"](steps=1)[0], folder, False, False)

    def vary(self, volume, folder):
        given = self.rng.choice([volume.path, read_volume(volume.path)])
        (sample,) = self.models["plain"](scan=given, strength=0.1, steps=1)
        return self._saved(sample, folder, volume.has_patients_voxels, volume.has_patients_contours)

    def denoise(self, volume, folder):
        (sample,) = self.models["denoiser"](source=volume.path, steps=1)
        return self._saved(sample, folder, volume.has_patients_voxels, volume.has_patients_contours)

    def follow_its_mask(self, volume, folder):
        volume = volume if volume.labels else self.patient
        (sample,) = self.models["mask"](mask=volume.labels, steps=1)
        is_patients = volume.has_patients_voxels or volume.has_patients_contours
        return self._saved(sample, folder, False, is_patients)

    def rename(self, volume, folder):
        """To a name that a sample might have, with no records."""
        if not volume.path.is_dir():
            copy = shutil.copyfile(volume.path, folder / "sample_0_0000.nii.gz")
            return replace(volume, path=copy)
        (folder / "series").mkdir()
        for file in volume.path.iterdir():
            shutil.copyfile(file, folder / "series" / pydicom.dcmread(file).SOPInstanceUID)
        return replace(volume, path=folder / "series")

    def to_dicom(self, volume, folder):
        read, path = read_volume(volume.path), folder / "series"
        sample = Sample(read.voxels, read.affine, None, read.origin.mark)
        DicomWriter(folder, Vocabulary()).write({"scan": path}, sample)
        return replace(volume, path=path)

    def convert_beside_a_patient(self, volume, folder):
        """A series shares its very folder with the patient's."""
        mixed = folder / "mixed"
        if volume.path.is_dir():
            shutil.copytree(volume.path, mixed)
        else:
            mixed.mkdir()
            shutil.copyfile(volume.path, mixed / "volume.nii.gz")
        values, _, affine = scans.scan(100, (5, 12, 16))
        if volume.path.is_dir():
            scans.save_dicom(mixed, values, affine)
        else:
            nib.save(nib.Nifti1Image(values, affine), mixed / "sample_0_0000.nii.gz")
        convert(mixed, load_config().data, folder / "out", overwrite=False)
        patient, path = sorted(
            folder.glob("out/imagesTr/*"), key=lambda p: nib.load(p).shape[2] != 5
        )
        assert read_origin(patient) == PATIENT
        return replace(volume, path=path)


@pytest.mark.parametrize("seed", range(6))
def test_no_patient_comes_out_of_a_random_chain_as_synthetic(ward, tmp_path, seed):
    rng, name = random.Random(seed), f"phantom_{seed:04d}.nii.gz"
    patient = Tracked(ward / "scans/imagesTr" / name, ward / "scans/labelsTr" / name, True, False)
    chain, volume = Chain(ward, patient, rng), patient
    steps = [chain.fresh, chain.vary, chain.denoise, chain.follow_its_mask, chain.rename]
    steps += [chain.to_dicom, chain.convert_beside_a_patient]
    for number, step in enumerate(rng.sample(steps * 3, len(steps) * 3)):
        (folder := tmp_path / f"{number}-{step.__name__}").mkdir()
        volume = step(volume, folder)
        origin = read_origin(volume.path)
        assert origin == read_volume(volume.path).origin
        assert (origin.voxels == "synthetic") == (not volume.has_patients_voxels), folder
        is_clear = not (volume.has_patients_voxels or volume.has_patients_contours)
        assert origin.may_be_shown == is_clear, folder


def test_python_inputs_keep_their_origins_and_bare_arrays_count_as_patients(ward):
    joint, plain = (VolumePipeline.from_pretrained(ward / name) for name in ("joint", "plain"))
    (first,) = joint(steps=1)
    first = replace(first, voxels=scans.scan(0, first.shape)[0].T[None])
    assert Sample(**vars(first)).origin == first.origin
    (varied,) = plain(scan=first, strength=0.1, steps=1)
    assert varied.origin.may_be_shown
    assert varied.origin.model not in (None, first.origin.model)
    np.testing.assert_array_equal(varied.labels, first.labels)
    assert plain(scan=first.voxels, strength=0.1, steps=1)[0].origin.voxels == "derived"
    assert plain(latents=plain.encode(first), steps=1)[0].origin.voxels == "derived"
