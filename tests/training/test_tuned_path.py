"""Whole jobs on the Triton kernels: on a card if there is one, else in the interpreter."""

import contextlib
import json
import os

import pytest
import torch

from tests.support import runs
from tests.support.forked import command, train
from tests.support.interpreter import DEVICE, ENVIRONMENT
from unet3d.models.kernels import check
from unet3d.training import step

RANKS = 2 if DEVICE.type == "cpu" else min(torch.cuda.device_count(), 2)
TINY = (
    f"hardware.device={DEVICE.type}",
    *("data.shape=[3,4,5]", "data.phantoms=4", "model.norm_num_groups=1"),
    *("model.block_out_channels=[4]", "model.down_block_types=[DownBlock3D]"),
    *("model.up_block_types=[UpBlock3D]", "train.validate_every=0", "train.preview_every=0"),
)


def repeatable_convolutions():
    torch.backends.cudnn.deterministic = True
    step.tuned_convolutions = contextlib.nullcontext


@pytest.mark.slow
def test_a_job_trains_with_dropout_resumes_exactly_and_samples(tmp_path):
    job = (*TINY, "train.steps=2", "model.dropout=0.1", "train.optimizer=muon")
    options = {"ranks": RANKS, "env": ENVIRONMENT, "setup": repeatable_convolutions}
    train(tmp_path / "whole", *job, **options).require(0, "on the Triton kernels")
    train(tmp_path / "broken", *job, fault="term:0:0", **options).require(5)
    train(tmp_path / "broken", *job, **options).require(0, "Resuming from step 1")
    assert runs.differences(tmp_path / "broken", tmp_path / "whole") == []
    words = ("sample", tmp_path / "whole", "--count=1", "--steps=1", "--out", tmp_path / "out")
    assert "Warning" not in command(*words, env=ENVIRONMENT).require(0, "1 volumes").output


def fail_on_the_last_rank():
    is_last = os.environ.get("RANK", "0") == str(RANKS - 1)
    check.find_fault = lambda *_: "of a planted fault" if is_last else None


@pytest.mark.slow
def test_sharded_ranks_learn_what_they_learn_when_one_ranks_kernels_fail(tmp_path):
    job = (*TINY, "train.steps=2", "hardware.sharding=full", "hardware.precision=fp32")
    options = {"ranks": RANKS, "env": ENVIRONMENT}
    train(tmp_path / "on", *job, **options).require(0, "on the Triton kernels")
    off = train(tmp_path / "off", *job, setup=fail_on_the_last_rank, **options).require(0)
    assert off.output.count("of a planted fault") == 1
    assert "on the Triton kernels" not in off.output
    for key in ("loss", "grad_norm"):
        on, off = ([line[key] for line in runs.metrics(tmp_path / each)] for each in ("on", "off"))
        assert on == pytest.approx(off, rel=2e-3)


def always_fail():
    check.find_fault = lambda *_: "of a planted fault"


def test_the_doctor_reports_the_kernels():
    words = ("doctor", "--processes=1")
    command(*words, env=ENVIRONMENT).require(0, "kernels match the plain layers")
    command(*words, env=ENVIRONMENT, setup=always_fail).require(0, "of a planted fault")
    off = command(*words, "--json", env={**ENVIRONMENT, "UNET3D_KERNELS": "0"}).require(0)
    assert json.loads(off.output)["kernels"] is False
