"""The interface that a server strategy plug-in relies on."""

from dataclasses import FrozenInstanceError

import pytest

from fedrad_server import strategies
from tests.support.federation import ThreadFederation, list_trained_sites


def test_hooks_receive_an_immutable_context_and_set_the_site_weights(tmp_path, monkeypatch):
    contexts = []

    class EqualWeights(strategies.FedAvg):
        def shares(self, server_round):
            contexts.append(self.context)
            return dict.fromkeys(super().shares(server_round), 1.0)

    monkeypatch.setattr(strategies, "FedAvg", EqualWeights)
    run = ThreadFederation(tmp_path, "abcd", rounds=1, participation=0.75).run()

    (context,) = contexts
    assert (context.sites, context.plan) == (tuple("abcd"), run.plan)
    assert list_trained_sites(run) == ["".join(context.selected_sites)]
    # A stub site with 10 * n cases adds n / 1000 to every weight.
    case_counts = [context.site_metadata[site].cases["train"] for site in context.selected_sites]
    assert run.load_weights(1)["w"] == pytest.approx(sum(case_counts) / 3 / 10_000, abs=1e-6)
    with pytest.raises(FrozenInstanceError):
        context.selected_sites = ()
    with pytest.raises(TypeError):
        context.site_metadata["z"] = None
