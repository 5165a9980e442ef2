"""A server and stub sites in threads of this process, over real sockets, with fault injection.

A fault is a function `(message, answer) -> reply` that wraps a site's handler, `answer`.
"""

import json
import threading
from contextlib import suppress

import numpy as np

from fedrad import UserError
from fedrad_client.site.app import create_app
from fedrad_client.site.start import start_site
from fedrad_common.protocol.messages import MessageType
from fedrad_common.protocol.requests import parse_request
from fedrad_server.run.directory import RunDirectory
from fedrad_server.workflows.launch import serve_run
from tests.support.stub_site import (
    StubTrainingHandler,
    create_planned_run,
    create_server_with_invitations,
    create_stub_study,
)


class SiteExit(Exception):
    """Raised by a fault to stop the site permanently."""


class SiteRestart(Exception):
    """Raised by a fault to restart the site without its in-memory state."""


def match_message(message_type, round_number, group_type=None):
    """Return a predicate for a message's type, round and, optionally, aggregation group type."""

    def matches(message):
        request = parse_request(message)
        return (message.metadata.message_type, request.round) == (message_type, round_number) and (
            group_type is None or request.group.step == group_type
        )

    return matches


def inject_once(matches, action):
    """Return a fault that applies `action` to the first matching message.

    `action(message, answer)` raises an exception or returns the reply.
    """
    injected = []

    def fault(message, answer):
        if injected or not matches(message):
            return answer(message)
        injected.append(message)
        return action(message, answer)

    return fault


def make_raising_action(error):
    """Return an action for `inject_once` that raises `error`."""

    def action(message, answer):
        raise error

    return action


def match_stage(name, round_number=2):
    """Return a predicate for a stage of a training round, such as `train` or `unmask`."""
    message_type = MessageType[name.upper()]
    is_aggregation = message_type in (MessageType.COLLECT, MessageType.UNMASK)
    return match_message(message_type, round_number, MessageType.TRAIN if is_aggregation else None)


def list_trained_sites(run):
    """Return, for each round, the concatenated names of the sites that trained."""
    return ["".join(result.trained) for result in run.metrics.rounds]


class ThreadFederation:
    """Site number n has 10 * n cases, and adds n / 1000 to every weight in each round.

    `sites` is a string of one-letter site names, or a site count.
    """

    def __init__(self, directory, sites, planned=True, **settings):
        self.directory, self.errors, self.threads = directory, {}, {}
        self.sites = list(sites) if isinstance(sites, str) else [f"s{n:03}" for n in range(sites)]
        self.study = create_stub_study(self.sites, **{"rounds": 3} | settings)
        self.server = create_server_with_invitations(directory, self.sites)
        if planned:
            weights = {"w": np.zeros((10, 7000), "f4"), "n": np.array(7)}
            create_planned_run(directory / "run", self.study, weights)

    def invite_site(self, site, *studies):
        self.server.invite_site(site, self.directory / f"{site}.invite", studies)

    def set_policy(self, site, **policy):
        (self.directory / site).mkdir(exist_ok=True)
        (self.directory / site / "site.yaml").write_text(json.dumps({"policy": policy}))

    def start_site(self, site, fault=lambda message, answer: answer(message), **config):
        """Start a site in a thread. A `UserError` that stops it is stored in `errors`."""
        number = self.sites.index(site) + 1
        config = {"cases": 10 * number, "change": number / 1000} | config

        def serve_site():
            site_app = create_app(StubTrainingHandler)

            def app(message, context):
                return fault(message, lambda message: site_app(message, context))

            paths = (self.directory / name for name in (f"{site}.invite", "data", site))
            start_site(*paths, once=True, config=config, app=app)

        def run_until_exit():
            with suppress(SiteExit):
                while True:
                    try:
                        return serve_site()
                    except SiteRestart:
                        pass
                    except UserError as error:
                        self.errors[site] = str(error)
                        return

        self.threads[site] = threading.Thread(target=run_until_exit, daemon=True)
        self.threads[site].start()

    def run(self, **faults):
        """Start the sites that have no thread yet, then run the server to completion."""
        for site in self.sites:
            if site not in self.threads:
                self.start_site(site, *([faults[site]] if site in faults else []))
        return serve_run(
            self.server, RunDirectory.open_or_create(self.directory / "run", self.study)
        )

    def read_events(self):
        """Return the text of the run's events, one per line."""
        return "\n".join(
            event["text"] for event in RunDirectory(self.directory / "run").events.read_events()
        )

    def assert_exact_aggregate(self, run):
        """Assert that the last model is the sum of each round's mean over its listed sites."""
        expected = bound = 0
        for result in run.metrics.rounds:
            numbers = np.array([self.sites.index(site) + 1 for site in result.trained])
            expected += np.average(numbers / 1000, weights=numbers)
            bound += 2 * result.ring.get_error_bound(len(numbers)) + 1e-7
        weights = run.load_weights(len(run.metrics.rounds))
        assert np.abs(weights["w"] - expected).max() <= bound
        assert (weights["n"].shape, weights["n"].dtype, weights["n"]) == ((), np.int64, 7)
