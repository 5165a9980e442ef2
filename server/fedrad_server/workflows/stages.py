"""The state and the stages that the training and evaluation workflows share."""

from dataclasses import dataclass, field

from fedrad_server.federation.coordinator import SiteCoordinator
from fedrad_server.federation.statistics import aggregate_statistics
from fedrad_server.run.directory import RunDirectory
from fedrad_server.run.metrics import Scores


@dataclass(kw_only=True)
class RunState:
    """The values that a run's stages pass to each other."""

    coordinator: SiteCoordinator
    requires_all_sites: bool = False  # in the next join
    # Set by the workflow's test stage.
    test_scores: Scores = field(default_factory=Scores)
    test_groups: list[list[str]] = field(default_factory=list)

    @property
    def run(self) -> RunDirectory:
        """The run's directory."""
        return self.coordinator.run


def join_sites(state: RunState) -> None:
    """Make the sites join. If the run has a plan, they also preprocess their cases."""
    state.coordinator.join_sites(require_all=state.requires_all_sites)
    state.requires_all_sites = False


def compute_statistics(state: RunState) -> None:
    """Aggregate and store the test statistics, and copy their intervals into the test scores."""
    statistics = aggregate_statistics(state.coordinator, state.test_groups)
    state.run.save_statistics(statistics)
    scores = state.test_scores
    for site, results in statistics.sites.items():
        results.update_summary_intervals(scores.sites.get(site))
    if statistics.pooled:
        statistics.pooled.update_summary_intervals(scores.pooled)


def finish_run(state: RunState) -> None:
    """Store the test scores, which marks the run as finished."""
    run = state.run
    run.finish_run(state.test_scores)
    title = "the evaluation" if run.record.evaluation else run.study.name
    run.events.record_event("finished", f"Finished {title}")
