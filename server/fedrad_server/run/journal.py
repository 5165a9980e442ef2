"""The write-ahead journal of masked sums.

Sites unmask a round only once, so after a crash the server must complete the same sum.
"""

import shutil
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from fedrad_common.aggregation.masking import MaskOffer
from fedrad_common.aggregation.sums import Sums
from fedrad_common.aggregation.updates import FixedPointEncoding
from fedrad_common.models.directory import read_weights, save_weights
from fedrad_common.protocol.messages import AggregationGroup, MessageType
from fedrad_common.storage import VersionedModel


class Total(BaseModel):
    """One group's running sum. Its size does not depend on the number of sites."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    group: AggregationGroup
    ring: FixedPointEncoding | None  # of `values["update"]`; None if there is no model update
    offers: dict[str, MaskOffer] = {}  # by sender; empty if the sum is not masked
    shares: dict[str, float] = {}  # the weight of each site whose values have been added
    values: Sums = Field(default={}, exclude=True)

    @property
    def sites(self) -> list[str]:
        """The sites whose values have been added, sorted."""
        return sorted(self.shares)

    def get_offers_for_site(self, site: str) -> dict[str, MaskOffer]:
        """Return each sender's offer with only the secret shares encrypted for `site`."""
        return {sender: offer.filter_for_recipient(site) for sender, offer in self.offers.items()}

    def add_values(self, site: str, values: Sums, weight: float) -> None:
        """Add the integer `values` of `site`, which has already multiplied them by `weight`."""
        for name, array in values.items():
            if name in self.values:
                self.values[name] += array
            else:
                self.values[name] = np.array(array, order="C")
        self.shares[site] = weight


class _Entry(VersionedModel):
    totals: list[Total]


class Journal:
    """A directory with one entry per message type and round: a JSON and a safetensors file."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def has_entries(self) -> bool:
        """Return whether any sum has been stored and not yet cleared."""
        return any(self._directory.glob("[!.]*.json"))

    def write_totals(
        self, message_type: MessageType, round_number: int, totals: list[Total]
    ) -> None:
        """Store `totals` before they are unmasked. The JSON file is written last."""
        path = self._get_path(message_type, round_number)
        arrays = {
            f"{total.group.id}/{name}": array
            for total in totals
            for name, array in total.values.items()
        }
        save_weights(path.with_suffix(".safetensors"), arrays)
        _Entry(totals=totals).save(path)

    def read_totals(self, message_type: MessageType, round_number: int) -> list[Total] | None:
        """Return the stored masked totals, or None if there is no such entry."""
        path = self._get_path(message_type, round_number)
        if not path.exists():
            return None
        totals = {total.group.id: total for total in _Entry.load(path).totals}
        for key, array in read_weights(path.with_suffix(".safetensors")).items():
            group_id, name = key.split("/", 1)
            totals[group_id].values[name] = array
        return list(totals.values())

    def clear(self) -> None:
        """Delete every entry. Call it once the results of the sums have been stored."""
        # The JSON files go first, so that a crash leaves no entry without its values.
        for path in self._directory.glob("*.json"):
            path.unlink()
        shutil.rmtree(self._directory, ignore_errors=True)

    def _get_path(self, message_type: MessageType, round_number: int) -> Path:
        return self._directory / f"{message_type.stored_name}-{round_number}.json"
