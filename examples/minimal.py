"""Train a 3D diffusion model on a folder of CT scans, and write one sample.

    unet3d phantom --out phantoms
    accelerate launch examples/minimal.py phantoms/imagesTr

This is the whole method. The trainer adds what a real run needs: checks of the data, resuming, a
moving average of the weights, a watchdog, and the screen for copies. Without that screen, treat
the sample as patient data.
"""

import argparse
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from diffusers import DDPMScheduler
from torch.utils.data import DataLoader, RandomSampler

from unet3d import UNet3DModel, VolumePipeline

SHAPE = (16, 32, 32)  # Depth, height and width.
LOW, HIGH = -1000, 1000  # The Hounsfield units that become -1 and 1.
BATCH_SIZE = 4


def load(path):
    """Return a scan as (1, depth, height, width) in [-1, 1], and its voxels' size in mm."""
    image = nib.as_closest_canonical(nib.load(path))  # Every scan then faces the same way.
    hu = torch.from_numpy(image.get_fdata(dtype=np.float32).T.copy())
    scaled = 2 * (hu.clamp(LOW, HIGH) - LOW) / (HIGH - LOW) - 1
    resized = F.interpolate(scaled[None, None], SHAPE, mode="area")[0]
    field_of_view = np.multiply(image.shape, image.header.get_zooms())[::-1]
    return resized, field_of_view / SHAPE


def loss_of(unet, scheduler, x_0):
    """Add noise to clean volumes, and have the network predict v (Salimans and Ho, 2022)."""
    t = torch.randint(len(scheduler), (len(x_0),), device=x_0.device)
    noise = torch.randn_like(x_0)
    alpha_bar = scheduler.alphas_cumprod.to(x_0.device)[t].view(-1, 1, 1, 1, 1)
    alpha, sigma = alpha_bar.sqrt(), (1 - alpha_bar).sqrt()
    x_t = alpha * x_0 + sigma * noise
    v = alpha * noise - sigma * x_0
    return F.mse_loss(unet(x_t, t).sample, v)


def train(unet, scheduler, scans, steps, accelerator):
    draws = steps * BATCH_SIZE * accelerator.num_processes
    loader = DataLoader(scans, BATCH_SIZE, sampler=RandomSampler(scans, num_samples=draws))
    optimizer = torch.optim.AdamW(unet.parameters(), lr=2e-3)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    unet, optimizer, loader = accelerator.prepare(unet, optimizer, loader)
    for step, x_0 in enumerate(loader, start=1):
        loss = loss_of(unet, scheduler, x_0)
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        decay.step()
        if step % 50 == 0 or step == steps:
            accelerator.print(f"Step {step}: loss {loss.item():.4f}")


def main():
    parser = argparse.ArgumentParser(description="Train a small 3D diffusion model, and sample.")
    parser.add_argument("folder", type=Path, help="a folder of NIfTI files")
    parser.add_argument("--steps", type=int, default=2000, help="some minutes on a CPU")
    parser.add_argument("--out", type=Path, default=Path("sample.nii.gz"))
    options = parser.parse_args()
    paths = sorted(options.folder.glob("[!.]*.nii*"))
    if not paths:
        parser.error(f"{options.folder} holds no .nii or .nii.gz file. Give the folder of scans.")
    if options.out.exists():
        parser.error(f"{options.out} exists. Choose another --out.")

    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    torch.manual_seed(accelerator.process_index)
    scans, spacings = zip(*map(load, paths), strict=True)
    unet = UNet3DModel(
        block_out_channels=(8, 16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        zero_init=True,
        input_skip=True,
    )
    scheduler = DDPMScheduler(beta_schedule="squaredcos_cap_v2", prediction_type="v_prediction")
    train(unet, scheduler, scans, options.steps, accelerator)

    if accelerator.is_main_process:
        # The pipeline runs the reverse process from noise, and converts the result to HU.
        spacing = np.median(spacings, axis=0).tolist()
        pipeline = VolumePipeline(unet, scheduler, SHAPE, spacing, window=(LOW, HIGH))
        (sample,) = pipeline(steps=50)
        sample.save(options.out)
        print(f"The sample is in {options.out}.")
    accelerator.end_training()


if __name__ == "__main__":
    main()
