import json
import shutil
from itertools import product

import pytest
import torch

from tests.conditioning.test_training import assemble
from tests.support import runs
from tests.support.forked import command, train
from tests.support.paths import CHECKOUT
from unet3d import InputError, VolumePipeline
from unet3d.training.finetuning import Source, freeze, initialise

CONDITIONS = (
    "condition=none",
    "condition=none data.patch=[4,6,6] data.augment.tell_model=true",
    "condition=mask data.labels=[bone,prostate]",
    "condition=mask data.labels=[fat,muscle,prostate]",
    "condition=joint data.labels=[bone]",
    "condition=joint data.labels=[fat,bone] data.patch=[4,6,6]",
    "condition=joint data.labels=[bone] condition.label_head=true",
    "condition=class",
    "condition=inpaint",
)


def parts(labelled, overrides):
    common = ("space=wavelet", "model.input_skip=true")
    pipeline = assemble(
        labelled / ("cases.csv" * ("class" in overrides)), *common, *overrides.split()
    )[0]
    return pipeline.unet.requires_grad_(False), pipeline.denoiser.channels()


def test_between_any_two_conditions_the_shared_channels_compute_what_they_did(labelled):
    torch.manual_seed(0)
    models = [parts(labelled, overrides) for overrides in CONDITIONS]
    targets = [parts(labelled, overrides) for overrides in CONDITIONS]
    for source, _ in models:
        for weight in source.parameters():
            weight += 0.1 * torch.randn_like(weight)
    for (source, before), (target, after) in product(models, targets):
        initialise(target, after, Source(None, source.state_dict(), [before], True))
        values = {name: torch.randn(2, 3, 3) for name in after.inputs}
        values |= {name: torch.randn(()) for name in after.vector}
        outputs = []
        for network, channels in ((source, before), (target, after)):
            sample = torch.stack(
                [values.get(name, torch.zeros(2, 3, 3)) for name in channels.inputs]
            )
            vector = torch.tensor([[values.get(name, 0.0) for name in channels.vector]])
            outputs.append(
                dict(zip(channels.outputs, network(sample[None], 5, vector).sample[0], strict=True))
            )
        for name, output in outputs[1].items():
            expected = outputs[0].get(name, torch.zeros(2, 3, 3))
            torch.testing.assert_close(output, expected, atol=1e-4, rtol=1e-4)


def test_a_folded_masks_channels_are_named_in_their_order(labelled):
    pipeline = assemble(labelled, "space=wavelet", "condition=mask", "data.labels=[fat,bone]")[0]
    spatial = pipeline.denoiser.conditioning({"mask": torch.full((1, 1, 2, 2, 2), 2)}).spatial
    named = dict(zip(pipeline.denoiser.channels().spatial, spatial.flatten(), strict=True))
    assert [name for name, value in named.items() if value] == ["mask bone/0"]


def test_a_run_adopts_its_sources_architecture_says_what_is_new_and_outlives_it(
    trained, labelled, tmp_path
):
    source = shutil.copytree(trained("mask", "data.labels=[bone,prostate]"), tmp_path / "source")
    job = (f"train.init_from={source}", f"data.root={labelled}", "model=small", "model.dropout=0.1")
    job += (
        "condition=mask",
        "data.labels=[fat,muscle,bone]",
        "train.steps=2",
        "train.checkpoint_every=1",
    )
    train(tmp_path / "whole", *job).require(
        0,
        "model.block_out_channels=[8, 8]",
        "Channels kept: volume, mask background, mask bone, augmentation.",
        "Channels that start afresh: mask fat, mask muscle.",
        "Channels dropped: mask prostate.",
    )
    assert VolumePipeline.from_pretrained(tmp_path / "whole").unet.config["dropout"] == 0.1
    shutil.rmtree(source)
    cut = shutil.copytree(tmp_path / "whole", tmp_path / "cut")
    shutil.rmtree(runs.checkpoints(cut)[-1])
    train(cut, *job).require(0, "Resuming from step 1")
    assert runs.differences(tmp_path / "whole", cut) == []


def test_a_run_of_the_first_release_crosses_conditions_too(labelled, tmp_path):
    source = f"train.init_from={CHECKOUT / 'tests' / 'released' / '0.1.0' / 'patches'}"
    job = (source, f"data.root={labelled}", "condition=joint", "train.steps=1")
    refused = train(tmp_path, *job, "space=voxel")
    refused.require(2, "another space", "space=wavelet 'space.factors=[2,2,2]'")
    train(tmp_path, *job, "data.patch=null").require(
        0, "dropped: position, mask background, mask bone"
    )


def test_a_bare_file_of_weights_may_gain_a_condition_but_must_otherwise_fit(
    smoke_run, labelled, tmp_path
):
    torch.save(VolumePipeline.from_pretrained(smoke_run).unet.state_dict(), tmp_path / "model.pt")
    job = (f"train.init_from={tmp_path / 'model.pt'}", f"data.root={labelled}", "train.steps=1")
    train(tmp_path / "run", *job, "model=small").require(2, "holds another model")
    train(tmp_path / "run", *job, "condition=joint").require(0, "afresh: label background")


@pytest.mark.parametrize("layer", ["conv_out", "time_gate"])
def test_a_layer_that_is_missing_from_a_file_is_not_filled_with_zeros(labelled, layer):
    network, channels = parts(labelled, "condition=none")
    weights = {k: v for k, v in network.state_dict().items() if not k.startswith(layer)}
    with pytest.raises(InputError, match=f"{layer}.weight: absent in the file"):
        initialise(network, channels, Source(None, weights, [channels], False))


def test_the_plan_is_for_the_architecture_that_will_be_adopted(smoke_run):
    job = ("experiment=smoke", "model=small", f"train.init_from={smoke_run}")
    planned = json.loads(command("plan", *job, "--json").require(0).output)
    assert planned["parameters"] == VolumePipeline.from_pretrained(smoke_run).unet.num_parameters()


def test_a_network_that_names_no_channels_starts_its_ends_afresh(labelled, tmp_path):
    target = f"model._target_={CHECKOUT / 'examples' / 'network' / 'transformer.py'}:Transformer"
    train(tmp_path / "source", target, "model.width=16", "model.depth=1", "train.steps=1").require(
        0
    )
    job = (f"train.init_from={tmp_path / 'source'}", "condition=mask", "train.steps=1")
    train(tmp_path / "run", *job).require(2, "transformer.Transformer, which is code from outside")
    result = train(tmp_path / "run", *job, target).require(
        0, "model.width=16", "afresh: to_tokens.weight"
    )
    assert "layers.0" not in result.output


@pytest.mark.parametrize(
    ("part", "words"),
    [("down", "It has time_embedding"), ("conv_in", "still zero"), ("conv_out", "still zero")],
)
def test_a_useless_freeze_is_refused(labelled, part, words):
    (source, before), (target, after) = (
        parts(labelled, f"condition={n}") for n in ("none", "joint")
    )
    initialise(
        target.requires_grad_(True), after, Source(None, source.state_dict(), [before], True)
    )
    with pytest.raises(InputError, match=words):
        freeze(target, [part], after)
