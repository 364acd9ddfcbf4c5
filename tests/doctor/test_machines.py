"""Labs' machines, played by an `nvidia-smi` that is written to that program's format."""

import ensurepip
import json
import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support.forked import command, train
from tests.support.paths import CHECKOUT
from unet3d.checks.doctor import builds, probe
from unet3d.checks.doctor.transports import GLOO
from unet3d.checks.planner.targets import local_target

TITAN, DISPLAY = ("NVIDIA TITAN RTX", 24576, "7.5"), ("NVIDIA T400", 2048, "7.5")
SMI = """#!{python} -S
import sys
cards, driver = {cards!r}, {driver!r}
query = [word[12:].split(",") for word in sys.argv if word.startswith("--query-gpu=")]
if not query:
    sys.exit(print("CUDA Version: " + {{"4": "11.4"}}.get(driver[0], "12.4")))
if "compute_cap" in query[0] and driver < "500":
    sys.exit(2)
for at, (name, memory, capability) in enumerate(cards):
    unit = " MiB" * ("nounits" not in " ".join(sys.argv))
    values = {{"index": at, "uuid": f"GPU-{{at}}a", "name": name, "driver_version": driver,
        "pci.bus_id": "00000000:0A:00.0", "memory.total": f"{{memory}}{{unit}}",
        "compute_cap": capability}}
    print(*(values[field] for field in query[0]), sep=", ")
"""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def install(cards, driver="550.54"):
        program = tmp_path / "nvidia-smi"
        program.write_text(SMI.format(python=sys.executable, cards=cards, driver=driver))
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        return {"PATH": os.environ["PATH"]}

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    return install


@pytest.mark.parametrize(
    ("cards", "visible", "expected"),
    [
        ([TITAN, TITAN, DISPLAY], "0,1", (24, 2, 130)),
        ([DISPLAY, TITAN, TITAN], "0,1", (24, 2, 130)),
        ([DISPLAY, TITAN, TITAN], "GPU-2a", (24, 1, 130)),
        ([("NVIDIA RTX A1000", 8192, "8.6")], None, (8, 1, None)),
        ([("NVIDIA H100 80GB HBM3", 81920, "9.0")], None, (80, 1, 989)),
        ([("NVIDIA GeForce RTX 4090 Laptop GPU", 16384, "8.9")], None, (16, 1, None)),
    ],
)
def test_plans_are_for_the_visible_cards_matched_exactly(
    machine, monkeypatch, cards, visible, expected
):
    machine(cards)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    target = local_target()
    assert (target.memory / 2**30, target.processes, target.half_peak) == expected


@pytest.mark.parametrize(
    ("card", "driver", "build"),
    [
        (TITAN, "550.54", "+cu126"),
        (("Tesla V100-PCIE-32GB", 32768, "7.0"), "580.65", "+cu126"),
        (TITAN, "580.65", ""),
        (("NVIDIA GeForce RTX 5090", 32607, "12.0"), "575.51", ""),
    ],
)
def test_the_installer_takes_the_build_for_the_driver_and_card(
    machine, tmp_path, card, driver, build
):
    machine([card], driver)
    for name in ("unet3d", "pyproject.toml", "constraints.txt"):
        (tmp_path / name).symlink_to(CHECKOUT / name)
    shutil.copytree(CHECKOUT / "scripts", tmp_path / "scripts")
    (tools := tmp_path / ".venv" / "bin").mkdir(parents=True)
    for name, body in {"pip": 'echo "$@"', "python": f'exec {sys.executable} -S "$@"'}.items():
        (tools / name).write_text(f"#!/bin/sh\n{body}\n")
        (tools / name).chmod(0o755)
    first = subprocess.check_output([tmp_path / "scripts/install.sh"], text=True).splitlines()[0]
    constraints = (CHECKOUT / "constraints.txt").read_text().splitlines()
    assert (
        first.split()[2] == next(each for each in constraints if each.startswith("torch==")) + build
    )
    assert first.endswith("/whl/cu126 --no-deps") == bool(build)


def publish(index, name, version, requires=()):
    """An empty wheel, listed with its metadata beside it, as PyTorch's index lists them."""
    (folder := index / name.replace("_", "-")).mkdir(parents=True)
    file, info = f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    metadata += "".join(f"Requires-Dist: {each}\n" for each in requires)
    with zipfile.ZipFile(folder / file, "w") as wheel:
        wheel.writestr(f"{info}/METADATA", metadata)
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    (folder / f"{file}.metadata").write_text(metadata)
    listed = 'data-dist-info-metadata="true"' if index.name == "pytorch" else ""
    (folder / "index.html").write_text(f'<!DOCTYPE html><a href="{file}" {listed}>{file}</a>')


@pytest.mark.slow
def test_an_old_pip_can_install_the_build_for_cuda_12(tmp_path):
    """Python 3.11.7 and Debian 12 bring a pip that takes `typing_extensions` for another name."""
    publish(tmp_path / "pytorch", "torch", f"{builds.TESTED_TORCH}+cu126", ["typing-extensions"])
    publish(tmp_path / "pypi", "typing_extensions", "4.15.0")
    publish(tmp_path / "pytorch", "typing_extensions", "4.16.0")
    venv.create(tmp_path / "venv")
    bundled = [Path(ensurepip.__file__).parent / "_bundled", Path("/usr/share/python-wheels")]
    pip = next(wheel for folder in bundled for wheel in folder.glob("pip-*.whl"))
    local = {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": (tmp_path / "pypi").as_uri()}
    local |= {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_CACHE_DIR": "1"}
    for arguments in builds.pip_installs("cu126"):
        words = re.sub(r"https://\S+", (tmp_path / "pytorch").as_uri(), arguments).split()
        program = [tmp_path / "venv/bin/python", pip / "pip", "install", *words]
        subprocess.run(program, env=local, check=True)
    installed = {path.name for path in tmp_path.glob("venv/lib/*/site-packages/*.dist-info")}
    assert installed == {"torch-2.13.0+cu126.dist-info", "typing_extensions-4.15.0.dist-info"}


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="needs a machine with no card")
def test_the_doctor_gives_the_command_and_an_old_driver_stops_training(machine, tmp_path):
    doctor = command("doctor", "--processes=1", "--json", env=machine([TITAN]))
    fix = json.loads(doctor.output)["findings"][0]["fix"]
    assert "torch==2.13.0+cu126 --index-url" in fix
    assert re.findall(r"pip install (.*?)(?: &&|`)", fix) == builds.pip_installs("cu126")
    old = machine([TITAN], "470.256.02")
    train(tmp_path / "run", "hardware=auto", env=old).require(2, "Driver 470.256.02: is too old")


def scripted(monkeypatch, program):
    monkeypatch.setattr(probe, "module_command", lambda *_: [sys.executable, "-S", "-uc", program])
    return probe.run_probe(GLOO, [probe.ProbeRank(0, 2, "cpu", 1)], deadline=1.5)


def test_a_failed_probe_keeps_nccls_own_words(monkeypatch):
    program = "import os; print('h:1 NCCL', os.environ['NCCL_DEBUG'], 'Cuda failure 217'); 1 / 0"
    assert "NCCL says: Cuda failure 217" in scripted(monkeypatch, program).failure


def test_a_slow_link_passes_as_long_as_it_moves(monkeypatch):
    program = (
        "import time\nfor _ in range(10): print('part done'); time.sleep(0.2)\nprint('seconds 2')"
    )
    assert scripted(monkeypatch, program).seconds == 2
