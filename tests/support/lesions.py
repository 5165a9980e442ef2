"""Outcome studies, and sites of generated lesions."""

from fedrad.demo.lesions import write_site
from fedrad_client.data.dataset import SiteDataset
from fedrad_client.sources.directory import DirectorySource
from fedrad_client.tasks.base import create_task
from fedrad_client.training.device import Device
from fedrad_common.config.study import Study
from fedrad_common.planning.fingerprint import compute_fingerprint
from fedrad_common.planning.plan import Capacity, create_plan

SETTINGS = {"name": "tiny", "task": "outcome", "modality": "CT", "target": "recurrence"}
SMALL_SETTINGS = {"network": {"name": "resnet18", "width": 4}, "training": {"samples_per_case": 2}}


def create_study(**changes):
    """Return an outcome study with `changes` applied to `SETTINGS`."""
    return Study.from_dict(SETTINGS | changes)


def write_sites(directory, counts, reversed_sites=""):
    """Write one site per entry of `counts`, and return the directories by site name."""
    return {
        site: write_site(
            directory / site, index, {"": class_counts}, reverse_association=site in reversed_sites
        )
        for index, (site, class_counts) in enumerate(counts.items())
    }


def open_site(directory, **changes):
    """Return the task, dataset and plan for the cases in `directory / "data"`."""
    task = create_task(create_study(**changes), Device.from_name("cpu", mixed_precision=False))
    dataset = SiteDataset(
        DirectorySource(directory / "data"),
        task.study,
        task,
        cache_directory=directory / "cache",
        splits_file=directory / "splits.json",
    )
    capacity = Capacity(device="cpu", memory_gb=4)
    return (
        task,
        dataset,
        create_plan(task.study, compute_fingerprint(dataset.profiles.values()), capacity, 1),
    )
