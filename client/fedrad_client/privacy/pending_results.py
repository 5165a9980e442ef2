"""Storage for a site's latest result, between its computation and its collection."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from fedrad_common.aggregation.array_prefixes import add_prefix, select_by_prefix
from fedrad_common.aggregation.sums import Sums
from fedrad_common.models.directory import Weights, read_weights, save_weights
from fedrad_common.protocol.messages import MessageType

# Keys in the stored file, which must never change.
_SUMS_PREFIX = "sums/"
_UPDATE_KEY = "change"
_BINDING_KEY = "pledge"


class AggregationBinding(BaseModel):
    """The one aggregation that a result is offered for, and the secret of its masks."""

    context: str
    secret: str | None  # None: the result is collected unmasked


@dataclass
class LocalResult:
    """A site's contribution to an aggregate, before it is encoded and masked."""

    sums: Sums
    update: np.ndarray | None = None  # the flat model update of a training round
    max_update_magnitude: float = 0


@dataclass
class PendingResult:
    """A result, with the request that it was computed for and its binding to an aggregation."""

    result: LocalResult
    operation: tuple[MessageType, int]  # the message type and the round
    model: Weights | None = field(repr=False)  # compared by identity, to detect a repeated request
    binding: AggregationBinding | None = None


class PendingResultStore:
    """Holds at most one result: in memory, or in the file `path` if one is given.

    On Ray and on a SuperLink the next message may reach another process, so they need the file.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._pending: PendingResult | None = None

    def find_result(
        self, operation: tuple[MessageType, int], model: Weights | None
    ) -> LocalResult | None:
        """Return the result in memory, if it was computed for the same operation and model."""
        pending = self._pending
        if pending and pending.operation == operation and pending.model is model:
            return pending.result
        return None

    def store_result(self, pending: PendingResult) -> None:
        """Replace the held result. A file is written only for a result that can be collected."""
        if not self._path:
            self._pending = pending
        elif pending.binding:
            arrays = add_prefix(_SUMS_PREFIX, pending.result.sums)
            binding_json = pending.binding.model_dump_json().encode()
            arrays[_BINDING_KEY] = np.frombuffer(binding_json, np.uint8)
            if pending.result.update is not None:
                arrays[_UPDATE_KEY] = pending.result.update
            save_weights(self._path, arrays)
        else:
            self.discard_result()

    def discard_result(self) -> None:
        """Drop the held result, if there is one."""
        self._pending = None
        if self._path:
            self._path.unlink(missing_ok=True)

    def take_result(self) -> tuple[LocalResult, AggregationBinding] | None:
        """Return the held result and its binding, or None if there is no bound result.

        A binding is returned only once, so that no mask is used twice.
        """
        if self._path and self._path.exists():
            arrays = read_weights(self._path)
            self._path.unlink()
            result = LocalResult(select_by_prefix(_SUMS_PREFIX, arrays), arrays.get(_UPDATE_KEY))
            return result, AggregationBinding.model_validate_json(arrays[_BINDING_KEY].tobytes())
        pending = self._pending
        if not pending or not pending.binding:
            return None
        binding, pending.binding = pending.binding, None
        return pending.result, binding
