"""A site's state directory. It is the source of truth; memory only caches it."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from fedrad_client.privacy.approvals import Approvals
from fedrad_client.settings import SETTINGS_FILE_NAME, SETTINGS_TEMPLATE, SiteSettings
from fedrad_common.errors import UserError, suggest_alternative
from fedrad_common.storage import create_private_directory, require_empty_directory, write_text

# Each directory of a study that `copy_results` copies, and its path in the output.
_RESULT_DIRECTORIES = {"results": "", "model": "model", "evaluation": "evaluation"}


@dataclass(frozen=True)
class SiteState:
    """The layout of the directory that `--state` names."""

    directory: Path

    @property
    def settings_file(self) -> Path:
        """The optional `site.yaml`."""
        return self.directory / SETTINGS_FILE_NAME

    @property
    def identity_file(self) -> Path:
        """The site's key and certificate."""
        return self.directory / "identity.json"

    @property
    def ledger_file(self) -> Path:
        """The privacy budget that the site has spent."""
        return self.directory / "ledger.json"

    @property
    def approvals_file(self) -> Path:
        """The studies that the site has approved."""
        return self.directory / "approvals.json"

    @property
    def error_file(self) -> Path:
        """The reason why the site last stopped. It may name cases, so it is never sent."""
        return self.directory / "problem.txt"

    @property
    def cache_directory(self) -> Path:
        """Preprocessed cases and indexes, which can be rebuilt."""
        return self.directory / "cache"

    @property
    def is_validation_only(self) -> bool:
        """Whether the latest invitation forbids training."""
        return Approvals.load_or_default(self.approvals_file).validation_only

    def create_directory(self) -> None:
        """Create the state directory, accessible only to the current user."""
        create_private_directory(self.directory)

    def load_settings(self) -> SiteSettings:
        """Read `site.yaml`, or return the defaults. Raises `UserError` if it is invalid."""
        return SiteSettings.load(self.settings_file)

    def write_settings_template(self) -> None:
        """Write a commented `site.yaml`. Raises `UserError` if one exists."""
        if self.settings_file.exists():
            raise UserError(f"{self.settings_file} already exists. Edit it, or delete it first.")
        self.create_directory()
        write_text(self.settings_file, SETTINGS_TEMPLATE, private=True)

    def get_study_directory(self, study_name: str) -> Path:
        """Return the directory with a study's splits, runs and latest results."""
        return self.directory / "studies" / study_name

    def get_data_directory(self, study_name: str, default: Path) -> Path:
        """Return the study's `data` in `site.yaml`, relative to this directory, or `default`."""
        configured = self.load_settings().get_study_settings(study_name).data
        return self.directory / configured if configured else default

    def get_run_directory(self, study_name: str, run_id: str) -> Path:
        """Return the directory with a run's checkpoints, masking key and results."""
        return self.get_study_directory(study_name) / "runs" / run_id

    def get_splits_file(self, study_name: str) -> Path:
        """Return the file that assigns the study's patients to splits."""
        return self.get_study_directory(study_name) / "splits.json"

    def check_exists(self) -> None:
        """Raise `UserError` unless a site has been initialised or started in this directory."""
        if not self.identity_file.exists() and not self.settings_file.exists():
            raise UserError(
                f"{self.directory} is not a site's state directory. "
                "Use the same `--state` as for `client start`."
            )

    def check_outside_data(self, data_directory: Path) -> None:
        """Raise `UserError` if this directory is inside `data_directory`."""
        if self.directory.resolve().is_relative_to(data_directory.resolve()):
            raise UserError(
                f"--state ({self.directory}) must be outside --data ({data_directory})."
            )

    def approve_studies(self, studies: list[str], *, validation_only: bool | None = None) -> None:
        """Approve the named studies or, if the list is empty, the next study that starts."""
        approvals = Approvals.load_or_default(self.approvals_file)
        approvals.studies = sorted({*approvals.studies, *studies})
        approvals.next_study = not studies
        if validation_only is not None:
            approvals.validation_only = validation_only
        approvals.save(self.approvals_file)

    def claim_approval(self, study_name: str) -> bool:
        """Return whether a study is approved. It consumes an approval of the next study."""
        approvals = Approvals.load_or_default(self.approvals_file)
        if approvals.next_study:
            self.approve_studies([study_name])
        return approvals.next_study or study_name in approvals.studies

    def copy_results(self, output_directory: Path, study_name: str | None = None) -> str:
        """Copy the model and site reports of a study, by default the latest, and return its name.

        Raises `UserError` if the study has not finished, or `output_directory` is not empty.
        """
        finished = self._list_finished_studies()
        if not finished:
            raise UserError(
                f"No study has finished at the site in {self.directory}. Try again later."
            )
        study_name = study_name or finished[-1]
        if study_name not in finished:
            suggestion = suggest_alternative(study_name, set(finished))
            raise UserError(f"No study '{study_name}' has finished here. {suggestion}")
        require_empty_directory(output_directory)
        for name, relative_path in _RESULT_DIRECTORIES.items():
            source = self.get_study_directory(study_name) / name
            if source.exists():
                shutil.copytree(source, output_directory / relative_path, dirs_exist_ok=True)
        return study_name

    def _list_finished_studies(self) -> list[str]:
        """Return the names of the studies that have results, oldest first."""
        patterns = ("studies/*/model/model.json", "studies/*/evaluation/report.html")
        paths = [path for pattern in patterns for path in self.directory.glob(pattern)]
        paths.sort(key=lambda path: path.stat().st_mtime)
        return [path.parents[1].name for path in paths]
