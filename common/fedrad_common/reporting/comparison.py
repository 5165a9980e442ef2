"""Tables that compare several methods on the same patients."""

from collections.abc import Mapping, Sequence

from fedrad_common.config.study import Study
from fedrad_common.reporting.document import Cell, Score, Table
from fedrad_common.reporting.formatting import get_headline_metrics, get_title
from fedrad_common.reporting.glossary import describe_metrics
from fedrad_common.statistics.metrics import MeanMetric, Metric
from fedrad_common.statistics.results import Estimate, StatisticalResults

ResultsBySite = Mapping[str, StatisticalResults]  # a key may also name a pooled set of patients
MethodPairs = Sequence[tuple[str, str]]


def list_methods(results: StatisticalResults) -> list[str]:
    """Return the names of the methods that have an estimate."""
    return list(dict.fromkeys(estimate.method for estimate in results.figures))


def list_method_pairs(results: StatisticalResults) -> list[tuple[str, str]]:
    """Return each method with each reference method that it was tested against."""
    differences = (e for e in results.figures if e.against and not e.subgroup)
    return list(dict.fromkeys((estimate.method, estimate.against) for estimate in differences))


def get_test_cells(estimate: Estimate | None) -> list[Cell]:
    """Return three cells: the estimate, its p-value and its Holm-adjusted p-value."""
    p_values = (estimate.p, estimate.p_holm) if estimate else (None, None)
    return [Score.from_estimate(estimate), *(Score.from_optional(p, "p") for p in p_values)]


def build_method_header(study: Study, names: Sequence[str]) -> list[str]:
    """Return the header of `build_method_rows`."""
    return ["Method", *(get_title(study, name) for name in names)]


def build_method_rows(
    results: StatisticalResults, names: Sequence[str], **key_fields: str
) -> list[list[Cell]]:
    """Return one row per method: its name, then its estimate of each metric in `names`."""
    return [
        [
            method,
            *(Score.from_estimate(results.of(method, n, **key_fields)) for n in names),
        ]
        for method in list_methods(results)
    ]


def list_mean_metrics(study: Study) -> list[str]:
    """Return the names of the task's metrics that are means of a column."""
    metrics = study.task_definition.get_metrics(study)
    return [metric.name for metric in metrics if isinstance(metric, MeanMetric)]


def build_ranking_table(study: Study, results: StatisticalResults) -> Table:
    """Return the headline scores of every method."""
    names = get_headline_metrics(study)
    header = build_method_header(study, names)
    return Table("ranking", "Test scores", header, build_method_rows(results, names))


def build_mean_table(study: Study, results: StatisticalResults, name: str, caption: str) -> Table:
    """Return every `MeanMetric` of every method."""
    names = list_mean_metrics(study)
    header, rows = build_method_header(study, names), build_method_rows(results, names)
    return Table(name, caption, header, rows, note=describe_metrics(study))


def build_site_tables(study: Study, sites: ResultsBySite) -> list[Table]:
    """Return a table for each headline score, with a column for each site."""
    methods = list_methods(next(iter(sites.values()))) if sites else []
    header = ["Method", *(f"{site} ({results.patients})" for site, results in sites.items())]
    tables = []
    for name in get_headline_metrics(study):
        rows: list[list[Cell]] = [
            [method, *(Score.from_estimate(r.of(method, name)) for r in sites.values())]
            for method in methods
        ]
        caption = f"{get_title(study, name)} at each site, with its number of test patients"
        tables.append(Table(f"{name}-by-site", caption, header, rows))
    return tables


def build_difference_tables(
    study: Study, sites: ResultsBySite, pairs: MethodPairs, name: str = "difference"
) -> list[Table]:
    """Return a table of paired differences for each metric that has a paired test."""
    metrics = [metric for metric in study.task_definition.get_metrics(study) if metric.paired_test]
    tables = []
    for metric in metrics:
        if not metric.listed_with:
            secondary_metrics = [other for other in metrics if other.listed_with == metric.name]
            tables.append(_build_difference_table(name, metric, secondary_metrics, sites, pairs))
    return tables


def _build_difference_table(
    name: str,
    metric: Metric,
    secondary_metrics: Sequence[Metric],
    sites: ResultsBySite,
    pairs: MethodPairs,
) -> Table:
    has_site_column = len(sites) > 1
    label_titles = ["Method", "Against", "Site"] if has_site_column else ["Method", "Against"]
    header = [*label_titles, metric.title, "p", "Holm's p"]
    for secondary in secondary_metrics:
        header += [secondary.title, f"Holm's p of {secondary.title}"]
    rows = []
    for method, reference in pairs:
        for site, results in sites.items():
            estimate = results.of(method, metric.name, against=reference)
            if not estimate:
                continue
            row: list[Cell] = [method, reference, site] if has_site_column else [method, reference]
            row += get_test_cells(estimate)
            for secondary in secondary_metrics:
                estimate = results.of(method, secondary.name, against=reference)
                score, _, p_holm = get_test_cells(estimate)
                row += [score, p_holm]
            rows.append(row)
    caption = f"Paired differences in {metric.title}"
    return Table(
        f"{name}-in-{metric.name}", caption, header, rows, len(label_titles), metric.difference_note
    )
