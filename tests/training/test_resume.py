import json
import shutil

import numpy as np
import pytest
import torch

from tests.support import runs
from tests.support.forked import command, train

BUSY = ("train.checkpoint_every=3", "train.validate_every=4", "model.dropout=0.1")


@pytest.fixture
def run(smoke_run, tmp_path):
    return shutil.copytree(smoke_run, tmp_path / "run")


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        pytest.param(1, (), marks=pytest.mark.slow),
        (2, ("train.accumulation=2",)),
        (1, ("train.optimizer=muon",)),
        (1, ("hardware.precision=fp16",)),
    ],
)
def test_an_interrupted_run_ends_with_the_same_bits(tmp_path, ranks, overrides):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train(whole, *BUSY, *overrides, ranks=ranks).require(0)
    per_step = runs.metrics(whole)[0]["samples"]
    killed = train(broken, *BUSY, *overrides, ranks=ranks, fault=f"kill:0:{5 * per_step}")
    assert killed.statuses[0] == -9
    train(broken, *BUSY, *overrides, ranks=ranks, fault=f"term:0:{6 * per_step}").require(5)
    train(broken, *BUSY, *overrides, ranks=ranks).require(0, "Resuming from step 7")
    assert runs.differences(whole, broken) == []


@pytest.mark.parametrize("name", ["term", "int", "usr1"])
def test_a_signal_to_one_rank_saves_that_step_on_all(tmp_path, name):
    result = train(tmp_path, ranks=2, fault=f"{name}:1:5")
    result.require(5, f"Stopped by SIG{name.upper()} on rank 1. Step 3 is saved")
    assert runs.checkpoints(tmp_path)[-1].name == "step-00000003"


def test_resuming_on_fewer_processes_continues_the_same_stream(tmp_path):
    train(tmp_path / "whole", "train.batch_size=2").require(0)
    train(tmp_path / "moved", ranks=2, fault="term:0:8").require(5)
    train(tmp_path / "moved", "train.batch_size=2").require(0, "Resuming from step 5")
    losses = [[line["loss"] for line in runs.metrics(tmp_path / n)] for n in ("whole", "moved")]
    np.testing.assert_allclose(*losses, rtol=1e-4)


@pytest.mark.parametrize("damage", ["flipped bit", "missing file", "cut record"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(smoke_run, run, damage):
    newest = runs.checkpoints(run)[-1]
    if damage == "flipped bit":
        content = bytearray((newest / "ema.safetensors").read_bytes())
        content[-5] ^= 1
        (newest / "ema.safetensors").write_bytes(content)
    elif damage == "missing file":
        (newest / "model.safetensors").unlink()
    else:
        (newest / "state.json").write_text('{"format_')
    train(run).require(0, "is damaged", "Resuming from step 8")
    assert runs.differences(run, smoke_run) == []
    assert len(list((run / "checkpoints").glob("damaged-*"))) == 1


def test_a_run_is_never_restarted_over_its_own_model(smoke_run, run):
    for checkpoint in runs.checkpoints(run):
        (checkpoint / "state.json").unlink()
    train(run).require(2, "Every checkpoint is damaged")
    shutil.rmtree(run / "checkpoints")
    train(run).require(2, "has a model but no checkpoint")
    assert runs.metrics(run) == runs.metrics(smoke_run)


def test_a_checkpoint_from_a_later_release_is_left_alone(run):
    record = runs.checkpoints(run)[-1] / "state.json"
    record.write_text(json.dumps({**json.loads(record.read_text()), "format_version": 99}))
    train(run).require(2, "format version 99", "Upgrade unet3d")
    assert record.exists()


def test_a_changed_model_or_data_config_is_refused_with_the_difference(smoke_run, run):
    result = train(run, "model.layers_per_block=2", "data.window=[-200,300]")
    result.require(
        2, "model.layers_per_block: 1 in the run, 2 now", "data.window: [-1000.0, 1000.0]"
    )
    assert (run / "config.yaml").read_text() == (smoke_run / "config.yaml").read_text()


def test_a_finished_run_can_be_repeated_or_extended(smoke_run, run):
    train(run).require(0, "Done at step 10")
    assert runs.differences(run, smoke_run) == []
    train(run, "train.steps=12").require(0)
    assert [line["step"] for line in runs.metrics(run)] == list(range(1, 13))


def test_resume_follows_moved_data_ignores_added_files_and_refuses_changed_ones(tmp_path):
    command("phantom", "--count=4", "--out", tmp_path / "a").require(0)
    train(tmp_path / "run", f"data.root={tmp_path}/a/imagesTr", "train.steps=2").require(0)
    split = (tmp_path / "run" / "split.json").read_text()

    command("phantom", "--count=6", "--out", tmp_path / "b").require(0)
    moved = (f"data.root={tmp_path}/b/imagesTr", "train.steps=4")
    train(tmp_path / "run", *moved).require(0, "2 new cases")
    assert (tmp_path / "run" / "split.json").read_text() == split

    command("phantom", "--count=1", "--seed=5", "--overwrite", "--out", tmp_path / "b").require(0)
    train(tmp_path / "run", *moved).require(2, "phantom_0000.nii.gz has changed")


@pytest.mark.parametrize("source", ["", "model", "checkpoints/step-00000010", "wrapped.pt"])
def test_init_from_starts_at_the_given_weights(run, tmp_path, source):
    weights = {name[4:]: torch.from_numpy(each) for name, each in runs.tensors(run, "ema").items()}
    torch.save({f"module.{name}": each for name, each in weights.items()}, run / "wrapped.pt")
    still = ("train.steps=1", "train.lr=1e-12", "seed=5")
    train(tmp_path / "new", f"train.init_from={run / source}", *still).require(0)
    for name, value in runs.tensors(tmp_path / "new", "model").items():
        np.testing.assert_allclose(value, weights[name[6:]], atol=1e-9)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return (open, (str(self.path), "w"))


def test_init_from_refuses_pickled_code_and_other_models(tmp_path):
    torch.save({"weight": Trap(tmp_path / "ran")}, tmp_path / "trap.pt")
    train(tmp_path / "a", f"train.init_from={tmp_path}/trap.pt").require(2, "more than tensors")
    assert not (tmp_path / "ran").exists()
    torch.save({"weight": torch.zeros(3)}, tmp_path / "other.pt")
    result = train(tmp_path / "b", f"train.init_from={tmp_path}/other.pt")
    result.require(2, "holds another model", "in the file")
