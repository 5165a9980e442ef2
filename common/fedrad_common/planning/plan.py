"""The plan: every setting that training and prediction need, with nothing left open.

Triples run along the patient's axes: right-left, front-back, foot-head.
"""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from fedrad_common.aggregation.sums import Sums
from fedrad_common.config.sections import FilterSettings, NormalizationMethod, OptimizerName
from fedrad_common.config.study import Study
from fedrad_common.errors import UserError, format_count
from fedrad_common.networks.shape import NetworkShape
from fedrad_common.privacy.accounting import GaussianSteps, calibrate_noise_multiplier
from fedrad_common.storage import JsonObject, Migrations, VersionedModel, add_fields

DP_SAMPLE_RATE = 0.25
DP_STEPS_PER_ROUND = 4
MAX_PATIENTS_PER_STEP = 64
GRADIENT_CLIP = 0.1  # under nearly every gradient's norm, so that each patient counts in full
UPDATE_CLIP = 2.0
MAX_NOISE_DEVIATIONS = 9


class Capacity(BaseModel):
    """A site's device type, and its free memory."""

    device: Literal["cpu", "cuda"]
    memory_gb: float


class IntensityWindow(BaseModel):
    """Values are clipped to `low` and `high`, and then scaled by `mean` and `deviation`."""

    low: float
    high: float
    mean: float
    deviation: float


class PreprocessingPlan(BaseModel):
    """How a canonical scan is filtered, resampled and normalized."""

    filters: FilterSettings
    spacing_mm: tuple[float, float, float]
    normalisation: NormalizationMethod
    windows: list[IntensityWindow | None] = []  # per channel; one without a window is z-scored
    landmarks: list[list[float]] = []  # Nyul-Udupa's standard scale, per channel
    zscore_excludes_air: bool = False
    position_channels: bool = False  # three more channels, with each voxel's coordinates


class NetworkPlan(BaseModel):
    """The registered network, with the arguments of its builder."""

    name: str
    options: dict[str, Any]
    shape: NetworkShape


class SchedulePlan(BaseModel):
    """How the sites and the server optimize, and when they validate."""

    optimizer: OptimizerName = "adamw"
    # The fraction of the run after which the learning rate falls linearly. None: a cosine.
    decay_start: Annotated[float, Field(ge=0, lt=1)] | None = None
    # The same at every site, so that none waits for a larger one. None: `samples_per_case` decides.
    steps_per_round: Annotated[int, Field(ge=1)] | None = None
    server_momentum: Annotated[float, Field(ge=0, lt=1)] = 0
    validation_interval: Annotated[int, Field(ge=1)] = 1  # in rounds
    early_stopping_rounds: int | None = None  # the run ends this many rounds after the best one


class TaskPlan(BaseModel):
    """The base class of a task's own planned values, which `Plan.task` stores as JSON."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        """Return the validated contents of `plan.task`."""
        return cls.model_validate(plan.task)


class PrivacyPlan(BaseModel):
    """A site checks these against the study's epsilon itself."""

    noise_multiplier: Annotated[float, Field(ge=0.01, le=1e6)]
    clip: Annotated[float, Field(ge=1e-6, le=1e6)]
    sample_rate: Annotated[float, Field(gt=0, le=1)] = 1
    steps_per_round: Annotated[int, Field(ge=1, le=1000)] = 1

    def get_steps(self, study: Study, rounds: int) -> GaussianSteps:
        """Return the steps that `rounds` rounds spend.

        The sampling of sites amplifies nothing, since the server knows which sites train.
        """
        if study.has_patient_dp:
            return GaussianSteps(
                self.noise_multiplier, self.sample_rate, rounds * self.steps_per_round
            )
        return GaussianSteps(self.noise_multiplier, 1.0, rounds)


def _move_task_fields(fields: JsonObject) -> JsonObject:
    """Migrate from version 2, which had every task's fields. The default schedule is its recipe."""
    fields = dict(fields)
    one_piece_parts = fields.pop("one_piece_parts")
    lesions = fields.pop("lesions")
    is_nodule_plan = fields.pop("own_voxels")
    segmentation = {
        "connected_labels": one_piece_parts,
        "is_target_centered": False,
        "has_strong_augmentation": False,
        "mirror_axes": [],
    }
    return fields | {"task": {} if is_nodule_plan else lesions or segmentation}


class Plan(VersionedModel):
    """`plan.json`, which is also part of every model and request."""

    migrations: ClassVar[Migrations] = {
        1: add_fields(dp=None, lesions=None, own_voxels=False),
        2: _move_task_fields,
    }

    version: int = 3
    sized_for: Capacity
    modality: Literal["MR", "CT"]
    preprocessing: PreprocessingPlan
    network: NetworkPlan
    patch_size: tuple[int, int, int]
    # The network accepts any size that these divide. None: only `patch_size`.
    patch_multiple: tuple[int, int, int] | None
    batch_size: int  # under patient-level DP, of one patient's patches
    samples_per_case: int  # in each round
    learning_rate: float
    rounds: int
    schedule: SchedulePlan = SchedulePlan()
    dp: PrivacyPlan | None = None
    task: dict[str, JsonValue] = Field(default={})  # the fields of the task's `TaskPlan`

    @property
    def scan_channels(self) -> int:
        """The number of input channels that come from the scan."""
        return self.network.shape.in_channels - 3 * self.preprocessing.position_channels

    @property
    def patch_size_text(self) -> str:
        """The patch size in the form `64x64x32`."""
        return "x".join(map(str, self.patch_size))

    @property
    def channel_names(self) -> list[str]:
        """A name for each input channel of the network."""
        positions = [
            f"position along {axis}" for axis in "xyz"
        ] * self.preprocessing.position_channels
        return [*(f"channel {n}" for n in range(self.scan_channels)), *positions]

    def get_update_range(self, study: Study) -> float:
        """Return the largest change of a weight in one round, including site-level DP noise."""
        update_noise = None if study.has_patient_dp else self.dp
        deviation = 2 * update_noise.clip * update_noise.noise_multiplier if update_noise else 0
        return min(study.training.update_range + MAX_NOISE_DEVIATIONS * deviation, 2**30)

    def describe(self, study: Study) -> str:
        """Return a summary in one line."""
        inputs = study.task_definition.describe_input(self)
        return (
            f"{self.network.name} on {inputs}, {format_count(self.rounds, 'round')}, "
            f"sized for {self.sized_for.device}"
        )


def create_plan(study: Study, fingerprint: Sums, capacity: Capacity, site_count: int) -> Plan:
    """Return the task's plan, adjusted for the strategy, the study's schedule keys and DP."""
    plan = study.task_definition.create_plan(study, fingerprint, capacity, site_count)
    strategy = study.strategy_entry
    if not study.training.learning_rate:
        plan.learning_rate = float(f"{plan.learning_rate * strategy.learning_rate_factor:.6g}")
    _apply_schedule_settings(plan.schedule, study)
    if study.privacy.dp:
        plan.dp = _plan_privacy(study, plan.rounds, float(fingerprint["cases"]) / site_count)
    return plan


def _apply_schedule_settings(schedule: SchedulePlan, study: Study) -> None:
    settings = study.training
    schedule.optimizer = settings.optimizer or schedule.optimizer
    schedule.validation_interval = settings.validation_interval or schedule.validation_interval
    if settings.server_momentum is not None:
        schedule.server_momentum = settings.server_momentum
    if not study.strategy_entry.allows_server_momentum:
        if settings.server_momentum:
            raise UserError(
                f"training.server_momentum is {settings.server_momentum}, but the strategy "
                f"{study.strategy.name} does not use it. Remove the key."
            )
        schedule.server_momentum = 0


def _plan_privacy(study: Study, rounds: int, patients_per_site: float) -> PrivacyPlan:
    dp = study.privacy.dp
    assert dp
    rate, steps, clip = 1.0, 1, UPDATE_CLIP
    if dp.unit == "patient":
        default_rate = min(DP_SAMPLE_RATE, MAX_PATIENTS_PER_STEP / patients_per_site)
        rate = dp.sample_rate or float(f"{default_rate:.2g}")
        steps, clip = dp.steps_per_round or DP_STEPS_PER_ROUND, GRADIENT_CLIP
    return PrivacyPlan(
        noise_multiplier=calibrate_noise_multiplier(dp.epsilon, dp.delta, rate, rounds * steps),
        clip=dp.clip or clip,
        sample_rate=rate,
        steps_per_round=steps,
    )
