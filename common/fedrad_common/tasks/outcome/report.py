"""The report sections of `outcome`."""

from fedrad_common.config.study import Study
from fedrad_common.reporting import comparison
from fedrad_common.reporting.classification import build_risk_sections
from fedrad_common.reporting.document import Cell, ReportSection, Table
from fedrad_common.reporting.glossary import ALL_SITES
from fedrad_common.reporting.results import ReportResults
from fedrad_common.statistics.risk_metrics import THRESHOLD_METRIC_NAMES


def build_outcome_sections(study: Study, results: ReportResults) -> list[ReportSection]:
    """Return the risk curves, after one model's gain over the baseline or the scores by site."""
    if not results.statistics:
        return []
    if results.summary:
        results_by_site = {ALL_SITES: results.statistics, **results.sites}
        pairs = comparison.list_method_pairs(results.statistics)
        tables = comparison.build_difference_tables(study, results_by_site, pairs)
        first_section = ReportSection("The gain over the clinical columns", tables)
    else:
        table = _build_site_table(study, results.sites)
        first_section = ReportSection("Classification at each site", [table])
    return [first_section, *build_risk_sections(study, results)]


def _build_site_table(study: Study, sites: comparison.ResultsBySite) -> Table:
    rows: list[list[Cell]] = [
        [site, *row]
        for site, results in sites.items()
        for row in comparison.build_method_rows(results, THRESHOLD_METRIC_NAMES)
    ]
    header = ["Site", *comparison.build_method_header(study, THRESHOLD_METRIC_NAMES)]
    caption = "Scores at each site's decision threshold"
    return Table("calls-by-site", caption, header, rows, label_column_count=2)
