"""Print digests of the losses and samples of smoke runs: python -m scripts.fingerprint [NAME...]

It covers each kind of model, condition and space. Run it before and after a refactoring, on one
machine, and compare the two outputs with diff.
"""

import hashlib
import os
import sys
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np

from tests.support import limbs
from tests.support.runs import metrics
from tests.support.scans import as_mr, save, scan

BRIEF = ("experiment=smoke", "hardware=cpu", "data.root=cases.csv", "train.steps=3")
SPACED = ("data.spacing=[16,21.33,24]",)
STAGES = (
    *("data.shape=[8,16,24]", "cascade.factors=[[1,2,2],[2,2,2]]", "cascade.steps=[3]"),
    *("cascade.widths=[4,8]", "cascade.blocks=1", "cascade.patch=[2,3,3]", "cascade.batch_size=2"),
    *("cascade.sampling_steps=2", "data.limit=3"),
)
SCAN, MASK, REGION = "--scans=ct/0.nii.gz", "--masks=masks/0.nii.gz", "--regions=region.nii.gz"
LIMB = ("--scans=limbs/imagesTr/limb0_0000.nii.gz", "--masks=limbs/labelsTr/limb0.nii.gz")
# Each run's overrides, and the flags of each of its sampling commands.
RUNS = {
    "none": ((), [(), (SCAN, MASK, "--strength=0.5"), (SCAN, REGION)]),
    "spaced": (SPACED, [("--scans=short.nii.gz", "--extend=superior=30"), (SCAN, REGION, MASK)]),
    "mask": (("condition=mask", *SPACED), [(MASK,), (MASK, "--deform=9"), (SCAN, MASK, REGION)]),
    "joint": (("condition=joint", "diffusion=v"), [(), (SCAN, REGION), (SCAN, MASK, REGION)]),
    "class": (("condition=class", "diffusion=flow"), [("--class=a", "--guidance=2")]),
    "inpaint": (("condition=inpaint", "space=wavelet"), [(SCAN, REGION)]),
    "patches": (("data.patch=[4,8,8]", "train.optimizer=muon"), [()]),
    "mr": (("data.root=mr", "data.modality=mr"), [("--scans=mr/0.nii.gz", "--strength=0.5")]),
    "autoencoder": (("train.part=autoencoder", "autoencoder.widths=[4,4]"), []),
    "latent": (("space=latent", "space.autoencoder=autoencoder", "diffusion=v"), [()]),
    "translation": (
        ("condition=image", "data.source_modality=mr", *SPACED),
        [("--sources=mr/0.nii.gz", MASK)],
    ),
    "thick": (
        ("condition._target_=unet3d.ThickSlices", "condition.thickness=2", *SPACED),
        [("--sources=thick.nii.gz", MASK)],
    ),
    "cascade": (("condition=joint", *STAGES), [(), ("--sources=coarse.nii.gz", MASK)]),
    "lesions": ((), [(*LIMB, "--volume=0.4")]),
}


def write_inputs():
    rows, turned = ["image,source,mask,class"], np.array([[1, -1], [0, 1], [2, -1]])
    for index in reversed(range(6)):
        values, labels, affine = scan(index)
        save(Path(f"ct/{index}.nii.gz"), values, affine, turned)
        save(Path(f"masks/{index}.nii.gz"), labels, affine, turned)
        save(Path(f"mr/{index}.nii.gz"), 700 * as_mr(values), affine)
        rows.append(f"ct/{index}.nii.gz,mr/{index}.nii.gz,masks/{index}.nii.gz,{'ab'[index % 2]}")
    Path("cases.csv").write_text("\n".join(rows))
    region = np.zeros_like(labels)
    region[20:28, 12:20, 4:8] = 1
    save(Path("region.nii.gz"), region, affine, turned)
    save(Path("short.nii.gz"), values[:, :, 2:8], affine, turned)
    save(Path("thick.nii.gz"), values[:, :, ::4], affine @ np.diag([1, 1, 4, 1]), turned)
    save(Path("coarse.nii.gz"), values[::4, ::4, ::3], affine @ np.diag([4, 4, 3, 1]), turned)
    limbs.write_limbs(Path("limbs"), range(3))


def digest(*parts):
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def volumes_in(folder):
    for path in sorted(Path(folder).rglob("*.nii.gz")):
        image = nib.load(path)
        yield from (np.asarray(image.dataobj).tobytes(), image.affine.tobytes())


def main(names):
    from tests.support.forked import command  # It keeps the environment that it is imported in.

    write_inputs()
    for name in names:
        overrides, samples = RUNS[name]
        recipe = (*limbs.RECIPE, "data.root=limbs") if name == "lesions" else BRIEF
        command("train", *recipe, *overrides, f"run.dir={name}").require(0)
        runs = sorted(path.parent for path in Path(name).rglob("metrics.jsonl"))
        losses = [(line["loss"], line.get("val_loss")) for run in runs for line in metrics(run)]
        print(name, "losses", digest(repr(losses).encode()), flush=True)
        for number, flags in enumerate(samples):
            out = f"{name}-{number}"
            command("sample", name, "--count=1", "--allow-copies", f"--out={out}", *flags).require(
                0
            )
            print(name, *flags, digest(*volumes_in(out)), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"XDG_CACHE_HOME": folder, "COMPOSED_CONFIGS": folder, "OMP_NUM_THREADS": "1"}
        os.environ["PYTHONPATH"] = str(Path.cwd())
        os.chdir(folder)
        main(sys.argv[1:] or RUNS)
