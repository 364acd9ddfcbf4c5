"""The kinds of model, one in each folder. `model_kind.py` has their interface."""

# Each module has a `KIND`. The first that suits a config or a request gets it.
KINDS = [
    "unet3d.kinds.atlas",
    "unet3d.kinds.lesions",
    "unet3d.kinds.autoencoder",
    "unet3d.kinds.cascade",
    "unet3d.kinds.translation",
    "unet3d.kinds.single",
]
