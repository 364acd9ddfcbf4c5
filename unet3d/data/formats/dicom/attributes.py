"""The attributes that tell a series' volumes apart, and those that say what its values are.

An enhanced file keeps them for each frame in functional groups, and a classic one at its top.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from pydicom.dataset import Dataset
from pydicom.multival import MultiValue

# Each attribute, with the path to it in a functional group. Those that count passes come first.
_CONTENT, _CARDIAC = ["FrameContentSequence"], ["CardiacSynchronizationSequence"]
_BREATH, _DIFFUSION = ["RespiratorySynchronizationSequence"], ["MRDiffusionSequence"]
_PATHS = {
    "AcquisitionNumber": _CONTENT,
    "FrameAcquisitionNumber": _CONTENT,
    "TemporalPositionIdentifier": _CONTENT,
    "TemporalPositionIndex": _CONTENT,
    "StackID": _CONTENT,
    "NominalPercentageOfCardiacPhase": _CARDIAC,
    "TriggerTime": _CARDIAC,
    "EchoNumbers": [],
    "ImageType": [],
    "ConvolutionKernel": ["CTReconstructionSequence"],
    "EchoTime": [],
    "EffectiveEchoTime": ["MREchoSequence"],
    "InversionTime": [],
    "InversionTimes": ["MRModifierSequence"],
    "FlipAngle": ["MRTimingAndRelatedParametersSequence"],
    "DiffusionBValue": _DIFFUSION,
    "DiffusionGradientOrientation": [*_DIFFUSION, "DiffusionGradientDirectionSequence"],
    "ASLContext": ["MRArterialSpinLabelingSequence"],
    "SequenceName": [],
    "KVP": ["CTXRayDetailsSequence"],
    "MonoenergeticEnergyEquivalent": ["MultienergyCTCharacteristicsSequence"],
    "SliceThickness": ["PixelMeasuresSequence"],
    "ContrastBolusAgent": [],
    "FilterType": ["CTXRayDetailsSequence"],
    "ImageComments": [],
    "RepetitionTime": ["MRTimingAndRelatedParametersSequence"],
    "NominalCardiacTriggerDelayTime": _CARDIAC,
    "NominalPercentageOfRespiratoryPhase": _BREATH,
    "NominalRespiratoryTriggerDelayTime": _BREATH,
    "DimensionIndexValues": _CONTENT,
    "ImageIndex": [],
    "FrameReferenceTime": [],
    "FrameAcquisitionDateTime": _CONTENT,
    "AcquisitionDate": [],
    "AcquisitionTime": [],
    "ContentDate": [],
    "ContentTime": [],
}
# Classic files seldom have the standard's attributes for diffusion.
_GRADIENT = ("gradient x", "gradient y", "gradient z")
_PRIVATE = {
    "SIEMENS": {"DiffusionBValue": 0x0019100C, "DiffusionGradientOrientation": 0x0019100E},
    "GE": {"DiffusionBValue": 0x00431039, "GE image type": 0x0043102F}
    | dict(zip(_GRADIENT, range(0x001910BB, 0x001910BE), strict=True)),
    "PHILIPS": {"DiffusionBValue": 0x20011003}
    | dict(zip(_GRADIENT, range(0x200510B0, 0x200510B3), strict=True)),
}
DIMENSIONS = (*_PATHS, *_GRADIENT, "FrameType", "ComplexImageComponent", "GE image type")
# These may differ from slice to slice within one volume, and then still put the passes in order.
ORDINALS = tuple(
    name for name in DIMENSIONS if re.search("Time|Date|Index|Number|Temporal|Percentage", name)
)
# These too may differ within one volume, and then say nothing.
LOOSE = ("FlipAngle", "ImageComments", "RepetitionTime", "SliceThickness")
_FRAME_TYPES = ("CTImageFrameTypeSequence", "MRImageFrameTypeSequence", "PETFrameTypeSequence")


class Quantity(StrEnum):
    """What an image holds. Each value completes the sentence "It is ..."."""

    SCAN = "a scan"
    SCOUT = "a scout image"
    PROJECTION = "a projection"
    MATERIAL_MAP = "a material map, whose values are not HU"
    MOSAIC = "a Siemens mosaic, with many slices in each picture"
    PHASE = "a phase map"
    COMPLEX_PART = "the real or imaginary part of a complex image"
    PARAMETER_MAP = "a computed map, as of diffusion, relaxation or perfusion, or a subtraction"
    UNCORRECTED = "a PET without attenuation correction"

    @property
    def is_usable(self) -> bool:
        """Whether a model could be trained on it, by a user who means to."""
        return self not in (self.SCOUT, self.PROJECTION, self.MATERIAL_MAP, self.MOSAIC)


_WORDS = {
    Quantity.SCOUT: "LOCALIZER",
    Quantity.MOSAIC: "MOSAIC",
    Quantity.PROJECTION: "MIP|MINIP|M(IN|AX)[ _]IP|VOLUME_RENDER|PROJECTION IMAGE",
    Quantity.MATERIAL_MAP: "MAT_(SPECIFIC|FRACTIONAL|VALUE_BASED)|EFF_ATOMIC_NUM|ELECTRON_DENSITY",
    Quantity.PARAMETER_MAP: (
        "E?ADC(_MAP)?|FA|DIFFUSION_(MAP|ANISO)|(T1|T2|R2|T2_STAR|R2_STAR|B0|B1|FIELD)[ _]MAP|"
        "R?CB[FV]|R?MTT|R?TTP|SUB|SUBTRACTION"
    ),
}
_MR_WORDS = {
    Quantity.PHASE: "P|PHASE|PHASE MAP|VELOCITY( MAP)?",
    Quantity.COMPLEX_PART: "R|I|REAL|IMAGINARY",
}
_GE_PARTS = {"1": "PHASE", "2": "REAL", "3": "IMAGINARY"}
OTHER_UNITS = ("MGML", "Z_EFF", "ED", "EDW", "PCT")  # Of dual-energy maps.


def within(data: Dataset, *sequences: str) -> Iterator[Dataset]:
    """Yield the items at the end of a path of nested sequences."""
    for item in data.get(sequences[0]) or ():
        yield from within(item, *sequences[1:]) if sequences[1:] else [item]


def _as_text(value: Any) -> str:
    if isinstance(value, MultiValue | list):
        return "\\".join(map(_as_text, value))
    if isinstance(value, int | float):  # So that 1000 and 1000.0 are one value.
        return f"{value:.10g}"
    return "" if value is None else str(value).strip(" \0").upper()


@dataclass(frozen=True)
class FrameAttributes:
    data: Dataset
    groups: Sequence[Dataset]  # The frame's own functional groups, and then the shared ones.

    def value(self, keyword: str, *path: str) -> Any:
        items = [item for group in self.groups for item in within(group, *path)] if path else []
        return next((each.get(keyword) for each in (*items, self.data) if keyword in each), None)

    def _text(self, keyword: str, *path: str) -> str:
        try:
            return _as_text(self.value(keyword, *path))
        except ValueError:  # Text where a number belongs.
            return ""

    def _frame_type(self, keyword: str) -> str:
        texts = (self._text(keyword, sequence) for sequence in _FRAME_TYPES)
        # An enhanced file's top level says MIXED where its frames differ.
        return next((text for text in texts if text not in ("", "MIXED")), "")

    def _private(self) -> dict[str, str]:
        maker = re.match(r"[A-Z]*", self._text("Manufacturer"))
        tags = _PRIVATE.get(maker[0] if maker else "", {})
        values = {name: self.data[tag].value for name, tag in tags.items() if tag in self.data}
        return {name: _as_text(value) for name, value in values.items()}

    def dimensions(self) -> dict[str, str]:
        """Return those of `DIMENSIONS` that the frame has."""
        texts = {keyword: self._text(keyword, *path) for keyword, path in _PATHS.items()}
        texts |= {name: self._frame_type(name) for name in ("FrameType", "ComplexImageComponent")}
        return self._private() | {name: text for name, text in texts.items() if text}

    def _is_in_hu(self) -> bool:
        unit = self._text("RescaleType", "PixelValueTransformationSequence")
        mapped = self._text(
            "CodeValue", "RealWorldValueMappingSequence", "MeasurementUnitsCodeSequence"
        )
        if unit in OTHER_UNITS or re.search(r"G */ *(ML|CM|CC)", unit):  # As in mg/cm3.
            return False
        return unit == "HU" or mapped in ("", "[HNSF'U]")

    def quantity(self) -> Quantity:
        modality, patterns = self._text("Modality"), dict(_WORDS)
        words = (self._frame_type("FrameType") or self._text("ImageType")).split("\\")
        words.append(self._frame_type("VolumeBasedCalculationTechnique"))
        if modality == "MR":
            patterns |= _MR_WORDS
            words.append(self._frame_type("ComplexImageComponent"))
            words.append(_GE_PARTS.get(self._private().get("GE image type", ""), ""))
        for quantity, pattern in patterns.items():
            if any(re.fullmatch(pattern, word) for word in words):
                return quantity
        if modality == "CT" and not self._is_in_hu():
            return Quantity.MATERIAL_MAP
        corrections = self._text("CorrectedImage")  # If it is empty, they are unknown.
        lacks_correction = bool(corrections) and "ATTN" not in corrections
        if modality == "PT" and (lacks_correction or self._text("AttenuationCorrected") == "NO"):
            return Quantity.UNCORRECTED
        return Quantity.SCAN
