import numpy as np
import pytest

from unet3d.data.phantom import draw_phantom


@pytest.fixture(scope="session")
def phantoms():
    """(160, depth, height, width) in HU."""
    drawn = [draw_phantom(5, index, (10, 32, 48))[0].voxels[0] for index in range(160)]
    return np.clip(drawn, -1000, 1000)
