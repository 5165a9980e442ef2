"""`site.yaml`: a site's policy and its data settings for each study. Every key is optional."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field

from fedrad_client.privacy.policy import Policy
from fedrad_client.sources.options import SourceOptions
from fedrad_common.config.study import Study
from fedrad_common.errors import UserError, suggest_alternative
from fedrad_common.name_normalization import normalize_name
from fedrad_common.settings_file import Section, StringList, read_mapping, validate_section

SETTINGS_FILE_NAME = "site.yaml"  # in the state directory
SETTINGS_TEMPLATE = """\
# This site's settings. All are optional. The policy shows its defaults, and a change applies from
# the next request. `studies` is read when a study starts.
policy:
  require_masking: true          # false: a study may read this site's own update, as with two sites
  min_sites: 3                   # minimum number of sites in a masked sum
  min_patients: 5                # minimum number of patients behind any value the server reads
  allow_single_models: false     # true: a strategy may take this site's own model and pass it on
  allow_generated_images: false  # true: a strategy may send images generated from the scans
  # max_epsilon: 10              # only studies with DP, up to this epsilon for all of them together
  # delta: 1.0e-5                # the delta at which that epsilon is computed
  # peers: [FINGERPRINT, ...]    # mask only with these keys, as `client audit` shows them

# studies:
#   pancreas-parts:                    # the study's name
#     data: /scans/pancreas            # instead of --data
#     series: t1_vibe|LAVA             # words in the series description, instead of the study's
#     structures:                      # this site's names for the study's labels
#       head: [Pankreaskopf, panc_hd]
#     ignore_structures: [BODY, Couch]
#     resample_masks: false            # true: resample a mask file that is on another grid
#     columns: {case_id: Fallnummer}   # this site's headers in cases.csv
#     exclude: [case-017, old/RS.dcm]  # case ids, or paths within the data directory
"""


class StudySettings(Section):
    """One entry under `studies`: where a study's data is, and how this site names it."""

    data: Path | None = None
    series: StringList = Field(default=[])
    structures: dict[str, StringList] = Field(default={})
    ignore_structures: StringList = Field(default=[])
    resample_masks: bool = False
    columns: dict[str, str] = Field(default={})
    exclude: StringList = Field(default=[])

    def get_source_options(self, study: Study) -> SourceOptions:
        """Return the data source's options. Raises `UserError` for a label that `study` lacks."""
        for name in self.structures:
            if normalize_name(name) not in map(normalize_name, study.label_names):
                raise UserError(
                    f"In site.yaml, `structures` has '{name}', which is not a label of the study. "
                    + suggest_alternative(name, study.label_names)
                )
        return SourceOptions(**self.model_dump(exclude={"data"}))


class SiteSettings(Section):
    """The contents of `site.yaml`."""

    version: Annotated[int, Field(ge=1, le=1)] = 1
    policy: Policy = Policy()
    studies: dict[str, StudySettings] = Field(default={})

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read `path`, or return the defaults if it is absent. Raises `UserError` if invalid."""
        return validate_section(cls, read_mapping(path), str(path)) if path.exists() else cls()

    def get_study_settings(self, study_name: str) -> StudySettings:
        """Return a study's settings, ignoring the case of its name, or the defaults."""
        by_name = {name.casefold(): settings for name, settings in self.studies.items()}
        return by_name.get(study_name.casefold(), StudySettings())


def load_source_options(study: Study | None, state_directory: Path | str | None) -> SourceOptions:
    """Return the source options for a command's `--study` and `--state`, outside a run.

    Raises `UserError` if a study is given and `state_directory` does not exist.
    """
    if not study or not state_directory:
        return SourceOptions()
    if not Path(state_directory).is_dir():
        raise UserError(
            f"--state ({state_directory}) does not exist. Create it with `fedrad client init`."
        )
    settings = SiteSettings.load(Path(state_directory, SETTINGS_FILE_NAME))
    return settings.get_study_settings(study.name).get_source_options(study)
