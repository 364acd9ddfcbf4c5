"""Keep what is costly to compute from scans in their cache, since it is patient data too."""

import base64
import hashlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from unet3d.data.preparation.cache import Cache
from unet3d.evaluation.scans import Scan

FORMAT_VERSION = 1  # It is part of each entry's key. Raise it with any change to what is stored.

Arrays = dict[str, np.ndarray]


def digest_of(volumes: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for volume in volumes:
        digest.update(f"{volume.shape} {volume.dtype}".encode())
        digest.update(np.ascontiguousarray(volume).data)
    return digest.hexdigest()


def remembered(patients: Sequence[Scan], key: object, compute: Callable[[], Arrays]) -> Arrays:
    """Compute arrays only once. `key` must show in its repr all that they depend on.

    They are dropped with the cache, and once the file of one of the `patients` changes or is gone.
    """
    if not (cases := [scan.case for scan in patients if scan.case]):
        return compute()

    def as_text() -> str:
        arrays = {name: np.array(each, order="C") for name, each in compute().items()}
        return base64.b64encode(safetensors.numpy.save(arrays)).decode()

    cache, sources = Cache(Path(cases[0].path).parent), [Path(case.source) for case in cases]
    text = cache.remember(sources, f"evaluation {FORMAT_VERSION} {key!r}", as_text)
    return safetensors.numpy.load(base64.b64decode(text))
