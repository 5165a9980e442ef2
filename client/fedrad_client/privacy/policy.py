"""The `policy` section of `site.yaml`: the limits that a site enforces on every study."""

from collections.abc import Iterable, Iterator
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, Field

from fedrad_common.aggregation.masking import MIN_MASKED_SITES
from fedrad_common.config.study import MAX_SITES, Study
from fedrad_common.disclosure import Disclosure
from fedrad_common.errors import format_count
from fedrad_common.name_normalization import normalize_name
from fedrad_common.settings_file import Section, StringList


def _normalize_fingerprints(values: list[str]) -> list[str]:
    fingerprints = [normalize_name(value) for value in values]
    for fingerprint in fingerprints:
        if len(fingerprint) != 64 or not set(fingerprint) <= set("0123456789abcdef"):
            raise ValueError("List the 64-digit key fingerprints that `fedrad client audit` shows")
    return fingerprints


class PolicyViolation(NamedTuple):
    """A requirement of a study that a policy forbids, with the setting that would allow it."""

    reason: str
    key: str
    value: bool | int | None  # None: remove the key

    @property
    def yaml_line(self) -> str:
        """The setting, as a line of `site.yaml`."""
        return f"{self.key}: {str(self.value).lower()}"

    @property
    def remedy(self) -> str:
        """The instruction for the site's operator."""
        if self.value is None:
            return f"To allow it, remove `{self.key}` from `policy` in site.yaml."
        return f"To allow it, put `{self.yaml_line}` under `policy:` in site.yaml."


class Policy(Section):
    """What a site allows. `docs/hospital.md` describes each key."""

    require_masking: bool = True
    min_sites: Annotated[int, Field(ge=MIN_MASKED_SITES, le=MAX_SITES)] = MIN_MASKED_SITES
    min_patients: Annotated[int, Field(ge=1, le=10**6)] = 5
    max_epsilon: Annotated[float, Field(gt=0, le=200)] | None = None
    delta: Annotated[float, Field(ge=1e-9, le=0.01)] = 1e-5
    allow_single_models: bool = False
    allow_generated_images: bool = False
    peers: Annotated[StringList, AfterValidator(_normalize_fingerprints)] = Field(default=[])

    @property
    def min_group_size(self) -> int:
        """The smallest masked group that this site takes part in."""
        return self.min_sites if self.require_masking else 2

    def find_violations(
        self, study: Study, training_patients: int | None = None
    ) -> Iterator[PolicyViolation]:
        """Yield each violation of this policy by training `study`.

        `training_patients` is the site's number of training patients, or None if not yet known.
        """
        yield from self._check_disclosures(study.disclosures)
        # A strategy that cannot be masked declares that, and needs `allow_single_models` instead.
        is_maskable = study.strategy_entry.works_on_sums
        if self.require_masking and is_maskable and not study.is_masked:
            cause = study.unmaskable_reason or "it turns secure aggregation off"
            yield PolicyViolation(f"the study is not masked: {cause}", "require_masking", False)
        site_count = len(study.sites or ())
        if self.require_masking and MIN_MASKED_SITES <= site_count < self.min_sites:
            yield PolicyViolation(f"the study has only {site_count} sites", "min_sites", site_count)
        if self.max_epsilon and not study.privacy.dp:
            yield PolicyViolation("the study has no differential privacy", "max_epsilon", None)
        yield from self._check_folds(study)
        sends_unmasked_update = study.strategy_entry.sends_model and not study.is_masked
        if sends_unmasked_update and training_patients and training_patients < self.min_patients:
            patients = format_count(training_patients, "patient")
            reason = f"its unmasked update would be computed from {patients}"
            yield PolicyViolation(reason, "min_patients", training_patients)

    def find_evaluation_violations(self, study: Study) -> Iterator[PolicyViolation]:
        """Yield each violation of this policy by testing a model of `study`."""
        yield from self._check_disclosures(
            item for item in study.disclosures if item.applies_to_evaluation
        )
        yield from self._check_folds(study)

    def _check_disclosures(self, disclosures: Iterable[Disclosure]) -> Iterator[PolicyViolation]:
        for disclosure in disclosures:
            if disclosure.policy_key and not getattr(self, disclosure.policy_key):
                yield PolicyViolation(disclosure.policy_reason, disclosure.policy_key, True)

    def _check_folds(self, study: Study) -> Iterator[PolicyViolation]:
        if self.max_epsilon and study.split.folds:
            reason = "folds test every patient, and scores have no noise"
            yield PolicyViolation(reason, "max_epsilon", None)
