"""From an audit to the experiment file of a model that inserts lesions."""

from dataclasses import replace

from unet3d.kinds.lesions.proposal import choose_block, choose_patch
from unet3d.checks.audit.result import Audit
from unet3d.config.schema import Config
from unet3d.data.findings import show_shape
from unet3d.jobs.propose.sizing import Proposal, Request, grid_spacing, with_length


def propose_lesion_model(audit: Audit, given: Config, request: Request) -> Proposal:
    block = choose_block(grid_spacing(audit))
    if given.train.init_from or "model.factors" in request.asked:
        block = given.model.options["factors"]
    data = replace(audit.data, patch=choose_patch(audit.data.shape, block))
    if audit.survey.errors:
        data = replace(data, on_error="skip")
    model = replace(given.model, options=given.model.options | {"factors": block})
    sized = with_length(replace(given, data=data, model=model), audit, request)
    patches = f"patches of {show_shape(sized.config.data.patch or ())} voxels around the lesions."
    return replace(sized, notes=[patches, *sized.notes])
