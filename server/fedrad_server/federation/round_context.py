"""The read-only view of a run that a strategy's hooks receive."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Self

from fedrad_common.config.study import Study
from fedrad_common.planning.plan import Plan
from fedrad_common.protocol.messages import SiteMetadata
from fedrad_server.federation.coordinator import SiteCoordinator


@dataclass(frozen=True)
class RoundContext:
    """A snapshot of a run, taken at the start of a round."""

    study: Study
    plan: Plan
    sites: tuple[str, ...]  # the study's sites, except revoked ones
    site_metadata: Mapping[str, SiteMetadata]  # of every site that has ever joined
    selected_sites: tuple[str, ...] = ()  # sampled to train; empty before the first round

    @classmethod
    def from_coordinator(
        cls, coordinator: SiteCoordinator, selected_sites: Iterable[str] = ()
    ) -> Self:
        """Take a snapshot of the coordinator's run, which must have a plan."""
        run = coordinator.run
        assert run.plan
        return cls(
            study=run.study,
            plan=run.plan,
            sites=tuple(coordinator.sites),
            site_metadata=MappingProxyType(dict(coordinator.site_metadata)),
            selected_sites=tuple(selected_sites),
        )
