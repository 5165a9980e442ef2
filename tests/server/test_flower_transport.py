"""The `ServerApp` on an in-process stand-in for a Flower runtime, with the real site app."""

import os
import uuid

import pytest

from fedrad.simulation.policies import write_site_settings
from fedrad_client.site import flower_app
from fedrad_client.site.state import SiteState
from fedrad_common.transport import flower
from fedrad_server.app import app
from fedrad_server.federation.coordinator import SiteFailureError
from fedrad_server.run.directory import RunDirectory
from tests.support import scans


class InProcessGrid:
    """Answers each message when it is pushed. Like Flower's grids, it knows only node IDs."""

    def __init__(self, node_configs):
        self._node_configs = dict(enumerate(node_configs, start=100))
        self._replies = {}

    def get_node_ids(self):
        return list(self._node_configs)

    def push_messages(self, messages):
        message_ids = []
        for message in messages:
            message_id = uuid.uuid4().hex
            flower.set_message_id(message, message_id)
            node_config = self._node_configs[message.metadata.dst_node_id]
            context = flower.create_context(node_config=node_config)
            self._replies[message_id] = flower_app.app(message, context)
            message_ids.append(message_id)
        return message_ids

    def pull_messages(self, message_ids):
        return [self._replies.pop(message_id) for message_id in message_ids]


@pytest.fixture(autouse=True)
def restore_umask():
    """The site app sets the process's umask."""
    umask = os.umask(0o077)
    yield
    os.umask(umask)


def run_server_app(directory, node_names):
    """Run a one-round study of the sites a, b and c, with one node per name in `node_names`."""
    study = scans.create_study(rounds=1, training={"samples_per_case": 1}).with_sites([*"abc"])
    run = RunDirectory.open_or_create(directory / "run", study, simulated=True)
    node_configs = []
    for index, name in enumerate(node_names):
        state = SiteState(directory / f"state-{index}")
        data_directory = scans.write_site(directory / f"data-{index}", 4, index)
        state.create_directory()
        state.approve_studies([study.name])
        write_site_settings(state, data_directory, [study])
        node_configs.append(
            {"site": name, "state": str(state.directory), "data": str(data_directory)}
        )
    app(InProcessGrid(node_configs), flower.create_context(run_config={"run": str(run.path)}))
    return RunDirectory(run.path)


def test_nodes_are_identified_and_certified_and_finish_a_masked_run(tmp_path):
    run = run_server_app(tmp_path, "cab")
    assert run.finished and run.metrics.privacy.secure_aggregation
    assert run.metrics.rounds[0].trained == [*"abc"]
    assert not run.authority_file.exists()


@pytest.mark.parametrize(
    ("node_names", "message"), [("z", "does not list"), ("aa", "another node has that name")]
)
def test_an_invalid_node_stops_a_simulation(tmp_path, node_names, message):
    with pytest.raises(SiteFailureError, match=message):
        run_server_app(tmp_path, node_names)
