"""The study file: the coordinator's settings. The planner chooses whatever it omits."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import yaml
from pydantic import (
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    ValidationError,
    field_validator,
    model_validator,
)

from fedrad_common.aggregation.masking import MIN_MASKED_SITES
from fedrad_common.aggregation.sums import Sums
from fedrad_common.config.sections import (
    LabelValue,
    LossSettings,
    PreprocessingSettings,
    PrivacySettings,
    SplitSettings,
    TrainingSettings,
)
from fedrad_common.config.subgroups import Subgroups, get_group_names
from fedrad_common.data_spec import DataSpec
from fedrad_common.disclosure import Disclosure
from fedrad_common.errors import UserError, ValidationIssue, format_count
from fedrad_common.registry import Entry, NetworkEntry, StrategyEntry, TaskEntry, get_entry
from fedrad_common.settings_file import (
    CaseInsensitive,
    Duration,
    Name,
    NameList,
    NestedIssuesError,
    Section,
    StringList,
    convert_validation_error,
    normalize_keys,
    read_mapping,
    set_key,
    validate_section,
)
from fedrad_common.storage import write_text

if TYPE_CHECKING:
    from fedrad_common.metrics.calibration import Calibration
    from fedrad_common.metrics.summary import Summary
    from fedrad_common.tasks.definition import TaskDefinition

MAX_SITES = 100
# A study may set one of these keys only if its `TaskDefinition.study_keys` lists it.
TASK_SPECIFIC_KEYS = (
    "target",
    "clinical",
    "classifier",
    "preprocessing.normalisation",
    "preprocessing.spacing",
    "preprocessing.position_channels",
    "training.patch_size",
    "training.image_size",
    "loss.part_weights",
    "loss.positive_weight",
    "loss.label_smoothing",
    "loss.heteroscedastic",
)


def _get_entry_for_validator(entry_type: type[Entry], name: Any) -> Any:
    """Call `get_entry`, converting its error to the `ValueError` that pydantic collects."""
    try:
        return get_entry(entry_type, name)
    except UserError as error:
        raise ValueError(str(error)) from None


def _get_task_options_type(task_name: object) -> type[Section]:
    try:
        return get_entry(TaskEntry, str(task_name)).load_definition().options
    except UserError:  # the validator of `task` reports it
        return Section


class EntrySelection(Section):
    """A registry entry with its options, written as `name` or `{name: ..., option: ...}`."""

    model_config = ConfigDict(extra="allow")
    entry_type: ClassVar[type[Entry]]

    name: str

    @property
    def options(self) -> dict[str, Any]:
        """The validated options, including defaults other than None."""
        return dict(self.model_extra or {})

    @model_validator(mode="before")
    @classmethod
    def _expand_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        entry = _get_entry_for_validator(self.entry_type, self.name)
        self.name = entry.name
        try:
            options = entry.options.model_validate(self.options)
        except ValidationError as error:
            raise NestedIssuesError(list(convert_validation_error(error, entry.options))) from None
        self.__pydantic_extra__ = options.model_dump(exclude_none=True)
        return self


class NetworkSelection(EntrySelection):
    """The study key `network`."""

    entry_type = NetworkEntry


class StrategySelection(EntrySelection):
    """The study key `strategy`."""

    entry_type = StrategyEntry


class Study(Section):
    """A study's settings. `Study.load` reads them from a file, `Study.from_dict` from Python.

    Top-level keys that are not fields are validated against the task's `TaskDefinition.options`.
    """

    model_config = ConfigDict(extra="allow")

    version: Annotated[int, Field(ge=1, le=1)] = 1
    name: Name
    task: str
    modality: Literal["MR", "CT"] | None = None
    series: StringList = Field(default=[])
    labels: Annotated[dict[LabelValue, str], Field(max_length=255)] = Field(default={})
    target: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    clinical: Annotated[StringList, Field(max_length=200)] = Field(default=[])
    subgroups: Subgroups = Field(default={})
    classifier: Annotated[Literal["network", "elm"], CaseInsensitive] | None = None
    other_labels: Annotated[Literal["error", "background"], CaseInsensitive] = "error"
    network: NetworkSelection | None = None
    strategy: StrategySelection = Field(default_factory=lambda: StrategySelection(name="fedavg"))
    sites: Annotated[list[Name], Field(min_length=1, max_length=MAX_SITES)] | None = None
    validation_only: Annotated[NameList, Field(max_length=MAX_SITES)] = Field(default=[])
    dirichlet: Annotated[float, Field(ge=0.001, le=1e6)] | None = None
    participation: Annotated[float, Field(gt=0, le=1)] = 1
    quorum: Annotated[int, Field(ge=1, le=MAX_SITES)] | None = None
    deadline: Duration = 3600
    rounds: Annotated[int, Field(ge=1, le=100_000)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    split: SplitSettings = SplitSettings()
    preprocessing: PreprocessingSettings = PreprocessingSettings()
    training: TrainingSettings = TrainingSettings()
    loss: LossSettings = LossSettings()
    privacy: PrivacySettings = PrivacySettings()

    @classmethod
    def load(cls, path: Path | str, overrides: Mapping[str, Any] | None = None) -> Self:
        """Read a study file. `overrides` has dotted keys, such as `training.batch_size`.

        Raises `UserError` with every invalid key.
        """
        return cls.from_dict(read_mapping(Path(path)), overrides, str(path))

    @classmethod
    def from_dict(
        cls,
        settings: Mapping[str, Any],
        overrides: Mapping[str, Any] | None = None,
        source: str = "The study",
    ) -> Self:
        """Validate `settings` with `overrides` applied. Errors are reported about `source`."""
        merged_settings = deepcopy(dict(settings))
        for key, value in (overrides or {}).items():
            set_key(merged_settings, key, value)
        return validate_section(cls, merged_settings, source)

    def save(self, path: Path) -> None:
        """Write the study as YAML, including its defaults."""
        settings = self.model_dump(mode="json", exclude_none=True)
        settings["labels"] = self.labels  # JSON mode converts the integer keys to strings
        write_text(path, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))

    def with_sites(self, sites: list[str]) -> Self:
        """Return a copy whose `sites` are the training sites among `sites`.

        The copy is validated again, because some settings depend on the number of sites.
        """
        training_sites = [site for site in sites if site not in self.validation_only]
        if not training_sites:
            raise UserError("Every site is for validation only. Add one that trains.")
        return self.from_dict(self.model_dump() | {"sites": training_sites})

    @property
    def label_names(self) -> list[str]:
        """The label names, in the order of the network's outputs after the background."""
        return list(self.labels.values())

    @property
    def subgroup_names(self) -> dict[str, list[str]]:
        """The group names of each column under `subgroups`."""
        return {column: get_group_names(values) for column, values in self.subgroups.items()}

    @property
    def task_entry(self) -> TaskEntry:
        return get_entry(TaskEntry, self.task)

    @property
    def task_definition(self) -> TaskDefinition:
        return self.task_entry.load_definition()

    @property
    def network_entry(self) -> NetworkEntry | None:
        """None if the task's planner chooses the network."""
        return get_entry(NetworkEntry, self.network.name) if self.network else None

    @property
    def strategy_entry(self) -> StrategyEntry:
        return get_entry(StrategyEntry, self.strategy.name)

    @property
    def entries(self) -> list[Entry]:
        """The entries of the task, the strategy and, if the study names one, the network."""
        entries = (self.task_entry, self.network_entry, self.strategy_entry)
        return [entry for entry in entries if entry]

    @property
    def entry_versions(self) -> dict[str, int]:
        """The versions of the task, network and strategy, which all participants must share."""
        return {entry.name: entry.version for entry in self.entries}

    @property
    def data_spec(self) -> DataSpec:
        """The scans, labels and targets that the task reads at each site."""
        return self.task_definition.get_data_spec(self)

    @property
    def disclosures(self) -> list[Disclosure]:
        """The data that the strategy and the task send in addition to updates and score sums."""
        return [
            *self.strategy_entry.list_disclosures(self),
            *self.task_definition.list_disclosures(self),
        ]

    @property
    def releases_images(self) -> bool:
        """Whether sites send generated images."""
        return any(item.policy_key == "allow_generated_images" for item in self.disclosures)

    @property
    def pools_data(self) -> bool:
        """Whether a site reads other sites' data directories, which requires a simulation."""
        return self.strategy_entry.pools_data or self.dirichlet is not None

    @property
    def effective_classifier(self) -> str:
        """The classifier that converts the network's output to a site's final risk."""
        return self.classifier or self.strategy_entry.classifier

    @property
    def is_personalized(self) -> bool:
        """Whether each site is tested with its own model."""
        strategy = self.strategy_entry
        has_site_classifier = self.effective_classifier != "network"
        return strategy.personal or not strategy.shared_model or has_site_classifier

    @property
    def has_patient_dp(self) -> bool:
        return self.privacy.dp is not None and self.privacy.dp.unit == "patient"

    @property
    def planning_split(self) -> Literal["train", "validation"]:
        """The split that the fingerprint covers.

        Under DP, no statistic of the training patients may leave without noise. Noisy histograms
        of a few dozen patients would cost epsilon and give a poor plan.
        """
        return "validation" if self.privacy.dp else "train"

    @property
    def planning_split_name(self) -> str:
        """`planning_split` as an adjective for messages."""
        return self.planning_split.replace("train", "training")

    @property
    def unmaskable_reason(self) -> str | None:
        """Why secure aggregation cannot apply, or None if it can."""
        strategy = self.strategy_entry
        if strategy.pools_data or not strategy.works_on_sums:
            return f"the strategy '{strategy.name}' needs single sites' models"
        if self.sites and len(self.sites) < MIN_MASKED_SITES:
            return f"it has {format_count(len(self.sites), 'site')}, and masking requires three"
        return None

    @property
    def is_masked(self) -> bool:
        """Whether the study uses secure aggregation."""
        return self.privacy.secure_aggregation is not False and not self.unmaskable_reason

    def get_task_options[S: Section](self, options_type: type[S]) -> S:
        """Return the task's own keys as `options_type`, which is its `TaskDefinition.options`."""
        return options_type.model_validate(self.model_extra)

    def summarize_sums(self, sums: Sums) -> Summary | None:
        """Return the task's scores, or None if `sums` is empty or covers no case."""
        return self.task_definition.summarize_sums(self, sums) if sums else None

    def fit_calibration(self, sums: Sums) -> Calibration | None:
        """Return the task's calibration from its validation `sums`, or None if it uses none."""
        return self.task_definition.fit_calibration(self, sums)

    def get_score(self, summary: Mapping[str, Any] | None) -> float | None:
        """Return the task's selection metric from `summary`, if defined. Higher is better."""
        return summary.get(self.task_definition.selection_metric) if summary else None

    @field_validator("task")
    @classmethod
    def _validate_task(cls, name: str) -> str:
        return _get_entry_for_validator(TaskEntry, name).name

    @field_validator("modality", mode="before")
    @classmethod
    def _normalize_modality(cls, value: Any) -> Any:
        return str(value).strip().upper().replace("MRI", "MR")

    @field_validator("labels", mode="before")
    @classmethod
    def _remove_background_label(cls, labels: Any) -> Any:
        if not isinstance(labels, dict):
            raise ValueError("Give each mask value with its name, as in {1: head, 2: body}")
        for value, name in labels.items():
            if name is None:
                raise ValueError(f"'{value}' has no name. Put a space after each colon")
        return {
            value: name
            for value, name in labels.items()
            if (str(value), str(name).lower()) != ("0", "background")
        }

    @field_validator("labels")
    @classmethod
    def _require_unique_label_names(cls, labels: dict[int, str]) -> dict[int, str]:
        names = {name.strip().lower() for name in labels.values()} - {""}
        if len(names) < len(labels):
            raise ValueError("Give each label a unique name")
        return {value: labels[value].strip() for value in sorted(labels)}

    @model_validator(mode="after")
    def _apply_default_strategy(self) -> Self:
        if "strategy" not in self.model_fields_set:
            self.strategy = StrategySelection(name=self.task_definition.default_strategy)
        return self

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        issues = [
            *self._find_entry_issues(),
            *self.task_definition.validate_study(self),
            *self._find_privacy_issues(),
        ]
        if issues:
            raise NestedIssuesError(issues)
        return self

    # Declared last, so that it encloses the other validators and reports their errors with its own.
    @model_validator(mode="wrap")
    @classmethod
    def _validate_task_options(cls, value: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(value, dict):
            return handler(value)
        settings = normalize_keys(value)
        options = {key: settings.pop(key) for key in list(settings) if key not in cls.model_fields}
        options_type = _get_task_options_type(settings.get("task"))
        option_issues = []
        try:
            options = options_type.model_validate(options).model_dump(exclude_none=True)
        except ValidationError as error:
            option_issues = list(convert_validation_error(error, cls, options_type))
        try:
            study = handler(settings | options)
        except ValidationError as error:
            issues = [*convert_validation_error(error, cls), *option_issues]
            raise NestedIssuesError(list(dict.fromkeys(issues))) from None
        if option_issues:
            raise NestedIssuesError(option_issues)
        return study

    def _find_entry_issues(self) -> Iterator[ValidationIssue]:
        definition = self.task_definition
        for key, entry in (("network", self.network_entry), ("strategy", self.strategy_entry)):
            if entry and entry.tasks is not None and self.task not in entry.tasks:
                cause = f"'{entry.name}' does not support the task '{self.task}'"
                yield ValidationIssue(key, cause, f"It is for: {', '.join(entry.tasks)}.")
        for key, remedy in definition.required_keys.items():
            if not attrgetter(key)(self):
                yield ValidationIssue(key, "it is missing", remedy)
        for key in TASK_SPECIFIC_KEYS:
            if key not in definition.study_keys and attrgetter(key)(self):
                yield ValidationIssue(key, f"the task '{self.task}' does not use it", "Remove it.")
        for column in self.subgroups.keys() & definition.subgroups.keys():
            cause = "the task already has a subgroup of that name"
            yield ValidationIssue(f"subgroups.{column}", cause, "Remove it, or rename the column.")
        if self.validation_only and not self.strategy_entry.shared_model:
            cause = f"the strategy '{self.strategy.name}' has no shared model to send to them"
            remedy = "Remove it, or choose another strategy."
            yield ValidationIssue("validation_only", cause, remedy)

    def _find_privacy_issues(self) -> Iterator[ValidationIssue]:
        dp, strategy = self.privacy.dp, self.strategy_entry
        if self.privacy.secure_aggregation and self.unmaskable_reason:
            yield ValidationIssue(
                "privacy.secure_aggregation",
                f"the study cannot be masked: {self.unmaskable_reason}",
                "Change that or, if each site's policy allows it, remove the key.",
            )
        if self.quorum and self.is_masked and self.quorum < MIN_MASKED_SITES:
            cause = f"{self.quorum} is too few for a masked sum"
            yield ValidationIssue("quorum", cause, f"Give at least {MIN_MASKED_SITES}.")
        if self.quorum and self.sites and self.quorum > len(self.sites):
            site_count = format_count(len(self.sites), "site")
            cause = f"it is {self.quorum}, and the study has {site_count}"
            yield ValidationIssue("quorum", cause, "Lower it.")
        if dp and not (strategy.allows_dp and (strategy.shared_model or dp.unit == "patient")):
            cause = f"it cannot protect each {dp.unit} under the strategy '{strategy.name}'"
            yield ValidationIssue("privacy.dp", cause, "Choose another strategy, such as fedavg.")
        if self.has_patient_dp and self.training.samples_per_case:
            cause = "patient-level DP uses Poisson sampling of patients instead"
            remedy = "Remove it, or set `privacy.dp.steps_per_round`."
            yield ValidationIssue("training.samples_per_case", cause, remedy)
