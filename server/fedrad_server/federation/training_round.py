"""The aggregation of model updates in one round: groups, quorum and fixed-point encoding."""

from collections.abc import Iterable, Mapping

import numpy as np
from flwr.app import ArrayRecord, Message

from fedrad_common.aggregation import increments, updates
from fedrad_common.aggregation.sums import Layout
from fedrad_common.aggregation.updates import FixedPointEncoding
from fedrad_common.models.directory import Weights
from fedrad_common.protocol.requests import TrainRequest
from fedrad_common.transport.records import encode_array_record
from fedrad_server.federation.aggregation import (
    AggregationRound,
    CollectionParameters,
    ModelProvider,
    Responses,
    get_unmasking_threshold,
)
from fedrad_server.federation.coordinator import RetryableRoundError, SiteCoordinator
from fedrad_server.run.journal import Total
from fedrad_server.run.metrics import TrainingResult


class TrainingRound:
    """One attempt at training `model` at the sites in `site_weights`.

    `model_arrays` is the decoded `model`, and `site_weights` has each site's weight in the mean.
    The updates form one sum, or one per site if the strategy's entry does not set `works_on_sums`.
    """

    def __init__(
        self,
        coordinator: SiteCoordinator,
        round_number: int,
        model: ArrayRecord,
        model_arrays: Weights,
        site_weights: Mapping[str, float],
    ) -> None:
        self._coordinator = coordinator
        self._study = coordinator.run.study
        self._model = model
        self._model_arrays = model_arrays
        self._site_weights = site_weights
        self._sites = list(site_weights)

        finished_rounds = coordinator.run.metrics.rounds
        last_change = finished_rounds[-1].largest_change if finished_rounds else None
        self._proposed_encoding = FixedPointEncoding.select_16_bit(len(self._sites), last_change)
        if self._study.strategy_entry.works_on_sums:
            groups = [self._sites]
        else:
            groups = [[site] for site in self._sites]
        request = TrainRequest(
            round=round_number, trainer_count=len(self._sites), encoding=self._proposed_encoding
        )
        self._aggregation = AggregationRound(
            coordinator, request, groups, is_masked=self._study.is_masked
        )

    def create_requests(self, get_model: ModelProvider) -> list[Message]:
        """Create the training request for each site."""
        return self._aggregation.create_requests(self._sites, get_model)

    def collect_totals(self, replies: Iterable[Message]) -> list[Total]:
        """Return the unmasked sums, or raise `RetryableRoundError` if too few sites contribute."""
        min_site_count = min(len(self._sites), self._coordinator.quorum)
        if self._study.is_masked:
            threshold = get_unmasking_threshold(self._coordinator, self._sites)
            min_site_count = max(min_site_count, threshold)
        totals = self._aggregation.collect_totals(replies, min_site_count, self._get_parameters)
        if not totals:
            raise RetryableRoundError
        return totals

    def summarize_totals(self, totals: list[Total]) -> TrainingResult:
        """Return the participating sites, mean loss and encoding of `totals`."""
        trained_sites = sorted(site for total in totals for site in total.sites)
        # A ready site that was not selected is not absent.
        absent_sites = [
            site
            for site in self._coordinator.sites
            if site not in trained_sites
            and (site in self._sites or site not in self._coordinator.peers)
        ]
        loss_sum, case_count = np.sum([total.values["loss"] for total in totals], axis=0)
        return TrainingResult(
            trained=trained_sites,
            absent=absent_sites,
            loss=loss_sum / case_count if case_count else None,
            masked=bool(totals[0].offers),
            ring=totals[0].ring,
        )

    def encode_next_model(
        self,
        arrays: Iterable[tuple[str, np.ndarray]],
        encoding: FixedPointEncoding | None,
        *,
        has_site_arrays: bool,
    ) -> ArrayRecord:
        """Encode the next model from `arrays`, given the `encoding` of the round's updates.

        After a 16-bit sum, sites that all have the same model receive an 8-bit increment. The
        server quantises its own model to that increment, so a site that downloads the full model,
        on Ray or after a restart, gets identical bits.
        """
        if not encoding or encoding.bits > 16 or has_site_arrays:
            return encode_array_record(arrays)
        increment: Weights = {}
        next_model = encode_array_record(
            increments.quantize_increment(self._model_arrays, arrays, increment)
        )
        self._coordinator.dispatcher.register_increment(
            self._model, next_model, encode_array_record(increment.items())
        )
        return next_model

    def _get_parameters(self, responses: Responses) -> CollectionParameters:
        weights = {}
        if self._study.strategy_entry.works_on_sums:
            weight_sum = sum(self._site_weights[site] for site in sorted(responses))
            weights = {site: self._site_weights[site] / weight_sum for site in responses}
        encoding = self._select_encoding(responses)
        layout: Layout = {"loss": ((2,), np.dtype(np.int64))}
        if encoding:
            layout["update"] = ((updates.get_update_size(self._model_arrays),), encoding.dtype)
        return CollectionParameters(encoding, weights, layout)

    def _select_encoding(self, responses: Responses) -> FixedPointEncoding | None:
        if not self._study.strategy_entry.sends_model:
            return None
        if self._proposed_encoding and all(
            response.fits_encoding for response in responses.values()
        ):
            return self._proposed_encoding
        plan = self._coordinator.run.plan
        assert plan
        return FixedPointEncoding(bits=32, range=plan.get_update_range(self._study))
