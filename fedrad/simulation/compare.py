"""Simulated comparison. All runs share the same sites, splits and caches."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedrad.simulation.environment import (
    create_loopback_server,
    prepare_sites,
    report_site_errors,
    resolve_site_directories,
)
from fedrad_common.config.study import Study
from fedrad_common.storage import StrPath, lock_directory
from fedrad_server.reporting.dashboard import Dashboard
from fedrad_server.run.comparison import ComparisonDirectory
from fedrad_server.workflows.comparison.grid import ParameterGrid
from fedrad_server.workflows.comparison.runner import list_methods, serve_comparison


def compare(
    study: Study | StrPath,
    sites: Mapping[str, StrPath],
    out: StrPath,
    *,
    vary: Mapping[str, Sequence[Any]] | None = None,
    methods: Mapping[str, Mapping[str, Any] | None] | None = None,
    folds: int | None = None,
    repeats: int = 1,
    device: str = "auto",
    dashboard: Dashboard | None = None,
) -> ComparisonDirectory:
    """Simulate every combination of the values in `vary`, and write one report to `out`.

    `vary` maps study keys to their values. `methods` maps the name of each additional variant to
    its study overrides. Runs that have finished in `out` are skipped. The returned comparison's
    `statistics` holds every estimate. Raises `UserError` for invalid input.
    """
    if not isinstance(study, Study):
        study = Study.load(study)
    out = Path(out)
    site_directories = resolve_site_directories(study, sites, out)
    study = study.with_sites(list(site_directories))
    grid = ParameterGrid(vary or {}, methods or {}, folds, repeats)
    studies = [method.studies[0] for method in list_methods(study, grid)]
    comparison = ComparisonDirectory.open_or_create(out, study, simulated=True)
    with lock_directory(out, "comparison"):
        launch = prepare_sites(
            out, site_directories, studies, device, has_started=comparison.has_started
        )
    site_options = [f"--site={site}={directory}" for site, directory in site_directories.items()]
    command = ["fedrad", "compare", "study.yaml", *site_options]
    with (
        report_site_errors(launch),
        create_loopback_server(out, launch, study.name) as (server, site_launcher),
    ):
        return serve_comparison(server, comparison, grid, command, site_launcher, dashboard)
