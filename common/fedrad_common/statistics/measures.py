"""Expands a task's metrics into the measures of each method, label, subgroup and method pair."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fedrad_common.aggregation.groups import find_suppressed_subgroups
from fedrad_common.config.study import Study
from fedrad_common.statistics.case_results import CaseResults
from fedrad_common.statistics.design import ComparisonDesign
from fedrad_common.statistics.metrics import Measure, Metric
from fedrad_common.statistics.results import EstimateKey


def create_measures(
    study: Study,
    metrics: Sequence[Metric],
    design: ComparisonDesign,
    results_by_method: Mapping[str, CaseResults],
) -> dict[EstimateKey, Measure]:
    """Return every measure of a report.

    The keys and their order depend only on the study and the design, so they are the same at every
    site. The order is the layout of the sums, which run journals store.
    """
    measures: dict[EstimateKey, Measure] = {}
    for method, results in results_by_method.items():
        for metric in metrics:
            measure = results.find_measure(metric)
            if measure:
                measures[EstimateKey(method, metric.name)] = measure
            for label_name, label_measure in metric.create_label_measures(results):
                measures[EstimateKey(method, metric.name, part=label_name)] = label_measure
        measures.update(_create_subgroup_measures(study, metrics, method, results))
    paired_metrics = [metric for metric in metrics if metric.paired_test]
    paired_metrics.sort(key=lambda metric: metric.paired_test != "wilcoxon")
    for method, reference in design.all_pairs:
        for metric in paired_metrics:
            measures[EstimateKey(method, metric.name, reference)] = metric.create_difference(
                results_by_method[method], results_by_method[reference]
            )
    return measures


def _create_subgroup_measures(
    study: Study, metrics: Sequence[Metric], method: str, results: CaseResults
) -> Iterator[tuple[EstimateKey, Measure]]:
    metrics = [metric for metric in metrics if metric.subgroup_test]
    for subgroup, groups in {**study.task_definition.subgroups, **study.subgroup_names}.items():
        is_from_study = subgroup in study.subgroups
        column = f"subgroup/{subgroup}" if is_from_study else subgroup
        group_masks = _find_releasable_groups(results, metrics, column, groups)
        for metric in metrics:
            measures = [metric.create_subgroup_measure(results, mask) for mask in group_masks]
            for group, measure in zip(groups, measures, strict=True):
                yield EstimateKey(method, metric.name, subgroup=subgroup, group=group), measure
            if is_from_study:
                for group, measure in zip(groups[1:], measures[1:], strict=True):
                    key = EstimateKey(method, metric.name, groups[0], "", subgroup, group)
                    yield key, measure.subtract(measures[0], metric.subgroup_test)


def _find_releasable_groups(
    results: CaseResults, metrics: Sequence[Metric], column: str, groups: Sequence[str]
) -> np.ndarray:
    """Return the row mask of each group (group, row). A suppressed group selects no rows."""
    group_masks = np.array([results.find_rows(column, group) for group in groups])
    ungrouped_mask = ~group_masks.any(axis=0)
    is_suppressed = np.zeros(len(groups), bool)
    for metric in metrics:
        is_defined = metric.find_defined_rows(results)
        membership = np.array(
            [results.sum_by_patient(m & is_defined) > 0 for m in (*group_masks, ungrouped_mask)]
        )
        is_suppressed |= find_suppressed_subgroups(
            membership[:-1].T, results.min_patients, is_ungrouped=membership[-1]
        )
    return group_masks & ~is_suppressed[:, None]
