"""The effect of quantised updates on Dice: python -m benchmarks.rounding_cost DATA

Each seed's hippocampus study runs with the defaults, and again with 32 bits in each direction.
"""

import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import fedrad
from benchmarks.harness import SITE_COUNT
from fedrad.split import split_dataset
from fedrad_common.aggregation import updates

SEEDS = (0, 1, 2)
STUDY = {
    "name": "hippocampus",
    "task": "segmentation",
    "modality": "MR",
    "labels": {1: "anterior", 2: "posterior"},
    "rounds": 10,
    "preprocessing": {"spacing": [1.5, 1.5, 1.5]},
}

with tempfile.TemporaryDirectory() as scratch:
    directory = Path(scratch, "sites")
    sites = {
        site: directory / site
        for site in split_dataset(Path(sys.argv[1], "hippocampus"), directory, sites=SITE_COUNT)
    }
    for seed in SEEDS:
        for name, max_error in (("rounded", updates.MAX_16_BIT_ERROR), ("32 bits", 0)):
            study = fedrad.Study.from_dict(STUDY | {"seed": seed})
            with patch.object(updates, "MAX_16_BIT_ERROR", max_error):
                metrics = fedrad.simulate(study, sites, Path(scratch, f"{name} {seed}")).metrics
            megabytes = (
                sum(traffic.up + traffic.down for traffic in metrics.traffic.values())
                / SITE_COUNT
                / 1e6
            )
            print(
                f"Seed {seed}, {name}: validation {metrics.best.validation.pooled['dice']:.4f}, "
                f"test {metrics.test.pooled['dice']:.4f}, {megabytes:.1f} MB a site",
                flush=True,
            )
