"""A segmentation site's task, dataset and plan, opened without a server."""

from fedrad_client.data.dataset import SiteDataset
from fedrad_client.sources.directory import DirectorySource
from fedrad_client.tasks.base import create_task
from fedrad_client.training.device import Device
from fedrad_common.planning.fingerprint import compute_fingerprint
from fedrad_common.planning.plan import Capacity
from fedrad_common.tasks.segmentation.planner import create_plan
from tests.support import scans


def open_site(directory, **settings):
    """Return the task, dataset and plan for the cases in `directory / "data"`."""
    study = scans.create_study(**settings)
    task = create_task(study, Device.from_name("cpu"))
    dataset = SiteDataset(
        DirectorySource(directory / "data", cache_directory=directory / "cache"),
        task.study,
        task,
        cache_directory=directory / "cache",
        splits_file=directory / "splits.json",
    )
    capacity = Capacity(device="cpu", memory_gb=8)
    return (
        task,
        dataset,
        create_plan(study, compute_fingerprint(dataset.profiles.values()), capacity, 1),
    )
