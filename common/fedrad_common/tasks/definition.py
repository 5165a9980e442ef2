"""The half of a task that both the server and the sites use."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from fedrad_common.aggregation.sums import Sums
from fedrad_common.config.study import Study
from fedrad_common.data_spec import DataSpec, LabelSchema
from fedrad_common.disclosure import Disclosure
from fedrad_common.errors import ValidationIssue
from fedrad_common.metrics.summary import Summary
from fedrad_common.planning.plan import Capacity, Plan
from fedrad_common.settings_file import Section
from fedrad_common.statistics.metrics import MeanMetric, Metric

if TYPE_CHECKING:
    from torch import nn

    from fedrad_common.metrics.calibration import Calibration
    from fedrad_common.reporting.document import ReportSection, Table
    from fedrad_common.reporting.results import ReportResults
    from fedrad_common.statistics.results import StatisticalResults

LABELS_REQUIRED = {"labels": "Add at least one label, as in `labels: {1: head, 2: body}`."}
TARGET_REQUIRED = {"target": "Add the column of cases.csv to predict, as in `target: recurrence`."}


class TaskDefinition(ABC):
    """Declares a task's study keys, data, plan, metrics, disclosures and report.

    One stateless instance serves all studies. Loading a study imports its definition, so the
    module must not import torch, and imports SciPy and the reporting code inside methods.
    """

    options: ClassVar[type[Section]] = Section  # its own top-level study keys
    study_keys: ClassVar[tuple[str, ...]] = ()  # those of `TASK_SPECIFIC_KEYS` that it accepts
    required_keys: ClassVar[Mapping[str, str]] = LABELS_REQUIRED  # with the fix if one is missing
    default_strategy: ClassVar[str] = "fedavg"
    needs_calibration: ClassVar[bool] = False  # True: `fit_calibration` runs before the test

    selection_metric: ClassVar[str]  # the key of the summary that selects the best round
    headline_metrics: ClassVar[tuple[str, ...]] = ()  # open a report; default: `selection_metric`
    summary_columns: ClassVar[tuple[str, ...]] = ()  # of score tables; default: `selection_metric`
    row_keys: ClassVar[tuple[str, ...]] = ()  # the columns that distinguish one case's result rows
    # Columns of the result rows that are reported as subgroups, each with its groups.
    subgroups: ClassVar[Mapping[str, Sequence[str]]] = {}
    limitations: ClassVar[tuple[str, ...]] = ()  # sentences for the model card

    @abstractmethod
    def create_plan(
        self, study: Study, fingerprint: Sums, capacity: Capacity, site_count: int, /
    ) -> Plan:
        """Return the plan for the pooled `fingerprint`. Raises `UserError` for unusable data.

        The caller adds the strategy's learning rate factor and the DP settings.
        """

    @abstractmethod
    def get_metrics(self, study: Study) -> Sequence[Metric]:
        """Return the reported metrics. Their order determines the layout of the statistics sums."""

    @abstractmethod
    def summarize_sums(self, study: Study, sums: Sums) -> Summary | None:
        """Return the scores of validation or test `sums`, or None if they cover no case."""

    @abstractmethod
    def describe_output(self, study: Study) -> str:
        """Return a noun phrase for what the model predicts."""

    def validate_study(self, study: Study) -> Iterable[ValidationIssue]:
        """Return the issues of settings that are valid alone, but not together or for this task."""
        return ()

    def get_data_spec(self, study: Study) -> DataSpec:
        """Return the data to read at each site. The default is scans with masks."""
        label_schema = LabelSchema(study.labels, study.other_labels == "background")
        return DataSpec(
            modality=study.modality, series=tuple(study.series), label_schema=label_schema
        )

    def wrap_network(self, network: nn.Module, plan: Plan) -> nn.Module:
        """Return the module to train, given the output of the network entry's `build`."""
        return network

    def fit_calibration(self, study: Study, sums: Sums) -> Calibration | None:
        """Return the calibration for the validation `sums`, which may be empty."""
        return None

    def list_disclosures(self, study: Study) -> Iterable[Disclosure]:
        """Return the data sent in addition to the fingerprint, updates and sums of scores."""
        return ()

    def get_case_columns(self, study: Study) -> dict[str, str]:
        """Return the titles, by column name, of a site's table of cases, after `case_id`."""
        metrics = {m.name: m.title for m in self.get_metrics(study) if isinstance(m, MeanMetric)}
        return {key: key.capitalize() for key in self.row_keys} | metrics

    def describe_input(self, plan: Plan) -> str:
        """Return a noun phrase for the network's input, for the summary of `plan`."""
        spacing = "x".join(f"{mm:g}" for mm in plan.preprocessing.spacing_mm)
        return f"{plan.patch_size_text} patches of {spacing} mm voxels"

    def describe_metrics(self, study: Study) -> str:
        """Return the explanation of the scores, for the note under their table."""
        return ""

    def describe_validation(self, study: Study) -> str:
        """Return how validation differs from the test, for the note under the training curves."""
        return ""

    def build_score_tables(self, study: Study, results: StatisticalResults) -> list[Table]:
        """Return the tables of all methods' scores. The default lists every `MeanMetric`."""
        from fedrad_common.reporting.comparison import build_mean_table

        return [build_mean_table(study, results, "scores", "Scores")]

    def build_report_sections(self, study: Study, results: ReportResults) -> list[ReportSection]:
        """Return the task's sections, which follow the score tables in every kind of report."""
        return []
