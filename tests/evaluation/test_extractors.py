"""Networks for the standard figures: from the hub, a folder or a file of weights."""

import json
import os
import sys

import pytest
import torch
import torch.nn.functional as F
from monai.networks.nets import ResNet
from safetensors.torch import save_file

from tests.evaluation.test_command import write_folder
from tests.evaluation.test_handing_over import secrets_in
from tests.support.forked import command
from tests.support.runs import contents
from unet3d.evaluation.metrics import extractors
from unet3d.evaluation.metrics.extractors import DEFAULT_NETWORK, UnavailableError, load_network
from unet3d.runtime.errors import InputError

CPU = torch.device("cpu")
VOLUME = 300 * torch.randn(4, 16, 16, generator=torch.Generator().manual_seed(0))


def show_transformers():
    if "transformers" in sys.modules and sys.modules["transformers"] is None:
        del sys.modules["transformers"]


def test_a_model_in_bf16_is_read_from_a_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(extractors, "cpu_has_bf16", lambda: False)
    show_transformers()
    import transformers

    settings = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[6], depths=[1], layer_type="basic"
    )
    transformers.ResNetModel(settings).bfloat16().save_pretrained(tmp_path / "model")
    network = load_network(str(tmp_path / "model"), CPU)
    assert (network.family, network.views(VOLUME)["axial"].shape) == ("resnet", (4, 6))
    assert "in fp32" in network.method
    with pytest.raises(InputError, match="--extractor: cannot use"):
        load_network(str(tmp_path), CPU)


def resnet(block, dimensions, channels, shortcut="B"):
    sizes = {"spatial_dims": dimensions, "n_input_channels": channels, "conv1_t_stride": 2}
    return ResNet(
        block, [1, 2, 1, 1], [2, 3, 4, 5], **sizes, shortcut_type=shortcut, bias_downsample=False
    ).eval()


def test_weights_in_radimagenets_layout_are_used(tmp_path):
    made = resnet("bottleneck", 2, 3)
    numbers = {"conv1": 0, "bn1": 1, "layer1": 4, "layer2": 5, "layer3": 6, "layer4": 7, "fc": 9}
    parts = ((*key.split(".", 1), value) for key, value in made.state_dict().items())
    numbered = {f"backbone.{numbers[part]}.{rest}": value for part, rest, value in parts}
    torch.save(numbered, tmp_path / "a.pt")
    save_file(made.state_dict(), tmp_path / "b.safetensors")
    first, second = (load_network(str(tmp_path / n), CPU) for n in ("a.pt", "b.safetensors"))
    assert (first.family, first(VOLUME).shape) == ("RadImageNet", (4, 20))
    assert torch.equal(first(VOLUME), second(VOLUME))


def medicalnet_features(weights, volume):
    """Its stages have the strides 1, 2, 1 and 1, and the dilations 1, 1, 2 and 4."""

    def layer(x, conv, norm, stride=1, dilation=1):
        kernel = weights[f"{conv}.weight"]
        x = F.conv3d(x, kernel, None, stride, dilation * (kernel.shape[-1] // 2), dilation)
        parts = ("running_mean", "running_var", "weight", "bias")
        return F.batch_norm(x, *(weights[f"{norm}.{part}"] for part in parts))

    x = F.max_pool3d(layer(volume[None, None], "conv1", "bn1", 2).relu(), 3, 2, 1)
    for stage, first_stride, dilation in ((1, 1, 1), (2, 2, 1), (3, 1, 2), (4, 1, 4)):
        for at in range(2 if stage == 2 else 1):
            block, stride, y = f"layer{stage}.{at}", 1 if at else first_stride, x
            last = 3 if f"{block}.conv3.weight" in weights else 2
            for n in range(1, last + 1):
                own = stride if n == last - 1 else 1
                y = layer(y, f"{block}.conv{n}", f"{block}.bn{n}", own, dilation)
                y = y.relu() if n < last else y
            if f"{block}.downsample.0.weight" in weights:
                x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
            x = x[..., :: x.shape[-1] // y.shape[-1], :: x.shape[-1] // y.shape[-1]]
            x = x[:, :, :: x.shape[2] // y.shape[2]]
            x = (y + F.pad(x, (0,) * 7 + (y.shape[1] - x.shape[1],))).relu()
    return x.mean(dim=(2, 3, 4)).numpy()


@pytest.mark.parametrize(("block", "shortcut"), [("basic", "A"), ("bottleneck", "B")])
def test_medicalnets_weights_run_with_its_own_strides_and_dilations(tmp_path, block, shortcut):
    torch.manual_seed(0)
    weights, volume = resnet(block, 3, 1, shortcut).state_dict(), torch.randn(16, 48, 48)
    stored = {f"module.{key}": value for key, value in weights.items()}
    torch.save({"state_dict": stored}, tmp_path / "resnet.pth")
    network = load_network(str(tmp_path / "resnet.pth"), CPU)
    expected = medicalnet_features(weights, (volume - volume.mean()) / volume.std())
    assert network.family == "MedicalNet"
    assert network.views(volume)["volumes"] == pytest.approx(expected, abs=1e-4)


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_other_files_are_refused_and_no_pickle_is_run(tmp_path):
    torch.save(Runs(str(tmp_path / "ran")), tmp_path / "code.pt")
    torch.save({"weight": torch.ones(1)}, tmp_path / "other.pt")
    torch.save([1], tmp_path / "list.pt")
    (tmp_path / "empty.pt").touch()
    (tmp_path / "keras.h5").write_bytes(b"\x89HDF\r\n" * 9)
    (tmp_path / "cut.safetensors").write_bytes(b"cut")
    for path in list(tmp_path.iterdir()):
        with pytest.raises(InputError, match=f"{path.name}: .*RadImageNet's or MedicalNet's"):
            load_network(str(path), CPU)
    assert not (tmp_path / "ran").exists()


@pytest.fixture(scope="module")
def dinov2():
    show_transformers()
    try:
        return load_network(DEFAULT_NETWORK, CPU)
    except UnavailableError as error:
        if not isinstance(error.__context__, OSError):
            raise
        pytest.skip(f"needs to download {DEFAULT_NETWORK}")


def test_dinov2_finds_a_neighbouring_slice_nearer_than_noise(dinov2, phantoms):
    slices = torch.from_numpy(phantoms[0, 4:6]).float()
    noise = 300 * torch.randn(1, 32, 48, generator=torch.Generator().manual_seed(0))
    first, second, other = dinov2(torch.cat([slices, noise]))
    assert (dinov2.family, first.shape) == ("DINOv2-S", (384,))
    assert all(fact in dinov2.method for fact in ("is a ViT-S/14", "bilinearly", "another figure"))
    assert 2 * (first - second).norm() < (first - other).norm()


@pytest.mark.slow
def test_a_shareable_report_has_fd_dinov2_and_nothing_of_the_patients(dinov2, phantoms, tmp_path):
    slabs = phantoms[:, 3:7, 8:12]  # Few slices, since each takes the network 0.1 s.
    real = write_folder(tmp_path / "ward7", slabs[:8], "Okafor")
    made = write_folder(tmp_path / "made", slabs[8:16].clip(max=-200))
    out = tmp_path / "out"
    words = "evaluate", "--real", real, "--synthetic", made, "--out", out, "--shareable"
    said = command(*words, setup=show_transformers).require(0).output
    found = json.loads((out / "evaluation-shareable.json").read_text())["standard"]
    assert found["extractor"] == DEFAULT_NETWORK
    assert found["figures"]["fd_axial"]["title"] == "FD-DINOv2-S, axial"
    assert found["figures"]["fd_axial"]["beyond_floor"]
    assert "does not compare with an Inception FID" in found["method"]
    assert "FD-DINOv2-S, sagittal" in (out / "evaluation-shareable.tex").read_text()
    written = contents(out)
    assert secrets_in(*written) == []
    assert {path.stem for path in out.rglob("*.p??")} == {"histogram", "noise-spectrum", "copies"}
    again = command(*words, setup=show_transformers).require(0).output
    assert again.count("Measuring synthetic scans") < said.count("Measuring synthetic scans")
    assert all(path.read_bytes() == written[path] for path in out.rglob("[!.]*.*"))
