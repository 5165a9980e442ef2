"""The real site app without data or training: each round adds a constant to the weights."""

from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from fedrad_client.site.training_handler import TrainingHandler
from fedrad_common.config.study import Study
from fedrad_common.models.directory import Weights
from fedrad_common.planning.fingerprint import CaseProfile, LabelProfile, compute_fingerprint
from fedrad_common.planning.plan import Capacity, create_plan
from fedrad_common.protocol.messages import SPLITS
from fedrad_common.tasks.segmentation.metrics import sum_scores
from fedrad_common.transport.address import find_free_port
from fedrad_server.membership.server_directory import ServerDirectory
from fedrad_server.run.directory import RunDirectory

STUB_PROFILE = CaseProfile(
    spacing_mm=[1, 1, 1],
    extent_mm=[32, 32, 32],
    has_air=False,
    landmarks=[[0, 1]],
    foreground_quantiles=[[0]],
    labels=LabelProfile(
        volumes_mm3=[100], is_connected=[True], handedness=[[0] * 4], extent_mm=[8, 8, 8]
    ),
)


class StubTrainingHandler(TrainingHandler):
    """A handler that takes `cases` (per split) and `change` (per round) from the node config."""

    @cached_property
    def _dataset(self) -> Any:
        case_count = int(self._config.get("cases", 10))
        return SimpleNamespace(
            cases=dict.fromkeys(SPLITS, [SimpleNamespace(id="any")] * case_count),
            profiles={"any": STUB_PROFILE},
            channel_count=1,
            count_patients=lambda split: case_count,
            get_samples=lambda split, plan: [],
        )

    def _load_test_rows(self) -> Any:
        names = map(str, range(self._dataset.count_patients("test")))
        rows = [{"case_id": name, "patient": name, "part": "part", "dice": 0.5} for name in names]
        return {self.run_spec.run_id: rows}

    @cached_property
    def _trainer(self) -> Any:
        change = np.float32(self._config.get("change", 0.001))

        def train_round(round_number: int, shared: Weights) -> Any:
            return {name: array + change for name, array in shared.items()}, 0.25

        def compute_scores(round_number: int, shared: Weights, *terms: Any) -> Any:
            return sum_scores([[{"dice": round_number / (round_number + 1)}]], 1)

        return SimpleNamespace(
            train_round=train_round, validate_model=compute_scores, test_model=compute_scores
        )


def create_stub_study(sites: list[str], **settings: Any) -> Study:
    """Return a segmentation study named `light`, with `settings` applied."""
    required = {"name": "light", "task": "segmentation", "labels": {1: "part"}, "sites": sites}
    # Plain FedAvg that validates every round, so that the expected weights are a simple sum.
    training = {"server_momentum": 0, "validation_interval": 1} | settings.get("training", {})
    return Study.from_dict(required | settings | {"training": training})


def create_server_with_invitations(directory: Path, sites: list[str]) -> ServerDirectory:
    """Create `server/`, an empty `data/` and one `SITE.invite` per site in `directory`."""
    server = ServerDirectory.create(directory / "server", "127.0.0.1", find_free_port())
    for site in sites:
        server.invite_site(site, directory / f"{site}.invite")
    (directory / "data").mkdir()
    return server


def create_planned_run(directory: Path, study: Study, weights: Weights) -> RunDirectory:
    """Create a run that starts from `weights`, which need not match the planned network."""
    run = RunDirectory.open_or_create(directory, study)
    run.save_weights(0, weights)
    capacity = Capacity(device="cpu", memory_gb=4)
    run.set_plan(create_plan(study, compute_fingerprint([STUB_PROFILE]), capacity, 1))
    return run
