import ast
import runpy
import sys

import nibabel as nib
import pytest

import unet3d
from tests.support.forked import command, forked_process
from tests.support.paths import CHECKOUT

EXAMPLE = CHECKOUT / "examples" / "minimal.py"


def _run(*words):
    sys.argv = [str(EXAMPLE), *words]
    runpy.run_path(str(EXAMPLE), run_name="__main__")


def test_the_minimal_example_writes_a_sample_as_large_as_its_scans(tmp_path):
    command("phantom", "--out", tmp_path, "--count=2", "--shape", 8, 16, 24).require(0)
    out = tmp_path / "sample.nii.gz"
    process = forked_process(_run, str(tmp_path / "imagesTr"), "--steps=2", f"--out={out}")
    process.start()
    process.join(120)
    assert process.exitcode == 0
    real, sample = nib.load(next(tmp_path.glob("imagesTr/*"))), nib.load(out)
    for axis in range(3):
        lengths = [each.shape[axis] * each.header.get_zooms()[axis] for each in (real, sample)]
        assert lengths[0] == pytest.approx(lengths[1])


def test_it_uses_public_names_alone():
    nodes = ast.walk(ast.parse(EXAMPLE.read_text()))
    (ours,) = (n for n in nodes if isinstance(n, ast.ImportFrom) and "unet3d" in n.module)
    assert ours.module == "unet3d"
    assert {each.name for each in ours.names} <= set(unet3d.__all__)
