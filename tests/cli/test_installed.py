import os
import subprocess
import sys

import pytest

from tests.support.launched import ACCELERATE
from tests.support.paths import CHECKOUT


def run(*words, **options):
    done = subprocess.run([*map(str, words)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("verb", ["train", "sample", "phantom", "audit", "plan", "doctor"])
def test_help_imports_nothing_heavy(verb):
    output = run(sys.executable, "-X", "importtime", "-m", "unet3d", verb, "--help", cwd=CHECKOUT)
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert f"usage: unet3d {verb}" in output
    assert "argparse" in imported
    assert not imported & {"torch", "monai", "diffusers", "numpy"}


@pytest.mark.slow
def test_the_wheel_trains_and_samples_outside_the_checkout(tmp_path):
    pip, site = (sys.executable, "-m", "pip"), tmp_path / "site"
    run(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, CHECKOUT)
    run(*pip, "install", "--no-deps", "--no-index", "--target", site, *tmp_path.glob("*.whl"))
    (tmp_path / "mine" / "experiment").mkdir(parents=True)
    (tmp_path / "mine" / "experiment" / "mine.yaml").write_text(
        "# @package _global_\ndefaults: [smoke, _self_]\ntrain:\n  steps: 3\n"
    )
    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    where = "from unet3d.config.load import CONFIG_DIR; print(CONFIG_DIR)"
    assert str(site) in run(sys.executable, "-c", where, **outside)
    job = ("-m", "unet3d.train", "--config-dir", "mine", "experiment=mine", "run.dir=run")
    # Sampling alone runs with transformers in sight, which takes longer to start.
    plain = {**os.environ, "PYTHONPATH": f"{site}:{os.environ['PYTHONPATH']}"}
    assert "Done at step 3" in run(*ACCELERATE, "--num_processes", 1, *job, cwd=tmp_path, env=plain)
    run(site / "bin" / "unet3d", "sample", "run", "--count", 1, "--out", "out", **outside)
    assert len(list((tmp_path / "out").glob("*.nii.gz"))) == 1
