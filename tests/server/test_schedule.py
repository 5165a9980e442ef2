"""Server momentum, the validation interval and early stopping, with stub sites."""

import numpy as np

from fedrad_server.run.directory import RunDirectory
from tests.support import stub_site
from tests.support.federation import ThreadFederation

MEAN_CHANGE = (10 * 0.001 + 20 * 0.002 + 30 * 0.003) / 60


def test_server_momentum_follows_nesterovs_recurrence_and_is_checkpointed(tmp_path):
    run = ThreadFederation(tmp_path, "abc", training={"server_momentum": 0.5}).run()
    velocity = expected = 0
    for _ in range(3):
        velocity = 0.5 * velocity + MEAN_CHANGE
        expected += MEAN_CHANGE + 0.5 * velocity
    weights = run.load_weights(3)
    assert np.allclose(weights["w"], expected, rtol=0.01)
    assert weights["n"] == 7
    assert np.allclose(run.load_strategy_state(3)["velocity/w"], velocity, rtol=0.01)


def test_validation_skips_rounds_but_never_the_last(tmp_path):
    run = ThreadFederation(tmp_path, "abc", rounds=5, training={"validation_interval": 3}).run()
    rounds = run.metrics.rounds
    assert [result.round for result in rounds if result.validation.pooled] == [2, 5]
    assert [result.best_round for result in rounds] == [1, 2, 2, 2, 5]


def test_a_run_stops_and_is_tested_when_validation_no_longer_improves(tmp_path, monkeypatch):
    sum_scores = stub_site.sum_scores

    def peak_in_round_two(cases, label_count):
        return sum_scores([[{"dice": 1 - abs(cases[0][0]["dice"] - 2 / 3)}]], label_count)

    monkeypatch.setattr(stub_site, "sum_scores", peak_in_round_two)
    federation = ThreadFederation(tmp_path, "abc", rounds=20)
    planned = RunDirectory(tmp_path / "run")
    planned.plan.schedule.early_stopping_rounds = 3
    planned.set_plan(planned.plan)
    run = federation.run()
    assert (len(run.metrics.rounds), run.metrics.best_round) == (5, 2)
    assert run.metrics.test.pooled
