import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.forked import command, train
from unet3d.checks.doctor import convolutions
from unet3d.checks.doctor.convolutions import check_convolutions

CPU = torch.device("cpu")
MISMATCH = "CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH"


def raise_mismatch(*_):
    raise RuntimeError(f"{MISMATCH}\nmore words")


def break_cudnn():
    F.conv3d = raise_mismatch


def test_a_convolution_that_raises_is_fatal_and_triton_is_not_blamed():
    words = ("doctor", "--processes=1", "--json")
    result = command(*words, env={"PATH": "", "TRITON_INTERPRET": "1"}, setup=break_cudnn)
    (finding,) = (
        each for each in json.loads(result.require(2).output)["findings"] if each["fatal"]
    )
    assert (finding["code"], finding["found"]) == ("bad-convolution", f"fails to run ({MISMATCH})")
    assert "cuDNN" in finding["subject"]
    assert "gcc" not in result.output


def test_no_verb_starts_on_broken_convolutions(smoke_run, tmp_path):
    train(tmp_path / "run", setup=break_cudnn).require(2, MISMATCH)
    for verb in ("sample", "evaluate"):
        command(verb, smoke_run, "--out", tmp_path / verb, setup=break_cudnn).require(2, MISMATCH)


def test_on_a_card_it_names_the_version_of_cudnn_and_the_fix(monkeypatch):
    monkeypatch.setattr(convolutions, "_largest_error", raise_mismatch)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 92000)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    text = str(check_convolutions(torch.device("cuda", 1), "fp16"))
    for phrase in ("cuda:1 in fp16", "cuDNN 9.20.0", "--upgrade nvidia-cudnn-cu13", "LD_LIBRARY"):
        assert phrase in text


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_sound_convolutions_pass_and_no_generator_moves(precision):
    network = nn.Sequential(nn.Conv3d(1, 48, (1, 3, 3), (1, 2, 2)), nn.Conv3d(48, 4, 3, dilation=2))
    state = torch.get_rng_state()
    with torch.no_grad():
        assert check_convolutions(CPU, precision, network) is None
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_one_wrong_stride_in_bf16_is_found_in_the_network_that_has_it(monkeypatch, direction):
    sound = F.conv3d

    def faulty(volumes, weight, bias, stride, *others):
        output = sound(volumes, weight, bias, stride, *others)
        if stride != (1, 4, 4) or output.dtype != torch.bfloat16:
            return output
        if direction == "forward":
            return output.roll(1, -1)
        output.register_hook(lambda gradient: gradient.roll(1, -1))
        return output

    monkeypatch.setattr(F, "conv3d", faulty)
    assert check_convolutions(CPU, "bf16", nn.Conv3d(2, 8, 2, 2)) is None
    finding = check_convolutions(CPU, "bf16", nn.Conv3d(2, 8, (1, 4, 4), (1, 4, 4)))
    assert finding.fatal
    assert "the stride (1, 4, 4). Use fp32" in str(finding)
