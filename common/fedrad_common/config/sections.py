"""The sections of the study file."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    field_validator,
    model_validator,
)

from fedrad_common.errors import suggest_alternative
from fedrad_common.settings_file import CaseInsensitive, Section

CT_WINDOWS_HU = {
    "abdomen": (-160, 240),
    "bone": (-500, 1300),
    "brain": (0, 80),
    "lung": (-1000, 400),
}

MAX_FOLDS = 20

ProperFraction = Annotated[float, Field(ge=0, lt=1)]
NonNegative = Annotated[float, Field(ge=0)]
Millimetres = Annotated[float, Field(ge=0.01, le=100)]
LabelValue = Annotated[int, Field(ge=1, le=65535)]
PatchSide = Annotated[int, Field(ge=1, le=1024)]
Augmentation = Annotated[Literal["rotate", "zoom", "flip", "intensity", "noise"], CaseInsensitive]
OptimizerName = Annotated[Literal["adamw", "muon"], CaseInsensitive]
NormalizationMethod = Annotated[Literal["zscore", "nyul", "window"], CaseInsensitive]


class SplitSettings(Section):
    """The study key `split`: the fractions of each site's patients that do not train."""

    test: ProperFraction = 0.1
    validation: ProperFraction = 0.2  # of the patients left after the test set
    # With these, the test set is one fold of the patients. `compare --folds` sets them.
    folds: Annotated[int, Field(ge=2, le=MAX_FOLDS)] | None = None
    fold: Annotated[int, Field(ge=1)] | None = None

    @model_validator(mode="after")
    def _validate_fold(self) -> Self:
        is_valid_fold = self.folds and self.fold and self.fold <= self.folds
        if (self.folds or self.fold) and not is_valid_fold:
            raise ValueError("Give `folds` with a `fold` from 1 to that, or use `compare --folds`")
        return self


class FilterSettings(Section):
    """Filters on the scan's original grid, before profiling. Sigmas are in voxels."""

    denoise_sigma: Annotated[float, Field(ge=0, le=10)] = 0
    unsharp_sigma: Annotated[float, Field(ge=0, le=10)] = 0


class PreprocessingSettings(FilterSettings):
    """The study key `preprocessing`. The planner chooses the keys that are None."""

    normalisation: NormalizationMethod | None = None
    window: tuple[float, float] | None = None
    spacing: tuple[Millimetres, Millimetres, Millimetres] | None = None
    position_channels: bool | None = None

    @field_validator("window", mode="before")
    @classmethod
    def _resolve_window_name(cls, value: Any) -> Any:
        if isinstance(value, str) and value.lower() not in CT_WINDOWS_HU:
            raise ValueError(
                f"Give [low, high] in HU or a name. {suggest_alternative(value, CT_WINDOWS_HU)}"
            )
        return CT_WINDOWS_HU[value.lower()] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _validate_window(self) -> Self:
        if self.window and self.window[0] >= self.window[1]:
            raise ValueError("Give the window as [low, high], not as level and width")
        if self.window and self.normalisation not in (None, "window"):
            raise ValueError(f"Remove the window, or `normalisation: {self.normalisation}`")
        return self


class TrainingSettings(Section):
    """The study key `training`. The planner chooses the keys that are None."""

    patch_size: tuple[PatchSide, PatchSide, PatchSide] | None = None
    image_size: Annotated[int, Field(ge=16, le=512, multiple_of=16)] | None = None
    batch_size: Annotated[int, Field(ge=1, le=4096)] | None = None
    samples_per_case: Annotated[int, Field(ge=1, le=10_000)] | None = None
    learning_rate: Annotated[float, Field(gt=0, le=1)] | None = None
    weight_decay: NonNegative = 0.01
    foreground_share: Annotated[float, Field(ge=0, le=1)] = 0.7
    augmentation: list[Augmentation] = Field(default=["rotate", "zoom", "intensity", "noise"])
    mixed_precision: bool = True
    plan_for: Literal["cpu", "cuda"] | None = None
    optimizer: OptimizerName | None = None
    server_momentum: Annotated[float, Field(ge=0, le=0.99)] | None = None
    validation_interval: Annotated[int, Field(ge=1)] | None = None
    update_range: Annotated[float, Field(ge=1, le=2**30)] = 128


class LossSettings(Section):
    """The study key `loss`."""

    cross_entropy: bool = True
    part_weights: dict[str, NonNegative] = Field(default={})
    focal_gamma: Annotated[float, Field(ge=0, le=5)] = 2
    positive_weight: Annotated[float, Field(gt=0, lt=1)] | None = None
    label_smoothing: Annotated[float, Field(ge=0, le=0.5)] | None = None
    heteroscedastic: bool | None = None


class DifferentialPrivacySettings(Section):
    """The study key `privacy.dp`. `epsilon` is the budget of all rounds together."""

    epsilon: Annotated[float, Field(ge=0.1, le=100)]
    delta: Annotated[float, Field(ge=1e-9, le=0.01)] = 1e-5
    unit: Annotated[Literal["patient", "site"], CaseInsensitive] = "patient"
    clip: Annotated[float, Field(ge=1e-6, le=1e6)] | None = None
    sample_rate: Annotated[float, Field(ge=0.001, le=1)] | None = None
    steps_per_round: Annotated[int, Field(ge=1, le=1000)] | None = None

    @model_validator(mode="after")
    def _validate_unit(self) -> Self:
        if self.unit == "site" and (self.sample_rate or self.steps_per_round):
            raise ValueError("`sample_rate` and `steps_per_round` are for `unit: patient` only")
        return self


class PrivacySettings(Section):
    """The study key `privacy`."""

    secure_aggregation: bool | None = None  # None: enabled if the study allows it
    dp: DifferentialPrivacySettings | None = None
