"""The half of the task that the server and the sites share. It must not import torch."""

import math
from typing import Annotated

from pydantic import Field

from fedrad_common.aggregation.sums import Sums
from fedrad_common.config.study import Study
from fedrad_common.metrics.summary import Summary
from fedrad_common.networks.shape import NetworkShape
from fedrad_common.planning.fingerprint import compute_medians
from fedrad_common.planning.intensities import infer_modality, plan_preprocessing
from fedrad_common.planning.plan import Capacity, NetworkPlan, Plan
from fedrad_common.settings_file import Section
from fedrad_common.statistics.metrics import MeanMetric, Metric
from fedrad_common.tasks.definition import TaskDefinition

METRICS = (
    MeanMetric("similarity", "Volume similarity", paired_test="wilcoxon", subgroup_test="welch"),
    MeanMetric("error_ml", "Absolute error in ml", bounds=(0, math.inf)),
)


class VolumeOptions(Section):
    grid_size: Annotated[int, Field(ge=8, le=128)] = 24  # voxels on each axis of the input


class VolumeDefinition(TaskDefinition):
    options = VolumeOptions
    selection_metric = "similarity"
    summary_columns = ("similarity", "error_ml")

    def create_plan(
        self, study: Study, fingerprint: Sums, capacity: Capacity, site_count: int
    ) -> Plan:
        grid_size = study.get_task_options(VolumeOptions).grid_size
        spacing_mm = (compute_medians(fingerprint["extent_mm"]) / grid_size).round(2)
        shape = NetworkShape(
            in_channels=len(fingerprint["landmarks"]),
            out_channels=1,
            widths=[8],
            strides=[[1, 1, 1]],
            kernels=[[3, 3, 3]],
        )
        network_name = study.network.name if study.network else "volume-net"
        options = study.network.options if study.network else {}
        return Plan(
            sized_for=capacity,
            modality=infer_modality(study, fingerprint),
            preprocessing=plan_preprocessing(study, fingerprint, spacing_mm, is_in_hu=False),
            network=NetworkPlan(name=network_name, options=options, shape=shape),
            patch_size=(grid_size, grid_size, grid_size),
            patch_multiple=None,
            batch_size=study.training.batch_size or 2,
            samples_per_case=study.training.samples_per_case or 10,
            learning_rate=study.training.learning_rate or 0.01,
            rounds=study.rounds or 10,
        )

    def get_metrics(self, study: Study) -> tuple[Metric, ...]:
        return METRICS

    def summarize_sums(self, study: Study, sums: Sums) -> Summary | None:
        case_count = round(float(sums["cases"]))
        if not case_count:
            return None
        means = {metric.name: float(sums[metric.name]) / case_count for metric in METRICS}
        return {"cases": case_count, **means}

    def describe_output(self, study: Study) -> str:
        return f"the total volume of {', '.join(study.label_names)}, in ml"

    def describe_metrics(self, study: Study) -> str:
        return "Volume similarity is 1 - |predicted - true| / (predicted + true): 1 is best."
