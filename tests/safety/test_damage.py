"""Damage is caught, a run that cannot learn stops, and the machine's refusals get plain words."""

import itertools
import json
import os
import re
import resource
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.safety.test_data import QUICK, cohort_of
from tests.support import runs
from tests.support.forked import command, train
from tests.support.paths import CHECKOUT
from unet3d.data.stream.examples import ExampleStream
from unet3d.diffusion.denoiser import Denoiser
from unet3d.pipeline import VolumePipeline
from unet3d.training import checkpoint, metrics


def nan_in_every_third_batch():
    healthy = ExampleStream.__getitem__

    def faulty(stream, positions):
        batch = healthy(stream, positions)
        return (
            replace(batch, voxels=batch.voxels * float("nan")) if positions[0] % 3 == 1 else batch
        )

    ExampleStream.__getitem__ = faulty


def test_a_non_finite_loss_leaves_the_loss_scale_alone(tmp_path):
    job = (*QUICK, "train.steps=9", "hardware.precision=fp16")
    train(tmp_path, *job, setup=nan_in_every_third_batch).require(0)
    overflows = sum(
        line["loss"] is not None and "skipped" in line for line in runs.metrics(tmp_path)
    )
    record = json.loads((runs.checkpoints(tmp_path)[-1] / "state.json").read_text())
    assert record["loss_scale"]["scale"] == 2.0 ** (16 - overflows)


def with_gradients(change):
    predict, passes = Denoiser.predict, itertools.count()

    def faulty(self, network, noised):
        prediction, index = predict(self, network, noised), next(passes)
        if prediction.requires_grad:
            prediction.register_hook(lambda gradient: change(gradient, index))
        return prediction

    Denoiser.predict = faulty


def no_gradient():
    with_gradients(lambda gradient, _: 0 * gradient)


def overflow_at_any_scale():
    with_gradients(lambda gradient, index: gradient * (torch.inf if index % 4 else 1))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(no_gradient, "no gradient at all"), (overflow_at_any_scale, "no loss scale")],
)
def test_a_run_that_cannot_learn_stops_and_names_no_absent_checkpoint(tmp_path, fault, cause):
    job = (*QUICK, "train.steps=40", "hardware.precision=fp16", "train.max_skipped_steps=6")
    train(tmp_path, *job, setup=fault).require(4, cause, "No checkpoint had been written")


def test_any_changed_digit_of_a_checkpoints_record_is_damage(run):
    folder = runs.checkpoints(run)[-1]
    text = (folder / "state.json").read_text()
    for digit in list(re.finditer(r"\d", text))[1:]:  # The first is the version.
        changed = f"{text[: digit.start()]}{(int(digit[0]) + 1) % 10}{text[digit.end() :]}"
        (folder / "state.json").write_text(changed)
        if checkpoint.find_damage(folder) is None:  # A float's last digit may name the same value.
            assert json.loads(changed) == json.loads(text)
    (folder / "state.json").write_text(text.replace('"position": 10', '"position": 11'))
    train(run).require(0, "is damaged", "Resuming from step 8")


def test_a_zeroed_export_is_refused_and_a_resume_mends_it(run, tmp_path):
    runs.zero_the_end(next(run.glob("model/unet/*.safetensors")))
    command("sample", run, "--out", tmp_path / "out").require(2, "checksum")
    train(tmp_path / "tuned", f"train.init_from={run}").require(2, "checksum")
    assert not (tmp_path / "out").exists()
    train(run).require(0)
    command("sample", run, "--count=1", "--out", tmp_path / "out").require(0)


@pytest.mark.parametrize("release", ["this", "first"])
def test_a_zeroed_cache_entry_is_made_again_in_its_place(labelled, tmp_path, release):
    (case, *_) = cohort_of(labelled, f"data.cache_dir={tmp_path}").training
    expected, files = case.load(), sorted(tmp_path.rglob("*"))
    runs.zero_the_end(tmp_path / case.path)
    if release == "first":
        path = (tmp_path / case.path).with_suffix(".json")
        record = {
            k: v
            for k, v in json.loads(path.read_text()).items()
            if k not in ("crc32", "seal", "doubt")
        }
        sizes = {each: path.with_suffix(each).stat().st_size for each in (".npy", ".mask.npy")}
        path.write_text(json.dumps(record | {"format_version": 1, "sizes": sizes}))
    np.testing.assert_array_equal(
        cohort_of(labelled, f"data.cache_dir={tmp_path}").training[0].load(), expected
    )
    assert sorted(tmp_path.rglob("*")) == files


def files_end_just_short_of_a_cached_volume():
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 * 16 * 32 * 32, resource.RLIM_INFINITY))


def test_a_disk_that_fills_near_the_end_of_a_cache_file_costs_nothing(labelled, tmp_path):
    job = (
        tmp_path / "run",
        f"data.root={labelled}",
        f"data.cache_dir={tmp_path}",
        "data.shape=[16,32,32]",
        *QUICK,
    )
    train(*job, setup=files_end_just_short_of_a_cached_volume).require(6, "disk space")
    train(*job).require(0)


def tensorboards_disk_fills():
    from tensorboard.summary.writer.record_writer import RecordWriter

    log = metrics.MetricsLogger.log

    def write(self, data):
        raise OSError(28, "No space left on device")

    def log_then_fill(*arguments):
        log(*arguments)
        RecordWriter.write = write

    metrics.MetricsLogger.log = log_then_fill


def file_system_turns_read_only():
    def refuse(self, *arguments):
        raise OSError(30, "Read-only file system", "metrics.jsonl")

    metrics.MetricsLogger.log = refuse


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [(tensorboards_disk_fills, 6, "disk space"), (file_system_turns_read_only, 2, "Read-only")],
)
def test_a_disk_that_fails_during_logging_gives_no_traceback(tmp_path, fault, status, words):
    train(tmp_path, "train.steps=100", setup=fault).require(status, words)


@pytest.mark.parametrize(
    "text", ['{"format_version": 1}', '{"format_version": 1, "training": [], "validation": 3}']
)
def test_a_split_without_its_keys_is_named(run, text):
    (run / "split.json").write_text(text)
    train(run).require(2, "split.json", "damaged")
    command("evaluate", run).require(2, "split.json", "damaged")


def test_a_latin_1_run_dir_is_refused(tmp_path):
    train(tmp_path / os.fsdecode(b"M\xfcller")).require(2, "not UTF-8")
    assert not list(tmp_path.iterdir())


def best_at_step_4():
    from unet3d.training.validation import Validator

    losses = iter([0.1, 0.5, 0.9])
    Validator.validate = lambda self: {"val_loss": next(losses)}


def prune_once_found():
    settings = VolumePipeline.sampling_settings

    def pruning(self, *arguments):
        shutil.rmtree(os.environ["PRUNE"], ignore_errors=True)
        return settings(self, *arguments)

    VolumePipeline.sampling_settings = pruning


def test_the_best_checkpoint_differs_survives_pruning_and_is_named_if_damaged(tmp_path):
    run = tmp_path / "run"
    train(run, "train.validate_every=4", setup=best_at_step_4).require(0)
    best = runs.checkpoints(run)[0]
    assert best.name == "step-00000004"
    models = []
    for wanted in ("best", "4", "latest"):
        out = tmp_path / wanted
        command("sample", run, f"--checkpoint={wanted}", "--count=1", "--out", out).require(0)
        models.append((out / "sample_0_0000.nii.gz").read_bytes())
    assert models[0] == models[1] != models[2]
    copy = shutil.copytree(best, tmp_path / "copy")
    words = ("evaluate", run, "--checkpoint=best", "--count=1")
    command(*words, env={"PRUNE": str(best)}, setup=prune_once_found).require(0)
    assert "raw" in (run / "evaluation.json").read_text().lower()
    runs.zero_the_end(copy.rename(best) / "ema.safetensors")
    command(*words).require(2, "is damaged (ema.safetensors")


def test_min_snr_reaches_the_loss(tmp_path):
    for cap in ("null", 0.0001):
        train(
            tmp_path / str(cap),
            *QUICK,
            "diffusion=clean",
            "diffusion.zero_terminal_snr=false",
            f"diffusion.min_snr={cap}",
        ).require(0)
    plain, capped = (runs.metrics(tmp_path / each)[0]["loss"] for each in ("null", "0.0001"))
    assert capped == pytest.approx(0.0001 * plain, rel=1e-3)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train data.shape=[5000,5000,5000]", "1024x1024x1024"),
        ("audit . data.shape=[5000,5000,5000]", "1024x1024x1024"),
        ("phantom --out new --shape 5000 5000 5000", "1024x1024x1024"),
        ("sample RUN --out new --count 1000000000", "100,000"),
        ("audit absent", "absent"),
        ("sample absent --out new", "absent"),
        ("sample RUN --out new --masks absent", "absent"),
        ("evaluate absent", "absent"),
        ("evaluate RUN --synthetic absent", "absent"),
        ("sample RUN --out file/new", "cannot write"),
        ("evaluate RUN --out file/new", "cannot write"),
        ("audit . --html file/new.html", "cannot write"),
        ("train run.dir=file/new", "cannot write"),
        ("train --help", "prostate-fast"),
    ],
)
def test_a_hopeless_command_ends_before_torch_is_imported(smoke_run, tmp_path, words, message):
    (tmp_path / "file").touch()
    program = (
        "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('unet3d', {}, '__main__')"
    )
    arguments = [sys.executable, "-c", program, *words.replace("RUN", str(smoke_run)).split()]
    environment = {**os.environ, "PYTHONPATH": str(CHECKOUT)}
    ended = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert ended.returncode == (0 if "--help" in words else 2), ended.stderr
    assert message in ended.stderr + ended.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
