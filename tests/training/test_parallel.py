import os
import re

import numpy as np
import pytest
import torch.distributed as dist

from tests.support import runs
from tests.support.forked import command, train

COMMON = ("train.accumulation=2", "train.checkpoint_every=3", "train.max_grad_norm=1.5")
SHARDINGS = {
    "optimizer": ("hardware.sharding=optimizer",),
    "full": ("hardware.sharding=full",),
    "offloaded": (
        "hardware.sharding=full",
        "hardware.cpu_offload=true",
        "hardware.gradient_checkpointing=true",
    ),
}


@pytest.fixture(scope="module")
def replicated(tmp_path_factory):
    run = tmp_path_factory.mktemp("replicated")
    train(run, *COMMON, ranks=2).require(0)
    return run


def assert_close(run, other):
    ours, theirs = runs.tensors(run), runs.tensors(other)
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], atol=2e-5, err_msg=name)
    for key in ("val_loss", "grad_norm"):
        assert runs.metrics(run)[-1][key] == pytest.approx(runs.metrics(other)[-1][key], rel=1e-3)


@pytest.mark.parametrize(
    "sharding",
    ["full", *(pytest.param(name, marks=pytest.mark.slow) for name in ("optimizer", "offloaded"))],
)
def test_a_sharded_run_learns_the_same_resumes_exactly_and_exports(replicated, tmp_path, sharding):
    overrides = (*COMMON, *SHARDINGS[sharding])
    train(tmp_path / "whole", *overrides, ranks=2).require(0)
    assert_close(tmp_path / "whole", replicated)
    train(tmp_path / "broken", *overrides, ranks=2, fault="term:1:17").require(5)
    train(tmp_path / "broken", *overrides, ranks=2).require(0, "Resuming from step 5")
    assert runs.differences(tmp_path / "broken", tmp_path / "whole") == []
    command("sample", tmp_path / "whole", "--out", tmp_path / "out").require(0)


@pytest.mark.slow
def test_a_checkpoint_moves_between_shardings_and_process_counts(replicated, tmp_path):
    train(tmp_path, *COMMON, *SHARDINGS["full"], ranks=2, fault="term:0:12").require(5)
    train(tmp_path, *COMMON, *SHARDINGS["optimizer"], ranks=2, fault="term:0:24").require(5)
    train(tmp_path, *COMMON, *SHARDINGS["offloaded"], "train.batch_size=2").require(0)
    assert_close(tmp_path, replicated)


@pytest.mark.slow
def test_muon_works_with_a_sharded_optimizer(tmp_path):
    for name in ("none", "optimizer"):
        overrides = ("train.optimizer=muon", f"hardware.sharding={name}")
        train(tmp_path / name, *overrides, ranks=2).require(0)
    assert_close(tmp_path / "optimizer", tmp_path / "none")


def count_reduced_bytes():
    """Route the uncompressed path through Python too, where its traffic can be seen."""
    import torch
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    from unet3d.training import parallel

    parallel._COMPRESSORS[torch.float32], reduce = allreduce_hook, dist.all_reduce

    def counted(tensor, *arguments, **options):
        if options.get("async_op") and dist.get_rank() == 0:
            os.write(2, f"[reduced {tensor.nbytes}]".encode())
        return reduce(tensor, *arguments, **options)

    dist.all_reduce = counted


@pytest.mark.slow
def test_compression_halves_the_bytes_and_keeps_the_loss_curve(tmp_path):
    reduced, losses = {}, {}
    for on in ("false", "true"):
        overrides = ("train.steps=40", f"hardware.compress_gradients={on}")
        result = train(tmp_path / on, *overrides, ranks=2, setup=count_reduced_bytes).require(0)
        reduced[on] = sum(map(int, re.findall(r"\[reduced (\d+)\]", result.output)))
        losses[on] = [line["loss"] for line in runs.metrics(tmp_path / on)]
    weights = sum(each.nbytes for each in runs.tensors(tmp_path / "true", "model").values())
    assert (reduced["false"], reduced["true"]) == (40 * weights, 20 * weights)
    np.testing.assert_allclose(losses["true"], losses["false"], rtol=2e-3)
