"""SimpleITK in a process of its own, because its parsers can abort or spin on a damaged file.

Reads one JSON request. Writes one JSON line, then raw voxels if any were asked for.
"""

import json
import os
import sys
from pathlib import Path
from typing import IO, Any

import SimpleITK as sitk

from unet3d.runtime.signals import die_with_parent


def _reader(path: str, codec: str) -> Any:
    reader = sitk.ImageFileReader()
    reader.SetImageIO(codec)
    # By descriptor where Python can spell a name that the C++ side cannot.
    if path != path.encode(errors="replace").decode():
        folder, name = os.path.split(path)
        path = f"/proc/self/fd/{os.open(folder, os.O_RDONLY)}/{name}"
    reader.SetFileName(path)
    return reader


def _header(path: str, codec: str) -> dict[str, Any]:
    try:
        reader = _reader(path, codec)
        reader.ReadImageInformation()
        voxel = sitk.Image([1, 1], reader.GetPixelID())
    except (RuntimeError, TypeError) as error:
        return {"error": str(error).strip().splitlines()[-1]}
    return {
        "size": reader.GetSize(),
        "spacing": reader.GetSpacing(),
        "origin": reader.GetOrigin(),
        "direction": reader.GetDirection(),
        "components": reader.GetNumberOfComponents(),
        "complex": "complex" in voxel.GetPixelIDTypeAsString(),
        "voxel_bytes": voxel.GetSizeOfPixelComponent(),
    }


def _write_voxels(paths: list[str], codec: str, output: IO[bytes]) -> None:
    for path in paths:
        try:
            image = _reader(path, codec).Execute()
        except RuntimeError as error:
            sys.exit(f"{Path(path).name}: {str(error).strip().splitlines()[-1]}")
        voxels = sitk.GetArrayViewFromImage(image)
        output.write(json.dumps([voxels.dtype.str, voxels.size]).encode() + b"\n")
        output.write(voxels.data)


def main() -> None:
    die_with_parent()
    request = json.load(sys.stdin)
    with os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)  # The libraries print complaints to standard output.
        if request["voxels"]:
            _write_voxels(request["paths"], request["codec"], output)
        else:
            headers = [_header(path, request["codec"]) for path in request["paths"]]
            output.write(json.dumps(headers).encode())


if __name__ == "__main__":
    main()
