"""The constrained types of the config's keys, and the marks that say how a key may change."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    FiniteFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from unet3d.runtime.plugins import TARGET


class Mark(Enum):
    """A key has its section's marks too. Of the first two, its own wins."""

    FIXED = auto()  # A run cannot be resumed with another value.
    FREE = auto()
    PER_MACHINE = auto()  # The ranks of a job may differ in it.
    PATH = auto()  # It is taken as typed, and not parsed by Hydra.


def rule(test: Callable[[Any], object], words: str) -> AfterValidator:
    """Declare a constraint that pydantic lacks, such as one among the items of a list."""

    def check(value: Any) -> Any:
        if not test(value):
            raise ValueError(f"Use {words}")
        return value

    return AfterValidator(check)


# YAML reads `yes` as true, which is no number, and a label named 3 as a number.
_NO_BOOL = BeforeValidator(lambda value: str(value) if isinstance(value, bool) else value)
Whole = Annotated[int, _NO_BOOL]
Real = Annotated[FiniteFloat, _NO_BOOL]
Text = Annotated[str, BeforeValidator(lambda v: str(v) if isinstance(v, int | float) else v)]

Count = Annotated[PositiveInt, _NO_BOOL]
CountOrZero = Annotated[NonNegativeInt, _NO_BOOL]
Positive = Annotated[Real, Field(gt=0)]
NotNegative = Annotated[Real, Field(ge=0)]
Probability = Annotated[Real, Field(ge=0, le=1)]
Fraction = Annotated[Real, Field(ge=0, lt=1)]
TWO, THREE = Field(min_length=2, max_length=2), Field(min_length=3, max_length=3)
Sides = Annotated[list[Count], THREE]
OptionalPath = Annotated[Annotated[Text, rule(str.strip, "a path, or null")] | None, Mark.PATH]


def is_wrong_type(problem: Mapping[str, Any]) -> bool:
    """Tell a value of the wrong type from one that is out of range, in pydantic's errors."""
    return problem["type"].endswith(("_type", "_parsing", "_from_float", "missing"))


class Section:
    """A run's stored values may be out of range, since a later release may be stricter."""

    @field_validator("*", mode="wrap")
    @classmethod
    def _check(cls, value: Any, validate: Callable[[Any], Any], info: ValidationInfo) -> Any:
        try:
            return validate(value)
        except ValidationError as error:
            is_stored = (info.context or {}).get("stored")
            if not is_stored or any(map(is_wrong_type, error.errors())):
                raise
            return value


@dataclass
class Plugin(Section):
    """A section that names a class with `_target_`. `options` holds its undeclared keys."""

    class_name: Text | None
    options: dict[str, Any]

    def settings(self) -> dict[str, Any]:
        return as_written(vars(self).items())


def as_written(items: Any) -> dict[str, Any]:
    section = dict(items)
    if "class_name" not in section:
        return section
    target, options = section.pop("class_name"), section.pop("options")
    return {TARGET: target, **section, **options}
