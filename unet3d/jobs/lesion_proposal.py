"""From an audit to the experiment file of a model that inserts lesions."""

from dataclasses import replace

from unet3d.checks.audit.experiment import lesion_yaml
from unet3d.checks.audit.length import fit_length
from unet3d.checks.audit.lesions import choose_block, choose_patch
from unet3d.checks.audit.result import Audit
from unet3d.config.schema import Config
from unet3d.data.findings import show_shape
from unet3d.jobs.proposal import (
    Proposal,
    Request,
    as_trained,
    costs_of,
    grid_spacing,
    length_notes,
    on_this_cpu,
)
from unet3d.runtime.memory import GIB


def propose_lesion_model(audit: Audit, given: Config, request: Request) -> Proposal:
    block = choose_block(grid_spacing(audit))
    if given.train.init_from:
        block = given.model.options["factors"]
    data = replace(audit.data, patch=choose_patch(audit.data.shape, block))
    if audit.survey.errors:
        data = replace(data, on_error="skip")
    model = replace(given.model, options=given.model.options | {"factors": block})
    config = replace(given, data=data, model=model)
    if request.card is None:
        config = on_this_cpu(config)
    gpu_gib = None if request.card is None else request.card.memory / GIB

    notes, timing = [f"patches of {show_shape(data.patch or ())} voxels around the lesions."], ""
    if request.seconds is not None:
        trained = as_trained(lesion_yaml(config, gpu_gib), [], request.config_dir)
        costs, method = costs_of(trained, audit, request)
        held_out = list(audit.sides.values()).count("validation")
        train = fit_length(trained, costs, held_out, request.seconds)
        timing, *warnings = length_notes(train, config.train, request.seconds, costs, method)
        config, notes = replace(config, train=train), [*notes, timing, *warnings]
    return Proposal(lesion_yaml(config, gpu_gib, timing), [], notes, False, request.seconds)
