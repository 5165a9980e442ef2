"""`metrics.json`: the scores of each finished round and of the final test.

This file, not the event log, is the record of finished rounds, because it can be replaced
atomically after the round's checkpoint has been written.
"""

from typing import Any, ClassVar

from pydantic import BaseModel

from fedrad_common.aggregation.updates import FixedPointEncoding
from fedrad_common.config.sections import DifferentialPrivacySettings
from fedrad_common.metrics.calibration import Calibration
from fedrad_common.privacy.accounting import GaussianSteps
from fedrad_common.storage import Migrations, VersionedModel, add_fields


class Scores(BaseModel):
    """The task's summaries of one validation or test."""

    pooled: dict[str, Any] | None = None
    # None for a site that has no patients in the split, or whose scores were not disclosed.
    sites: dict[str, dict[str, Any] | None] = {}
    absent: list[str] = []


class TrainingResult(BaseModel):
    """The training part of a round."""

    trained: list[str]  # the sites whose updates were aggregated
    absent: list[str] = []
    loss: float | None  # None if the sites release no loss, as under DP
    masked: bool = False
    ring: FixedPointEncoding | None = None
    largest_change: float | None = None  # the maximum magnitude of the mean update
    graph: dict[str, dict[str, float]] | None = None  # mixing weights, by recipient and source


class RoundResult(TrainingResult):
    """A finished round. Rounds are numbered from 1."""

    round: int
    seconds: float
    validation: Scores
    best_round: int  # among the rounds up to this one


class PrivacyExpenditure(BaseModel):
    """The privacy budget that a site has spent on this run."""

    epsilon: float
    delta: float
    history: list[GaussianSteps]


class PrivacyRecord(BaseModel):
    """The privacy mechanisms that the run has used."""

    secure_aggregation: bool = False  # True only if every round was masked
    dp: DifferentialPrivacySettings | None = None  # as the study requested
    sites: dict[str, PrivacyExpenditure] = {}


class Traffic(BaseModel):
    """The bytes that a site has downloaded and uploaded."""

    down: int = 0
    up: int = 0


class Metrics(VersionedModel):
    """The content of `metrics.json`. `test` is set when the run finishes."""

    migrations: ClassVar[Migrations] = {1: add_fields(calibration=None, traffic={})}

    version: int = 2
    rounds: list[RoundResult] = []  # noqa: RUF012
    calibration: Calibration | None = None
    test: Scores | None = None
    privacy: PrivacyRecord = PrivacyRecord()
    traffic: dict[str, Traffic] = {}  # noqa: RUF012

    @property
    def best_round(self) -> int:
        """The number of the best round, or 0 before the first has finished."""
        return self.rounds[-1].best_round if self.rounds else 0

    @property
    def minutes(self) -> float:
        """The total duration of the finished rounds."""
        return sum(result.seconds for result in self.rounds) / 60

    @property
    def best(self) -> RoundResult:
        """The best round. Raises `IndexError` before the first has finished."""
        return self.rounds[self.best_round - 1]
