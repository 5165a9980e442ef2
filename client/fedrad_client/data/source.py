"""The interface through which a site's cases are listed."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from fedrad_client.data.cases import Case
from fedrad_common.data_spec import DataSpec
from fedrad_common.errors import InvalidInputError, ValidationIssue

log = logging.getLogger("fedrad")

MAX_LOGGED_SKIP_COUNT = 20


@dataclass
class CaseListing:
    """The cases of a data source, with its validation issues and the items that were skipped."""

    cases: list[Case] = field(default_factory=list)
    issues: list[ValidationIssue] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # each with its reason
    # Skipped series without a mask, of patients who have another series with one.
    unlabeled_series: list[Case] = field(default_factory=list)
    value_names: dict[int, str] = field(default_factory=dict)  # of mask values, from dataset.json
    has_points: bool = False  # whether a table gives lesion positions

    def add_issue(self, case_id: str, cause: str, remedy: str) -> None:
        """Record a validation issue of one case."""
        self.issues.append(ValidationIssue(f"case {case_id}", cause, remedy))

    @contextmanager
    def collect_issue(self, location: str) -> Iterator[None]:
        """Catch an `InvalidInputError`, and record it as an issue at `location`."""
        try:
            yield
        except InvalidInputError as error:
            self.issues.append(error.to_issue(location))

    def log_skipped(self) -> None:
        """Log the first `MAX_LOGGED_SKIP_COUNT` skipped items, and the number of the rest."""
        for item in self.skipped[:MAX_LOGGED_SKIP_COUNT]:
            log.info("Skipped: %s", item)
        remaining_count = len(self.skipped) - MAX_LOGGED_SKIP_COUNT
        if remaining_count > 0:
            log.info("Skipped %d more, which `fedrad client check --json` lists", remaining_count)


class DataSource(Protocol):
    """A store of scans and annotations, such as a directory."""

    @property
    def name(self) -> str:
        """The name to use in messages."""

    def list_cases(self, spec: DataSpec) -> CaseListing:
        """List the cases that match `spec`, sorted by id, without reading their voxels.

        Invalid entries are returned as issues. Raises `UserError` if the source is inaccessible.
        """

    def save_cache(self) -> None:
        """Persist the content ids computed so far, so that a restart need not recompute them."""
