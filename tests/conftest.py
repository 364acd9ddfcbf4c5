import fcntl
import gc
import hashlib
import importlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest

# Bit-exact comparisons need one thread count everywhere, and two test workers share two cores.
os.environ["OMP_NUM_THREADS"] = "1"
for name in [name for name in os.environ if name.startswith(("ACCELERATE_", "SLURM_", "NCCL_"))]:
    del os.environ[name]
# Or importing diffusers starts CUDA in the server that jobs are forked from.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
for name in ("TRITON_INTERPRET", "UNET3D_KERNELS"):
    os.environ.pop(name, None)
os.environ["PYTHONPATH"] = str(Path(__file__).parent / "support" / "without_extras")
if "COMPOSED_CONFIGS" not in os.environ:  # The workers inherit it.
    _composed = tempfile.TemporaryDirectory()
    os.environ["COMPOSED_CONFIGS"] = _composed.name
for module in ("no_collector", "interpreter", "composed"):
    importlib.import_module(f"tests.support.{module}")


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def once(tmp_path_factory, private_cache):
    """`once(name, make)` returns a folder that `make` has filled, once for all the workers."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def folder_of(name, make):
        stem = f"once-{hashlib.sha256(name.encode()).hexdigest()[:12]}"
        folder, done = root / stem, root / f"{stem}.done"
        with (root / f"{stem}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                make(folder)
                done.touch()
        return folder

    return folder_of


@pytest.fixture(scope="session")
def smoke_run(once):
    """A finished run. Copy it before changing it."""
    from tests.support.forked import train

    def make(folder):
        train(folder / "run", "train.checkpoint_every=4").require(0)

    return once("smoke run", make) / "run"


@pytest.fixture(scope="session")
def real_ct():
    from tests.support.paths import CHECKOUT

    folder = CHECKOUT.parent / "shared" / "ct"
    if not folder.is_dir():
        pytest.skip("needs the real CT scans in ../shared/ct")
    return folder
