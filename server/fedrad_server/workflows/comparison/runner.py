"""The comparison workflow: the training workflow for each run, and then joint evaluations."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import yaml

from fedrad_common.config.study import Study
from fedrad_common.errors import UserError
from fedrad_common.statistics.design import ComparisonDesign
from fedrad_common.storage import lock_directory, write_text
from fedrad_server.federation.coordinator import SiteFailureError
from fedrad_server.membership.server_directory import ServerDirectory
from fedrad_server.reporting.dashboard import Dashboard
from fedrad_server.run.comparison import COMPARISON_FILE, ComparisonDirectory, MethodRecord
from fedrad_server.run.directory import RunDirectory
from fedrad_server.workflows.comparison.grid import Method, ParameterGrid, list_method_pairs
from fedrad_server.workflows.comparison.server import ComparisonServer, open_comparison_server
from fedrad_server.workflows.launch import (
    SiteLauncher,
    check_deployable,
    complete_run,
    resolve_study_sites,
)
from fedrad_server.workflows.training import run_training
from fedrad_server.workflows.workflow import Stage, Workflow

log = logging.getLogger("fedrad")


class _PlannedRun(NamedTuple):
    name: str
    study: Study
    path: Path


@dataclass(kw_only=True)
class ComparisonState:
    """The state of the comparison workflow."""

    server: ComparisonServer
    comparison: ComparisonDirectory
    grid: ParameterGrid
    methods: list[Method]
    planned_runs: list[_PlannedRun] = field(default_factory=list)

    def open_runs(self) -> dict[str, list[RunDirectory]]:
        """Open each method's runs, by method name."""
        comparison = self.comparison
        return {method.name: comparison.open_runs(method) for method in comparison.record.methods}


def compare_at_sites(
    server_path: Path,
    study: Study,
    grid: ParameterGrid,
    output_directory: Path,
    dashboard: Dashboard | None = None,
) -> ComparisonDirectory:
    """Run every method with the invited sites, reusing the runs in `output_directory`."""
    server_directory = ServerDirectory(server_path)
    with lock_directory(server_path, "server"):
        started_study = None
        if (output_directory / COMPARISON_FILE).exists():
            existing = ComparisonDirectory(output_directory)
            started_study = existing.study if existing.has_started else None
        study = resolve_study_sites(server_directory, study, started_study)
        for method in list_methods(study, grid):
            check_deployable(method.studies[0])
        comparison = ComparisonDirectory.open_or_create(output_directory, study, simulated=False)
        command = ["fedrad", "server", "compare", str(server_path.resolve()), "study.yaml"]
        return serve_comparison(server_directory, comparison, grid, command, dashboard=dashboard)


def list_methods(study: Study, grid: ParameterGrid) -> list[Method]:
    """Expand `grid`, without the validation-only sites: they test all methods once, at the end."""
    return grid.expand_methods(study.model_copy(update={"validation_only": []}))


def serve_comparison(
    server_directory: ServerDirectory,
    comparison: ComparisonDirectory,
    grid: ParameterGrid,
    command: list[str],
    launch_sites: SiteLauncher = nullcontext,
    dashboard: Dashboard | None = None,
) -> ComparisonDirectory:
    """Run or resume the comparison workflow, and write its report.

    `command`, followed by the grid's options, is the reproduction command shown in the report.
    """
    with open_comparison_server(server_directory, comparison, launch_sites, dashboard) as server:
        comparison.record.command = [*command, *grid.to_cli_options()]
        methods = list_methods(comparison.study, grid)
        COMPARISON_WORKFLOW.run_stages(
            ComparisonState(server=server, comparison=comparison, grid=grid, methods=methods)
        )
    return comparison


def _plan_runs(state: ComparisonState) -> None:
    """Assign a directory to each run, and store the methods."""
    comparison, grid = state.comparison, state.grid
    named_studies = [
        (_format_run_name(method, study, grid), study)
        for method in state.methods
        for study in method.studies
    ]
    paths = comparison.assign_run_directories(named_studies)
    state.planned_runs = [
        _PlannedRun(name, study, path)
        for (name, study), path in zip(named_studies, paths, strict=True)
    ]
    relative_paths = (path.relative_to(comparison.path) for path in paths)
    comparison.record.methods = [
        MethodRecord(
            name=method.name,
            settings=method.settings,
            runs=[next(relative_paths) for _ in method.studies],
        )
        for method in state.methods
    ]
    comparison.save()
    if grid.named:
        text = yaml.safe_dump(dict(grid.named), sort_keys=False, allow_unicode=True)
        write_text(comparison.path / "methods.yaml", text)


def _format_run_name(method: Method, study: Study, grid: ParameterGrid) -> str:
    name = method.name
    if grid.folds:
        name += f", fold {study.split.fold}"
    if grid.repeats > 1:
        name += f", seed {study.seed}"
    return name


def _train_runs(state: ComparisonState) -> None:
    for number, (name, study, path) in enumerate(state.planned_runs, start=1):
        run = RunDirectory.open_or_create(path, study, simulated=state.comparison.record.simulated)
        status = " has finished" if run.finished else ""
        log.info("Run %d of %d%s: %s", number, len(state.planned_runs), status, name)
        if not (run.finished and (path / "report.html").exists()):
            _train_run(state.server, run, name)


def _train_run(server: ComparisonServer, run: RunDirectory, name: str) -> None:
    def run_engine() -> None:
        run_training(server.get_transport(run), run, has_more_runs=True)

    try:
        complete_run(run, run_engine, dashboard=None)
    except SiteFailureError:
        raise
    except UserError as error:
        raise UserError(
            f"In the run '{name}': {error}\nThe finished runs are kept, and the same `--out` "
            "reuses them, even if this method is changed or removed."
        ) from None


def _evaluate_internally(state: ComparisonState) -> None:
    """Compare all methods at the training sites, which have kept each run's test results."""
    design = ComparisonDesign(
        methods=_get_run_ids(state.open_runs()),
        pairs=list_method_pairs(state.methods),
        baseline=bool(state.planned_runs[0].study.clinical),
    )
    sites = state.comparison.study.sites or []
    state.comparison.record.internal = state.server.evaluate_models(sites, design, {})


def _evaluate_externally(state: ComparisonState) -> None:
    """Compare the methods that have a shared model at the validation-only sites."""
    runs_by_method = {
        name: runs for name, runs in state.open_runs().items() if runs[0].model_directory.exists()
    }
    if not runs_by_method:
        return
    pairs = [
        pair for pair in list_method_pairs(state.methods) if runs_by_method.keys() >= set(pair)
    ]
    design = ComparisonDesign(methods=_get_run_ids(runs_by_method), pairs=pairs)
    models = {
        run.record.id: run.model_directory for runs in runs_by_method.values() for run in runs
    }
    state.comparison.record.external = state.server.evaluate_models(
        state.comparison.study.validation_only, design, models, is_optional=True
    )


def _get_run_ids(runs_by_method: dict[str, list[RunDirectory]]) -> dict[str, list[str]]:
    return {name: [run.record.id for run in runs] for name, runs in runs_by_method.items()}


COMPARISON_WORKFLOW = Workflow[ComparisonState](
    [
        Stage("plan the runs", _plan_runs),
        Stage("train", _train_runs),
        Stage("internal evaluation", _evaluate_internally),
        Stage(
            "external evaluation",
            _evaluate_externally,
            skip_if=lambda state: not state.comparison.study.validation_only,
        ),
    ]
)
