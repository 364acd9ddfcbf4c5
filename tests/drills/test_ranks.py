"""Faults in ranks that are started directly, so that each one's own exit status shows."""

import os
import re
import resource
import signal
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support import runs
from tests.support.forked import command, train
from unet3d.runtime.folders import FolderLock


def test_a_rank_that_holds_the_gil_ends_every_rank_with_the_stall_status(tmp_path):
    result = train(tmp_path, "watchdog.timeout=5", ranks=2, fault="hold-gil:1:7")
    result.require(3, "rank 1", "is behind", "phase 'fetch' of step 4", "support/faults.py")
    assert result.output.count("The job stalled") == 1
    assert result.output.strip().splitlines()[-1].startswith("Report: ")


def test_one_process_is_watched_too(tmp_path):
    train(tmp_path, "watchdog.timeout=4", fault="sleep:0:3").require(3, "The job stalled")


def test_a_killed_rank_is_named_and_its_peer_leaves(tmp_path):
    result = train(tmp_path, ranks=2, fault="kill:1:7")
    assert result.statuses == [1, -signal.SIGKILL]
    assert re.match(
        r"Rank 1 \(process \d+\) died in phase 'fetch'", runs.status(tmp_path)["message"]
    )


@pytest.mark.parametrize("missing", [0, 2])
def test_a_rank_that_never_joins_is_named(tmp_path, missing):
    result = train(tmp_path, "watchdog.join_timeout=3", ranks=3, absent=[missing])
    assert result.statuses == [3, 3]
    assert f"Rank {missing} did not join within 3 s" in result.output


def test_ranks_that_disagree_on_the_config_are_refused(tmp_path):
    result = train(tmp_path / "run", ranks=2, by_rank={1: ["train.lr=0.5"]})
    result.require(2, "train.lr: 0.001 on rank 0, 0.5 on rank 1")
    assert not (tmp_path / "run").exists()


def other_code_on_rank_1():
    import unet3d

    unet3d.__version__ += os.environ["RANK"]


def test_ranks_that_disagree_on_the_code_are_refused(tmp_path):
    train(tmp_path, ranks=2, setup=other_code_on_rank_1).require(2, "unet3d version: ")


def a_node_each():
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    os.chdir(f"{os.environ['NODES']}/{os.environ['RANK']}")


def test_ranks_that_disagree_on_the_data_are_refused(tmp_path):
    for seed in (0, 1):
        command("phantom", "--count=2", f"--seed={seed}", "--out", tmp_path / str(seed)).require(0)
    where = {"NODES": str(tmp_path)}
    result = train(tmp_path / "run", "data.root=imagesTr", ranks=2, env=where, setup=a_node_each)
    result.require(2, "disagree on the data", "phantom_0001")


def one_card_for_all():
    from unet3d.jobs import consistency

    consistency.card_of = lambda device: "GPU-1234 on this machine"


def test_two_ranks_on_one_card_are_refused(tmp_path):
    result = train(tmp_path, ranks=2, setup=one_card_for_all)
    result.require(2, "Ranks 0 and 1 would share the GPU GPU-1234", "--ntasks-per-node=1")


def test_slurm_tasks_that_would_each_train_alone_are_refused(tmp_path):
    train(tmp_path, env={"SLURM_STEP_NUM_TASKS": "2"}).require(2, "--ntasks-per-node=1")


def test_a_cohort_smaller_than_the_world_trains_validates_and_previews(tmp_path):
    train(tmp_path, "data.phantoms=2", "train.preview_count=1", "train.steps=3", ranks=3).require(
        0, "1 training and 1 validation"
    )
    assert [line["samples"] for line in runs.metrics(tmp_path)] == [3, 6, 9]
    assert (tmp_path / "samples" / "step-00000003.png").exists()


def test_one_bad_batch_makes_every_rank_skip_that_step(tmp_path):
    flat = ("train.lr_schedule=constant", "train.checkpoint_every=1", "train.keep_checkpoints=9")
    result = train(tmp_path / "bad", *flat, "train.steps=4", ranks=2, fault="nan:1:7").require(0)
    train(tmp_path / "before", *flat, "train.steps=3", ranks=2).require(0)
    line = runs.metrics(tmp_path / "bad")[3]
    assert line["loss"] is None
    assert line["skipped"] == [re.search(r"planted in (\S+)", result.output)[1]]
    np.testing.assert_equal(runs.tensors(tmp_path / "bad"), runs.tensors(tmp_path / "before"))
    # The other rank skipped too: had it stepped, its NaN weights would spoil all later steps.
    train(tmp_path / "on", "train.steps=8", ranks=2, fault="nan:0:6").require(0)
    assert [line["step"] for line in runs.metrics(tmp_path / "on") if "skipped" in line] == [4]


def test_a_run_that_diverges_at_its_end_is_no_success(tmp_path):
    train(tmp_path, fault="nan-from-now-on:0:5").require(4, "Training diverged")


def awkward_model():
    """Frozen parameters, a layout that makes gradient strides differ, and a record of DDP calls."""
    import torch

    from unet3d.config import build
    from unet3d.models import fused

    fused.LARGE = 1
    plain, forward = build.Blueprint.network, torch.nn.parallel.DistributedDataParallel.forward

    def network(blueprint):
        model = plain(blueprint).to(memory_format=torch.channels_last_3d)
        model.down_blocks[0].requires_grad_(False)
        return model

    def recorded(wrapper, *inputs):
        assert not wrapper.find_unused_parameters
        os.write(2, f"[wrapped call, sync={wrapper.require_backward_grad_sync}]".encode())
        return forward(wrapper, *inputs)

    build.Blueprint.network = network
    torch.nn.parallel.DistributedDataParallel.forward = recorded
    warnings.simplefilter("always")


def test_only_the_step_uses_the_wrapped_model_and_ddp_has_no_complaint(tmp_path):
    every_step = ("train.validate_every=1", "train.preview_every=1", "train.steps=4")
    result = train(tmp_path, *every_step, "train.accumulation=3", ranks=2, setup=awkward_model)
    result.require(0)
    assert result.output.count("sync=True") == 2 * (4 + 1)  # One pass sets up the buckets.
    assert result.output.count("sync=False") == 2 * 4 * 2
    assert "strides" not in result.output


def tiny_shared_memory():
    from unet3d.data.stream import loader

    loader.available_cores, loader.free_shared_memory = (lambda: 64), (lambda: 1000)


def test_workers_give_way_to_a_small_dev_shm(tmp_path):
    result = train(tmp_path, "hardware.workers=8", setup=tiny_shared_memory)
    result.require(0, "too many for the /dev/shm; using 0")


def test_low_host_memory_on_one_rank_stops_all_with_a_checkpoint(tmp_path):
    result = train(tmp_path, ranks=2, by_rank={1: ["watchdog.memory_reserve_gib=1e6"]})
    result.require(6, "rank 1's machine is running out of RAM", "Step 1 is saved")
    assert [path.name for path in runs.checkpoints(tmp_path)] == ["step-00000001"]


def writes_fail_past_50_kb():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    from unet3d.training.checkpointer import Checkpointer

    save = Checkpointer.save

    def limited(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))
        save(*arguments)

    Checkpointer.save = limited


def no_free_space():
    import shutil

    shutil.disk_usage = lambda path: SimpleNamespace(free=1000)


def killed_while_saving():
    from unet3d.training import checkpoint

    checkpoint.crc32 = lambda path, whole=checkpoint.crc32: (
        os.kill(os.getpid(), signal.SIGKILL) if "partial" in str(path) else whole(path)
    )


@pytest.mark.parametrize(
    ("fault", "status"),
    [(writes_fail_past_50_kb, 6), (no_free_space, 6), (killed_while_saving, -signal.SIGKILL)],
)
def test_a_failed_save_leaves_the_previous_checkpoint_whole(tmp_path, fault, status):
    overrides = ("train.keep_checkpoints=1", "train.lr_schedule=constant", "train.validate_every=0")
    train(tmp_path, *overrides, "train.steps=3").require(0)
    before = runs.tensors(tmp_path)
    result = train(tmp_path, *overrides, setup=fault).require(status)
    assert status < 0 or "The checkpoint of step 3 is whole" in result.output
    np.testing.assert_equal(runs.tensors(tmp_path), before)
    train(tmp_path, *overrides).require(0, "Resuming from step 3")
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000010"]


def broken_transport():
    os.environ["GLOO_SOCKET_IFNAME"] = "no-such-interface"


def test_a_transport_that_fails_its_test_is_found_before_training(tmp_path):
    result = train(tmp_path, "hardware.preflight=true", ranks=2, setup=broken_transport)
    result.require(2, "The ranks cannot exchange gradients", "no-such-interface")
    assert runs.metrics(tmp_path) == []


def test_a_second_job_on_a_run_folder_is_refused(tmp_path):
    held = FolderLock(tmp_path, "run.dir")
    train(tmp_path).require(2, f"is in use by another job (process {os.getpid()} on")
    held.release()
    train(tmp_path).require(0)
