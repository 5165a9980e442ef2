"""A site's training state at the end of each round that may still be needed."""

from collections.abc import Container
from pathlib import Path

from fedrad_common.models.directory import Weights, read_weights, save_weights
from fedrad_common.storage import remove_temporary_files


class CheckpointStore:
    """The files `round-N.safetensors` in a site's run directory."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def list_rounds(self) -> set[int]:
        """Return the rounds that have a checkpoint."""
        return {int(path.stem.removeprefix("round-")) for path in self._directory.glob("round-*")}

    def find_latest_round(self, max_round: int) -> int:
        """Return the latest round up to `max_round` that has a checkpoint, or 0 if none has."""
        return max((round_ for round_ in self.list_rounds() if round_ <= max_round), default=0)

    def read_state(self, round_: int) -> Weights:
        """Read the checkpoint of a round."""
        return read_weights(self._get_path(round_))

    def write_state(self, round_: int, state: Weights) -> None:
        """Write the checkpoint of a round atomically."""
        save_weights(self._get_path(round_), state)

    def retain_rounds(self, rounds: Container[int]) -> None:
        """Delete the checkpoints of all other rounds, and the files of interrupted writes."""
        remove_temporary_files(self._directory)
        for round_ in self.list_rounds():
            if round_ not in rounds:
                self._get_path(round_).unlink()

    def _get_path(self, round_: int) -> Path:
        return self._directory / f"round-{round_}.safetensors"
