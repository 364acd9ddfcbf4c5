"""A pretrained network's features of real scans and of samples, each computed only once."""

from collections.abc import Sequence
from functools import partial

from unet3d.evaluation.metrics.descriptors import Descriptors, describe_all, stack
from unet3d.evaluation.metrics.extractors import PretrainedNetwork
from unet3d.evaluation.scans import Scan
from unet3d.evaluation.stored import digest_of, remembered
from unet3d.runtime.console import progress_bar
from unet3d.structs import Geometry


def _key(network: PretrainedNetwork, scans: Sequence[Scan], geometry: Geometry) -> object:
    return network.digest, geometry.modality.value, digest_of(scan.load() for scan in scans)


def real_features(
    network: PretrainedNetwork, scans: Sequence[Scan], geometry: Geometry
) -> Descriptors:
    """Each scan's are stored apart, since other counts of samples call for other scans."""
    rows = []
    with progress_bar("Measuring real scans", len(scans), "scan") as bar:
        for scan in scans:
            compute = partial(network.describe, scan.load(), geometry)
            rows.append(remembered([scan], _key(network, [scan], geometry), compute))
            bar.update()
    return dict(sorted(stack(rows).items()))


def sample_features(
    network: PretrainedNetwork, samples: Sequence[Scan], real: Sequence[Scan], geometry: Geometry
) -> Descriptors:
    """A sample may be a copy, so they are kept no longer than any of the `real` scans is."""
    compute = partial(describe_all, samples, geometry, "synthetic", network.describe)
    return remembered(real, _key(network, samples, geometry), compute)
