"""The server of a comparison: one transport and one dashboard for all of its runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path

from fedrad_common.statistics.design import ComparisonDesign
from fedrad_common.storage import lock_directory
from fedrad_server.membership.server_directory import ServerDirectory
from fedrad_server.reporting.comparison_report import write_comparison_report
from fedrad_server.reporting.dashboard import Dashboard
from fedrad_server.run.comparison import ComparisonDirectory
from fedrad_server.run.directory import RunDirectory
from fedrad_server.transport.base import Transport
from fedrad_server.workflows.evaluation import ModelDirectories, open_evaluation, run_evaluation
from fedrad_server.workflows.launch import SiteLauncher, start_listening


class ComparisonServer:
    """Starts listening when a run first needs the sites, and stops when `resources` closes."""

    def __init__(
        self,
        server_directory: ServerDirectory,
        comparison: ComparisonDirectory,
        launch_sites: SiteLauncher,
        dashboard: Dashboard | None,
        resources: ExitStack,
    ) -> None:
        self._server_directory = server_directory
        self._comparison = comparison
        self._launch_sites = launch_sites
        self._dashboard = dashboard
        self._resources = resources
        self._set_dashboard_run: Callable[[Path], None] | None = None

    def get_transport(self, run: RunDirectory) -> Transport:
        """Return the transport, and make `run` the one that the status and the dashboard show."""
        self._server_directory.set_current_run(run.path)
        if self._set_dashboard_run:
            self._set_dashboard_run(run.path)
        elif self._dashboard:
            dashboard_context = self._dashboard.serve_run(run.path)
            self._set_dashboard_run = self._resources.enter_context(dashboard_context)
        return self._transport

    def evaluate_models(
        self,
        sites: Sequence[str],
        design: ComparisonDesign,
        models: ModelDirectories,
        *,
        requires_all_sites: bool = False,
        is_optional: bool = False,
    ) -> Path | None:
        """Complete an evaluation at `sites`, with the options of `run_evaluation`.

        Returns its directory relative to the comparison's, or None if `sites` is empty.
        """
        if not sites:
            return None
        comparison = self._comparison
        simulated = comparison.record.simulated
        run = open_evaluation(
            comparison.path, comparison.study, sites, design, models, simulated=simulated
        )
        if not run.finished:
            run_evaluation(
                self.get_transport(run),
                run,
                models,
                requires_all_sites=requires_all_sites,
                is_optional=is_optional,
            )
        return run.path.relative_to(comparison.path)

    @cached_property
    def _transport(self) -> Transport:
        listener = start_listening(self._server_directory, self._launch_sites)
        return self._resources.enter_context(listener)


@contextmanager
def open_comparison_server(
    server_directory: ServerDirectory,
    comparison: ComparisonDirectory,
    launch_sites: SiteLauncher = nullcontext,
    dashboard: Dashboard | None = None,
) -> Iterator[ComparisonServer]:
    """Lock `comparison` and yield its server. On success, save it and write its report."""
    with lock_directory(comparison.path, "comparison"):
        comparison.record.internal = None
        comparison.record.external = None
        with ExitStack() as resources:
            yield ComparisonServer(server_directory, comparison, launch_sites, dashboard, resources)
        comparison.save()
        write_comparison_report(comparison)
