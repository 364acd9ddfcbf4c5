"""The recipe of MONAI's 3D DDPM tutorial, on MONAI's own network, schedulers and inferer.

It predicts the noise on a scaled linear schedule, with Adam and no average of the weights. A CPU
cannot take one step of the tutorial's network in the time that we have, so this one is narrower,
and has a smaller batch and a higher learning rate to suit.
"""

import time

import torch
import torch.nn.functional as F
from monai.inferers import DiffusionInferer
from monai.networks.nets import DiffusionModelUNet
from monai.networks.schedulers import DDIMScheduler, DDPMScheduler
from torch import Tensor

TUTORIAL_WIDTH, WIDTH = 256, 16
BATCH, LEARNING_RATE, SAMPLING_STEPS = 2, 1e-3, 20
TIMESTEPS = 1000
SCHEDULE = {"schedule": "scaled_linear_beta", "beta_start": 0.0005, "beta_end": 0.0195}


def network_of(width: int) -> DiffusionModelUNet:
    return DiffusionModelUNet(
        spatial_dims=3,
        in_channels=1,
        out_channels=1,
        channels=(width, width, 2 * width),
        attention_levels=(False, False, True),
        num_head_channels=(0, 0, 2 * width),
        num_res_blocks=2,
        norm_num_groups=min(32, width // 2),
    )


def train(scans: Tensor, seconds: float) -> DiffusionModelUNet:
    """`scans` are (scan, 1, depth, height, width), in [0, 1]. `seconds` are of CPU time."""
    network, end = network_of(WIDTH), time.process_time() + seconds
    inferer = DiffusionInferer(DDPMScheduler(TIMESTEPS, **SCHEDULE))
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE)
    while time.process_time() < end:
        batch = scans[torch.randint(len(scans), (BATCH,))]
        noise, times = torch.randn_like(batch), torch.randint(TIMESTEPS, (BATCH,))
        F.mse_loss(inferer(batch, network, noise, times), noise).backward()
        optimizer.step()
        optimizer.zero_grad()
    return network.eval()


@torch.no_grad()
def sample(network: DiffusionModelUNet, shape: torch.Size, count: int) -> Tensor:
    scheduler = DDIMScheduler(TIMESTEPS, **SCHEDULE)
    scheduler.set_timesteps(SAMPLING_STEPS)
    inferer, batches = DiffusionInferer(scheduler), torch.randn(count, *shape).split(BATCH)
    return torch.cat([inferer.sample(noise, network, verbose=False) for noise in batches])


@torch.no_grad()
def seconds_a_pass_at_full_width(shape: torch.Size) -> float:
    network, began = network_of(TUTORIAL_WIDTH), time.process_time()
    network(torch.randn(1, *shape), torch.zeros(1))
    return time.process_time() - began
