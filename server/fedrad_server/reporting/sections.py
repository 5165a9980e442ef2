"""Report blocks about runs: the participating sites, privacy and external validation."""

from collections.abc import Sequence
from dataclasses import replace

from fedrad_common.errors import format_count
from fedrad_common.privacy.accounting import format_epsilon
from fedrad_common.privacy.statement import describe_training_disclosures
from fedrad_common.reporting.comparison import (
    build_difference_tables,
    build_site_tables,
    list_method_pairs,
)
from fedrad_common.reporting.document import (
    Block,
    Bullets,
    Cell,
    Plot,
    Plots,
    ReportSection,
    Score,
    Table,
    Text,
)
from fedrad_common.reporting.results import ReportResults, build_result_sections
from fedrad_server.run.directory import RunDirectory


def format_site_count(count: int, *, simulated: bool) -> str:
    """Return a phrase such as "3 sites" or "3 simulated sites"."""
    return format_count(count, "simulated site" if simulated else "site")


def build_sites_table(runs: Sequence[RunDirectory]) -> Table:
    """Tabulate each site's cases in the first run, and its rounds over all federated `runs`."""
    federated_runs = [run for run in runs if not run.study.strategy_entry.pools_data]
    rounds = [result for run in federated_runs or runs for result in run.metrics.rounds]
    rows: list[list[Cell]] = [
        [
            site,
            metadata.device_name,
            sum(metadata.patients.values()),
            *metadata.cases.values(),
            sum(site in result.trained for result in rounds),
        ]
        for site, metadata in runs[0].record.sites.items()
    ]
    header = ["Site", "Device", "Patients", "Training cases", "Validation cases", "Test cases"]
    header.append(f"Rounds trained, of {len(rounds)}")
    caption = "The sites, with their cases in the first run" if len(runs) > 1 else "The sites"
    return Table("sites", caption, header, rows, label_column_count=2)


def describe_excluded_sites(evaluation: RunDirectory) -> Text | None:
    """Return a note on the sites without results of their own, or None if there are none."""
    statistics = evaluation.load_statistics()
    pooled_sites = [site for site in statistics.included if site not in statistics.sites]
    missing_sites = [
        site for site in evaluation.study.sites or () if site not in statistics.included
    ]
    sentences = []
    if pooled_sites:
        sentences.append(
            "Only in the pooled results, so that no score is based on too few patients: "
            f"{', '.join(pooled_sites)}."
        )
    if missing_sites:
        sentences.append(
            f"Excluded, being absent or with too few test patients: {', '.join(missing_sites)}."
        )
    return Text(" ".join(sentences), "quiet") if sentences else None


def build_privacy_section(run: RunDirectory) -> ReportSection:
    """List the run's disclosures, and the privacy budget that each site has spent."""
    privacy = run.metrics.privacy
    rows: list[list[Cell]] = [
        [
            site,
            format_epsilon(expenditure.epsilon),
            *(Score(value, format_spec="g") for value in (expenditure.delta, *steps)),
        ]
        for site, expenditure in privacy.sites.items()
        for steps in expenditure.history
    ]
    table = Table(
        "privacy",
        "Privacy budget spent",
        ["Site", "Epsilon", "Delta", "Noise multiplier", "Sample rate", "Steps"],
        rows,
        note="As each site last reported it, for this run alone, by Opacus's PRV accountant. Other "
        "runs on the same patients, including those for hyperparameter tuning, add to it. Each "
        "site's ledger has its total.",
    )
    disclosures = describe_training_disclosures(run.study, masked=privacy.secure_aggregation)
    return ReportSection("Privacy", [Bullets(disclosures), table])


def build_external_section(evaluation: RunDirectory | None) -> ReportSection:
    """Return the results at the validation-only sites. The section is empty without them."""
    title = "External validation"
    if not evaluation:
        return ReportSection(title, [])
    study, statistics = evaluation.study, evaluation.load_statistics()
    exclusions = describe_excluded_sites(evaluation)
    pooled = statistics.pooled
    if not pooled:
        return ReportSection(title, [exclusions])
    blocks: list[Block] = [
        *study.task_definition.build_score_tables(study, pooled),
        *build_difference_tables(study, {"": pooled}, list_method_pairs(pooled)),
    ]
    if len(statistics.included) > 1:
        blocks += build_site_tables(study, statistics.sites)
    for section in build_result_sections(study, ReportResults(pooled)):
        blocks += section.nonempty_blocks
    introduction = Text(
        f"On {pooled.patients} patients at {', '.join(statistics.included)}, which took no part in "
        "training. They are in none of the other results."
    )
    return ReportSection(title, [introduction, exclusions, *map(_add_external_prefix, blocks)])


def _add_external_prefix(block: Block) -> Block:
    """Rename the block's exported files, which would collide with the internal results'."""
    if isinstance(block, Plots):
        return Plots(
            [Plot(f"external-{plot.name}", plot.svg, plot.caption) for plot in block.plots]
        )
    return replace(block, name=f"external-{block.name}") if isinstance(block, Table) else block
