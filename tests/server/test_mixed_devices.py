"""Planning for a federation in which only some sites have a GPU."""

import pytest

from fedrad import UserError
from fedrad_common.planning.plan import Capacity
from fedrad_common.protocol.messages import SiteMetadata
from fedrad_server.run.directory import RunDirectory
from tests.support.federation import ThreadFederation

GPU = Capacity(device="cuda", memory_gb=80)


@pytest.fixture(autouse=True)
def give_gpus_to_all_sites_but_b(monkeypatch):
    set_site = RunDirectory.set_site_metadata

    def set_site_with_gpu(run, site, metadata: SiteMetadata):
        set_site(
            run, site, metadata if site == "b" else metadata.model_copy(update={"capacity": GPU})
        )

    monkeypatch.setattr(RunDirectory, "set_site_metadata", set_site_with_gpu)


def test_a_cpu_site_stops_the_run_until_the_study_selects_a_plan(tmp_path):
    federation = ThreadFederation(tmp_path, "abc", planned=False, rounds=1)
    with pytest.raises(UserError, match="CPU at b; GPU at a, c"):
        federation.run()
    training = federation.study.training.model_copy(update={"plan_for": "cpu"})
    federation.study = federation.study.model_copy(update={"training": training})
    assert federation.run().plan.sized_for.device == "cpu"


def test_a_resumed_run_keeps_its_plan(tmp_path):
    assert ThreadFederation(tmp_path, "abc", rounds=1).run().plan.sized_for.memory_gb == 4
