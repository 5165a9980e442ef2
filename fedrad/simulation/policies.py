"""Policies of simulated sites, which are generated to allow the study."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import yaml

from fedrad_client.privacy.policy import Policy
from fedrad_client.settings import SiteSettings
from fedrad_client.site.state import SiteState
from fedrad_common.config.study import Study
from fedrad_common.storage import write_text
from fedrad_server.run.directory import RunDirectory

log = logging.getLogger("fedrad")


def write_site_settings(state: SiteState, data_directory: Path, studies: Iterable[Study]) -> None:
    """Write a site's `site.yaml` with a policy that allows `studies`.

    Keys that a `site.yaml` in `data_directory` sets take precedence.
    """
    provided_file = data_directory / "site.yaml"
    settings = SiteSettings.load(provided_file if provided_file.exists() else state.settings_file)
    explicit_settings = settings.model_dump(mode="json", exclude_unset=True)
    required_policy = {
        violation.key: violation.value
        for study in studies
        for violation in Policy().find_violations(study)
    }
    # One user has access to all the data, so small splits need no suppression.
    explicit_settings["policy"] = (
        {"min_patients": 1} | required_policy | explicit_settings.get("policy", {})
    )
    write_text(
        state.settings_file, yaml.safe_dump(explicit_settings, allow_unicode=True), private=True
    )


def log_required_policies(run: RunDirectory) -> None:
    """Log the non-default policy settings that real hospitals would need for this run."""
    if run.study.pools_data:
        log.info("This study pools the scans, which is possible only in a simulation.")
        return
    default_policy = Policy()
    sites_by_violation = defaultdict(list)
    for site, metadata in run.record.sites.items():
        for violation in default_policy.find_violations(run.study, metadata.patients["train"]):
            sites_by_violation[violation].append(site)
    for violation, sites in sites_by_violation.items():
        log.info(
            "A real hospital (%s) would have to put `%s` under `policy:` in its site.yaml, "
            "because %s.",
            ", ".join(sites),
            violation.yaml_line,
            violation.reason,
        )
    small_sites = [
        site
        for site, metadata in run.record.sites.items()
        if any(
            metadata.min_patients <= patient_count < default_policy.min_patients
            for patient_count in metadata.patients.values()
        )
    ]
    if small_sites:
        log.info(
            "At %s, a split has fewer than %d patients. A real hospital would add such scores only "
            "to the pooled results, unless its site.yaml lowered `policy.min_patients`.",
            ", ".join(small_sites),
            default_policy.min_patients,
        )
