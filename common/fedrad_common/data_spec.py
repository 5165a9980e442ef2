"""What a task reads from a site's data: scans, labels and targets."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum


@dataclass(frozen=True)
class LabelSchema:
    """Maps the values of a mask to the output channels of a network.

    Channel 0 is the background. The labels follow in the order of `names_by_value`.
    """

    names_by_value: Mapping[int, str] = field(default_factory=dict)
    allows_other_values: bool = False  # True: unlisted mask values are background, not errors

    @property
    def names(self) -> list[str]:
        """The label names, in channel order."""
        return list(self.names_by_value.values())

    @property
    def values(self) -> list[int]:
        """The mask values, in channel order."""
        return list(self.names_by_value)


class RoiFormat(StrEnum):
    """How a site specifies the region of interest of a case."""

    MASK = "mask"  # a mask file, SEG or RTSTRUCT
    CROP = "crop"  # the image is a 2D crop of the region, and may be a PNG, JPEG or BMP file
    POINT = "point"  # a table row with the world coordinates of a lesion


@dataclass(frozen=True)
class CaseClassTarget:
    """One `BinaryLabel` per case, from `column`. Cases without a value are skipped."""

    column: str


@dataclass(frozen=True)
class LesionClassTarget:
    """One `BinaryLabel` per lesion, from `column` of its own row or of its case's row.

    A lesion may lack the value or the mask. A scan with neither a mask nor a point is taken to be
    centred on one lesion, unless the site annotates its other scans that way.
    """

    column: str


type Target = CaseClassTarget | LesionClassTarget


class BinaryLabel(IntEnum):
    """The value of a `CaseClassTarget` or a `LesionClassTarget`."""

    NEGATIVE = 0
    POSITIVE = 1

    @property
    def is_positive(self) -> bool:
        """The stratum for splits and folds. Every type of `TargetValue` defines it."""
        return self is BinaryLabel.POSITIVE


type TargetValue = BinaryLabel


@dataclass(frozen=True, kw_only=True)
class DataSpec:
    """The data that a study requires, independent of any site's storage and naming."""

    modality: str | None = None
    series: tuple[str, ...] = ()  # words of the DICOM series description, one entry per channel
    channel_count: int | None = None  # if known, decides whether a `_0001` suffix is a channel
    label_schema: LabelSchema = field(default_factory=LabelSchema)
    roi_formats: tuple[RoiFormat, ...] = (RoiFormat.MASK,)
    target: Target | None = None  # None: the masks are the only ground truth
    covariates: tuple[str, ...] = ()  # numeric columns that the case table must have
    requires_ground_truth: bool = True  # False for prediction and conversion


# For commands that run without a study: every scan and annotation is listed, and none is required.
ANY_DATA = DataSpec(roi_formats=tuple(RoiFormat), requires_ground_truth=False)
