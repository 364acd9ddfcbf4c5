"""The model as a prior. A network that is exact for Gaussian data stands in for a trained one."""

import json
import runpy

import nibabel as nib
import numpy as np
import pytest
import torch

from tests.support.forked import command, train
from tests.support.paths import CHECKOUT
from tests.support.runs import contents
from tests.support.scans import save, scan
from unet3d import Batch, InputError, Network, NetworkOutput, Volume, VolumePipeline
from unet3d.diffusion.schedules import make_scheduler
from unet3d.evaluation.metrics.denoising import ErrorMeter
from unet3d.jobs.anomaly import map_of
from unet3d.pipeline.inputs.examples import place_example

SHAPE, SPACING = (8, 12, 12), (8.0, 8.0, 8.0)


class Exact(Network):
    """For volumes that are one level throughout, plus a little white noise."""

    def __init__(self, scheduler, level=0.3, texture=0.05):
        super().__init__()
        self.register_buffer("power", scheduler.alphas_cumprod)
        self.unused = torch.nn.Parameter(torch.zeros(1))
        self.level, self.texture = level, texture
        self.target = scheduler.config["prediction_type"]

    def input_layers(self):
        return []

    output_layers = input_layers

    def vector_length(self):
        return 0

    def forward(self, sample, timestep, vector=None):
        power = self.power[timestep.long()].view(-1, 1, 1, 1, 1)
        alpha, sigma, mean = power.sqrt(), (1 - power).sqrt(), sample.mean((2, 3, 4), True)

        def wiener(variance):
            return alpha * variance / (power * variance + sigma**2)

        together = self.texture**2 + self.level**2 * sample[0, 0].numel()
        clean = wiener(together) * mean + wiener(self.texture**2) * (sample - mean)
        return NetworkOutput(clean if self.target == "sample" else (alpha * sample - clean) / sigma)


def exact(target="v", schedule="cosine", shift=1.0):
    scheduler = make_scheduler(1000, schedule, target, False, shift)
    settings = {"sampling_steps": 20, "framing": {"check_hu": False}}
    return VolumePipeline(Exact(scheduler), scheduler, SHAPE, SPACING, **settings)


def level(value, seed=0):
    return (value + 50 * np.random.default_rng(seed).normal(size=SHAPE)).astype(np.float32)


@pytest.fixture(scope="module", params=["voxel", "wavelet", "latent"])
def pipeline(request, tmp_path_factory):
    folder, brief = tmp_path_factory.mktemp("prior"), ("train.steps=2", "train.preview_every=0")
    space = [f"space={request.param}", "diffusion=v"]
    if request.param == "latent":
        sizes = ("autoencoder.widths=[8]", "autoencoder.factors=[2,2,2]")
        train(folder / "codec", "train.part=autoencoder", *sizes, *brief).require(0)
        space.append(f"space.autoencoder={folder / 'codec'}")
    train(folder / "run", *space, *brief).require(0)
    command("export", folder / "run", "--no-evaluation", "--out", folder / "alone").require(0)
    assert not any(folder.name.encode() in each for each in contents(folder / "alone").values())
    return VolumePipeline.from_pretrained(folder / "alone")


@pytest.mark.filterwarnings("ignore:Inversion")  # The model is untrained.
def test_the_public_calls_are_the_ones_that_sampling_makes_in_every_space(pipeline):
    seen = []
    (sample,) = pipeline(steps=3, callback_on_step_end=lambda *given: seen.append(given[2:]))
    assert np.array_equal(sample.voxels, pipeline(steps=3)[0].voxels)
    for timestep, tensors in seen:
        estimate = pipeline.denoise(tensors["latents"], timestep)
        torch.testing.assert_close(estimate, tensors["estimate"], atol=1e-4, rtol=0)
    assert np.abs(pipeline.decode(estimate).numpy(force=True)[0] - sample.voxels).max() < 1
    (again,) = pipeline(steps=3, seed=5, sampler="ddim", latents=seen[0][1]["latents"])
    assert np.array_equal(again.voxels, pipeline(steps=3, sampler="ddim")[0].voxels)

    latents = pipeline.encode(sample).detach().requires_grad_()
    noisy = pipeline.add_noise(latents, torch.ones_like(latents), 300)
    pipeline.decode(pipeline.denoise(noisy, 300)).mean().backward()
    assert latents.grad.abs().sum() > 0
    assert pipeline.invert(latents.detach(), 2).shape == latents.shape
    if pipeline.autoencoder is None:
        assert np.abs(pipeline.decode(latents).numpy(force=True)[0] - sample.voxels).max() < 0.01


def test_a_callback_sets_the_estimate_and_maps_and_extensions_work_in_every_space(pipeline):
    wanted = pipeline.encode(np.full(pipeline.geometry.shape, 300))
    (sample,) = pipeline(steps=2, callback_on_step_end=lambda *_: {"estimate": wanted})
    assert np.abs(pipeline.decode(wanted).numpy(force=True)[0] - sample.voxels).max() < 1
    assert sample.description.startswith("PATIENT-DERIVED")

    values, _, affine = scan(0)
    image = nib.Nifti1Image(values, affine)
    (longer,) = pipeline(scan=image, extend={"inferior": 24}, steps=2)
    assert np.array_equal(longer.voxels[0, -values.shape[2] :], values.T)
    assert longer.shape[0] > values.shape[2]
    assert longer.description.startswith("PATIENT-DERIVED")
    assert map_of(pipeline, place_example(pipeline.reader, {"scan": image}), 40, 0).std() > 0


@pytest.mark.filterwarnings("error:Inversion")
@pytest.mark.parametrize("target", ["v", "clean"])
def test_sampling_undoes_inversion(target):
    pipeline, voxels = exact(target), level(200)
    (back,) = pipeline(latents=pipeline.invert(pipeline.encode(voxels)), sampler="ddim")
    assert np.abs(back.voxels[0] - voxels).mean() < 2


def test_an_inversion_that_fails_says_so():
    pipeline = exact("clean")
    pipeline.unet.texture = 0.0  # No noise gives a textured volume under this model.
    with pytest.warns(RuntimeWarning, match="did not converge"):
        pipeline.invert(pipeline.encode(level(200)))


def test_one_model_has_one_validation_error_under_every_target_and_schedule():
    errors = []
    for pipeline in (exact(), exact("clean"), exact(schedule="linear"), exact(shift=3.0)):
        meter = ErrorMeter(pipeline.denoiser, pipeline.scale)
        batch = Batch(pipeline.encode(level(200)), ("scan",), (0,), {})
        meter.calibrate(batch)
        errors.append(meter(pipeline.unet, batch))
    # A Wiener filter leaves 50 HU * noise / sqrt(50² + noise²), and the mean of its size is 0.8.
    noise = np.array([50, 100, 200, 400])
    assert errors == pytest.approx([np.mean(0.8 * 50 * noise / np.hypot(50, noise))] * 4, rel=0.06)


@pytest.mark.parametrize("change", [-200, 200])
def test_the_map_peaks_at_a_lesion_of_either_sign(change):
    pipeline, voxels = exact(), level(100)
    healthy = map_of(pipeline, place_example(pipeline.reader, {"scan": voxels}), 24, 0)
    voxels[2:5, 6:9, 3:6] += change
    found = map_of(pipeline, place_example(pipeline.reader, {"scan": voxels}), 24, 0)
    assert np.unravel_index(found.argmax(), SHAPE) == (3, 7, 4)
    assert found.max() > 2 * healthy.max()


@pytest.mark.parametrize("value", [-300, 300])
def test_an_extension_continues_the_scan_that_it_is_given(value):
    known = Volume(level(value)[None, 3:], np.diag([*SPACING, 1]))
    (made,) = exact()(scan=known, extend={"inferior": 24})
    assert np.array_equal(made.voxels[:, 3:], known.voxels)
    assert np.allclose(made.affine[:3, 3], [0, 0, -24])
    assert made.voxels[:, :3].mean() == pytest.approx(value, abs=15)


def test_an_extension_meets_detail_that_is_finer_than_the_models_grid():
    stripes = np.tile([-200.0, 200.0], (1, 20, 48, 24))
    (made,) = exact()(scan=Volume(stripes, np.diag([2, 2, 2, 1])), extend={"superior": 24})
    contrast = (made.voxels[0, 20:, :, 1::2] - made.voxels[0, 20:, :, ::2]).mean((1, 2))
    assert contrast == pytest.approx(400 * np.exp(-2 * np.arange(1, 13) / 16), abs=10)


def test_mistakes_in_the_calls_are_named():
    pipeline = exact()
    latents = pipeline.encode(level(0))
    for call, words in [
        (lambda: pipeline.decode(latents[0]), "batch, 1, 8, 12, 12"),
        (lambda: pipeline.denoise(latents, 0.5), "whole number from 0 to 999"),
        (lambda: pipeline.invert(pipeline.decode(latents)), "through encode"),
        (lambda: pipeline(2, latents=latents), "as many samples"),
        (lambda: pipeline(callback_on_step_end=lambda *_: latents), "must return a dict"),
        (lambda: pipeline(callback_on_step_end=lambda *_: {"estimate": latents / 0}), "not finite"),
        (lambda: pipeline.add_noise(torch.cat([latents] * 2), torch.cat([latents] * 3), 1), "each"),
        (lambda: pipeline(scan=level(0), extend={"down": 24}), "inferior, superior"),
    ]:
        with pytest.raises(InputError, match=words):
            call()


def test_maps_lie_on_each_scans_grid_and_replace_no_file_of_the_users(smoke_run, tmp_path):
    scans, out = tmp_path / "scans", tmp_path / "maps"
    values, _, affine = scan(0)
    save(scans / "plain.nii.gz", values, affine)
    save(scans / "turned.nii", values, affine, np.array([[1, -1], [2, 1], [0, -1]]))
    before = contents(scans)
    command("anomaly", smoke_run, "--scans", scans, "--out", scans).require(2, "never replaced")
    assert contents(scans) == before
    command("anomaly", smoke_run, "--scans", scans, "--out", out).require(0, "no diagnosis")
    scores = json.loads((out / "scores.json").read_text())["scans"]
    for path in before:
        own, found = nib.load(path), nib.load(out / path.name)
        assert (found.shape, found.affine.tolist()) == (own.shape, own.affine.tolist())
        assert found.header["descrip"].item().startswith(b"PATIENT-DERIVED")
        peak = nib.affines.apply_affine(np.linalg.inv(own.affine), scores[path.name]["peak_ras_mm"])
        at_peak = found.get_fdata()[tuple(peak.round().astype(int))]
        assert at_peak == found.get_fdata().max() == scores[path.name]["score"]
    plain, turned = (nib.as_closest_canonical(nib.load(out / each.name)) for each in before)
    assert np.allclose(plain.get_fdata(), turned.get_fdata(), atol=1e-4)
    assert len([*out.glob("pictures/*.png")]) == 2

    again = ("anomaly", smoke_run, "--scans", scans, "--out", out)
    command(*again, "--size=40").require(2, "another model, size or seed")
    save(scans / "plain.nii.gz", scan(1)[0], affine)
    command(*again).require(2, "another scan of that name")
    assert json.loads((out / "scores.json").read_text())["scans"] == scores
    (scans / "broken.nii").write_text("no scan")
    command(*again).require(2, "No map was written", "broken.nii")


def test_the_example_interpolates_and_lowers_its_own_loss(tmp_path, monkeypatch):
    monkeypatch.setattr(VolumePipeline, "from_pretrained", lambda _: exact())
    example = runpy.run_path(str(CHECKOUT / "examples" / "prior.py"))
    example["main"]("run", tmp_path)
    volumes = {path.name[:-7]: nib.load(path).get_fdata().T for path in tmp_path.iterdir()}
    away = [np.abs(volumes[f"between_{at}"] - volumes["plain"]).mean() for at in range(5)]
    assert away == sorted(away)
    assert away[0] < 2 < away[1]
    plain, guided = (
        example["asymmetry"](torch.from_numpy(volumes[name].copy())) for name in ("plain", "guided")
    )
    assert guided < 0.8 * plain
