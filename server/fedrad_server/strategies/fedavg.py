"""FedAvg, the base class of every server strategy."""

import logging
from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedrad_common.aggregation import updates
from fedrad_common.config.study import Study
from fedrad_common.models.directory import Weights
from fedrad_common.protocol.requests import ValidateRequest
from fedrad_common.transport.records import decode_array_record, encode_array_record
from fedrad_server.federation.coordinator import SiteCoordinator
from fedrad_server.federation.round_context import RoundContext
from fedrad_server.federation.site_selection import select_training_sites
from fedrad_server.federation.summaries import EvaluationRound
from fedrad_server.federation.training_round import TrainingRound
from fedrad_server.run.journal import Total
from fedrad_server.run.metrics import Scores, TrainingResult
from fedrad_server.strategies.momentum import apply_momentum

log = logging.getLogger("fedrad")


class FedAvg(Strategy):
    """Averages the sites' models, weighted by their numbers of training cases.

    Subclasses override the hooks `initialize_arrays`, `shares`, `get_site_arrays`, `combined` and
    `finish_training`, which use these attributes:

    - `options`: the study's options for the strategy.
    - `context`: the study, the plan and the site metadata at the start of the round.
    - `shared`: the arrays of the shared model at the start of the round.
    - `state`: arrays that are stored with each checkpoint, and restored when the run resumes.
    - `training`, `validation`: the latest results, which a `MetricRecord` cannot represent.
    - `coordinator`: for a strategy that sends additional requests to the sites.
    """

    def __init__(self, coordinator: SiteCoordinator, **options: Any) -> None:
        self.coordinator = coordinator
        self.options = options
        self.shared: Weights = {}
        self.state: dict[str, np.ndarray] = {}
        self.training = TrainingResult(trained=[], loss=None)
        self.validation = Scores()
        self._training_round: TrainingRound | None = None
        self._site_models: dict[str, ArrayRecord] = {}

    @cached_property
    def context(self) -> RoundContext:
        """The snapshot of the run. `configure_train` replaces it in each round."""
        return RoundContext.from_coordinator(self.coordinator)

    @property
    def study(self) -> Study:
        """The study of `context`."""
        return self.context.study

    # Hooks.

    def initialize_arrays(self, weights: Weights) -> Weights:
        """Return the shared model: `weights`, and any arrays of the strategy that they lack.

        Also called with a checkpoint's arrays, which must take precedence.
        """
        return weights

    def shares(self, server_round: int) -> dict[str, float]:
        """Return the sites that train in this round, with their weights in the mean."""
        metadata = self.context.site_metadata
        case_counts = {site: metadata[site].cases["train"] for site in self.context.selected_sites}
        total_count = sum(case_counts.values())
        return {site: case_count / total_count for site, case_count in case_counts.items()}

    def get_site_arrays(self, site: str) -> Weights:
        """Return the arrays that extend or override the shared model for `site`."""
        return {}

    def combined(self, server_round: int, totals: list[Total]) -> Iterable[tuple[str, np.ndarray]]:
        """Return the next shared model as (name, array) pairs, or none if there is no such model.

        The pairs may be computed lazily, so that only one array is duplicated at a time.
        """
        (total,) = totals
        if not total.ring:
            return ()
        scale = 1 / (total.ring.scale * sum(total.shares[site] for site in total.sites))
        self.training.largest_change = updates.get_max_magnitude(total.values["update"]) * scale
        means = updates.apply_update(self.shared, total.values["update"], scale)
        momentum = self.context.plan.schedule.server_momentum
        return apply_momentum(self.shared, means, self.state, momentum) if momentum else means

    def finish_training(self) -> None:
        """Store any further outputs. Called before the test, with the best round's `state`."""

    # Called by the training workflow. All but `get_site_model` implement Flower's `Strategy`.

    def get_site_model(self, site: str, shared: ArrayRecord) -> ArrayRecord:
        """Return `shared` with the arrays of `get_site_arrays`.

        The record is the same object until the next aggregation, so the site downloads it once.
        """
        if site not in self._site_models:
            site_arrays = self.get_site_arrays(site)
            if not site_arrays:
                return shared
            site_record = encode_array_record(site_arrays.items())
            self._site_models[site] = ArrayRecord(dict(shared) | dict(site_record))
        return self._site_models[site]

    def summary(self) -> None:
        """Log the strategy's name and options."""
        log.info("Strategy: %s %s", self.study.strategy.name, self.options or "")

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Select the round's sites, and return their training requests."""
        selected_sites = select_training_sites(self.coordinator, server_round)
        self.context = RoundContext.from_coordinator(self.coordinator, selected_sites)
        self.shared = decode_array_record(arrays)
        self._training_round = TrainingRound(
            self.coordinator, server_round, arrays, self.shared, self.shares(server_round)
        )
        return self._training_round.create_requests(partial(self.get_site_model, shared=arrays))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Return the next shared model and the mean loss, each None if there is none."""
        training_round = self._training_round
        assert training_round
        totals = training_round.collect_totals(replies)
        self.training = training_round.summarize_totals(totals)
        has_site_arrays = any(self.get_site_arrays(site) for site in self.training.trained)
        next_model = training_round.encode_next_model(
            self.combined(server_round, totals), self.training.ring, has_site_arrays=has_site_arrays
        )
        # Free the previous model.
        self._training_round = None
        self._site_models = {}
        self.shared = {}
        loss = self.training.loss
        return next_model or None, None if loss is None else MetricRecord({"loss": loss})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Return the validation request for each ready site."""
        self._evaluation_round = EvaluationRound(
            self.coordinator, ValidateRequest(round=server_round)
        )
        return self._evaluation_round.create_requests(partial(self.get_site_model, shared=arrays))

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Set `validation`, and return the pooled score, or None if none is disclosed."""
        self.validation = self._evaluation_round.collect_scores(replies)
        score = self.study.get_score(self.validation.pooled)
        return None if score is None else MetricRecord({"score": score})


class Central(FedAvg):
    """The pooled-data baseline: the first site trains on every site's training cases.

    The other sites still take part, so the splits, the plan and the per-site scores are those of
    the federated run.
    """

    def shares(self, server_round: int) -> dict[str, float]:
        """Select only the first site."""
        return {self.context.sites[0]: 1.0}
