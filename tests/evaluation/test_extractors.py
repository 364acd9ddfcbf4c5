"""Networks for the standard figures: from the hub, a folder or a file of weights."""

import json
import os
import sys

import pytest
import torch
from monai.networks.nets import ResNet
from safetensors.torch import save_file

from tests.evaluation.test_command import write_folder
from tests.support.forked import command
from unet3d.evaluation.metrics.extractors import DEFAULT_NETWORK, UnavailableError, load_network
from unet3d.runtime.errors import InputError

CPU = torch.device("cpu")
VOLUME = 300 * torch.randn(4, 16, 16, generator=torch.Generator().manual_seed(0))


def show_transformers():
    if "transformers" in sys.modules and sys.modules["transformers"] is None:
        del sys.modules["transformers"]


def test_a_model_is_read_from_a_folder(tmp_path):
    show_transformers()
    import transformers

    settings = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[6], depths=[1], layer_type="basic"
    )
    transformers.ResNetModel(settings).save_pretrained(tmp_path / "model")
    network = load_network(str(tmp_path / "model"), CPU)
    assert (network.family, network.views(VOLUME)["axial"].shape) == ("resnet", (4, 6))
    with pytest.raises(InputError, match="--extractor: cannot use"):
        load_network(str(tmp_path), CPU)


def resnet(block, dimensions, channels):
    sizes = {"spatial_dims": dimensions, "n_input_channels": channels, "conv1_t_stride": 2}
    return ResNet(block, [1, 2, 1, 1], [2, 3, 4, 5], **sizes, bias_downsample=False).eval()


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


def test_weights_in_medicalnets_layout_are_used(tmp_path):
    made = resnet("basic", 3, 1)
    stored = {f"module.{key}": value for key, value in made.state_dict().items()}
    torch.save({"state_dict": stored}, tmp_path / "resnet.pth")
    network, made.fc = load_network(str(tmp_path / "resnet.pth"), CPU), None
    expected = made(((VOLUME - VOLUME.mean()) / VOLUME.std())[None, None]).detach().numpy()
    assert network.family == "MedicalNet"
    assert network.views(VOLUME)["volumes"] == pytest.approx(expected, abs=1e-5)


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
    assert (dinov2.family, first.shape) == ("DINOv2", (384,))
    assert 2 * (first - second).norm() < (first - other).norm()


@pytest.mark.slow
def test_the_default_report_has_fd_dinov2(dinov2, phantoms, tmp_path):
    slabs = phantoms[:, 3:7, 8:12]  # Few slices, since each takes the network 0.1 s.
    real = write_folder(tmp_path / "real", slabs[:8])
    made = write_folder(tmp_path / "made", slabs[8:16].clip(max=-200))
    words = "evaluate", "--real", real, "--synthetic", made, "--out", tmp_path
    command(*words, setup=show_transformers).require(0)
    found = json.loads((tmp_path / "evaluation.json").read_text())["standard"]
    assert found["figures"]["fd_axial"]["title"] == "FD-DINOv2, axial"
    assert found["figures"]["fd_axial"]["beyond_floor"]
    assert "does not compare with an Inception FID" in found["method"]
    assert "FD-DINOv2, sagittal" in (tmp_path / "evaluation.tex").read_text()
