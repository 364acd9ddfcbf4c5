"""Neutral names for the samples of patients' files. Their key stays in the run."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from unet3d.jobs.sample.requests import SampleRequest, index_of
from unet3d.runtime.errors import InputError, explained
from unet3d.runtime.formats import read_record, write_record
from unet3d.runtime.group import Group
from unet3d.runtime.outputs import claim_files

FORMAT_VERSION = 1
KEY = "anonymous-key.json"


def _neutral_names(run: Path, requests: Sequence[SampleRequest]) -> list[str]:
    """Return a name for each request. The same inputs get the same one in every command."""
    with claim_files(run, "RUN", [KEY]):
        key = {}
        if (run / KEY).exists():
            key = read_record(run / KEY, FORMAT_VERSION, ["inputs"])["inputs"]
        names, found = {frozenset(files.items()): name for name, files in key.items()}, []
        for request in requests:
            files = {role: str(path.resolve()) for role, path in request.files.items()}
            # At random, since a name that follows from the patient's could be guessed.
            name = names.setdefault(frozenset(files.items()), f"case_{secrets.token_hex(5)}")
            key[name] = files
            found.append(name)
        write_record(run / KEY, FORMAT_VERSION, {"inputs": key})
    return found


def anonymised(
    requests: Sequence[SampleRequest], run: Path | None, group: Group
) -> Sequence[SampleRequest]:
    """Every rank must call this. A sample without an input file has a neutral name already."""
    if not requests[0].files:
        return requests
    if run is None:
        raise InputError("--anonymous keeps its key in the model's run. Give the run folder.")
    names = group.on_main(explained()(lambda: _neutral_names(run, requests)))
    stems = [name + request.ending for name, request in zip(names, requests, strict=True)]
    # The index is in the sample's header, and so must not follow from the old name either.
    return [
        replace(request, stem=stem, index=index_of(stem), is_anonymous=True)
        for request, stem in zip(requests, stems, strict=True)
    ]
