"""Output of `fedrad client budget` and `fedrad client audit`."""

import json
from typing import Any

from rich.filesize import decimal

from fedrad.cli.terminal import print_table
from fedrad_client.privacy.audit_log import AuditLog
from fedrad_client.privacy.identity import Identity
from fedrad_client.privacy.ledger import BudgetReport
from fedrad_client.site.state import SiteState
from fedrad_common.errors import format_count
from fedrad_common.privacy.accounting import format_epsilon


def print_budget(budget: BudgetReport, as_json: bool) -> None:
    """Print the epsilon of each run, their composition, and the policy's cap."""
    if as_json:
        print(json.dumps(budget, indent=2))
        return
    runs = budget["runs"]
    max_epsilon = budget["max_epsilon"]
    rows = [
        [
            run["study"],
            run["started"][:10],
            f"each {run['unit']}" if run["unit"] else "none: no DP",
            str(sum(steps.count for steps in run["history"])) if run["unit"] else "-",
            "no bound" if run["epsilon"] is None else format_epsilon(run["epsilon"]),
        ]
        for run in runs
    ]
    if rows:
        print_table(
            [["Study", "Started", "Protects", "Steps", "Epsilon"], *rows], align_right=False
        )
        print()
    print(
        f"Spent by all runs with DP together: epsilon {format_epsilon(budget['epsilon'])} at delta "
        f"{budget['delta']:g}."
    )
    print(
        f"The cap is {max_epsilon:g}."
        if max_epsilon
        else "There is no cap. Set `policy.max_epsilon` for one."
    )
    non_private_count = sum(not run["unit"] for run in runs)
    if non_private_count:
        print(
            "No epsilon applies to the training patients of "
            f"{format_count(non_private_count, 'run')} without DP."
        )


def print_audit(state: SiteState, as_json: bool) -> None:
    """Verify the audit log and print its totals. Raises `UserError` if the hash chain is broken."""
    audit_log = AuditLog(state.directory)
    summary: dict[str, Any] = {
        "intact": True,
        "log": str(audit_log.path),
        **audit_log.verify_chain(),
    }
    is_enrolled = state.identity_file.exists()
    summary["key_fingerprint"] = (
        Identity.load(state.identity_file).fingerprint if is_enrolled else None
    )
    if as_json:
        print(json.dumps(summary, indent=2))
        return
    rows = [
        [
            row["study"] or "-",
            row["direction"],
            row["kind"],
            str(row["messages"]),
            decimal(row["bytes"]),
        ]
        for row in summary["totals"]
    ]
    if rows:
        print_table([["Study", "Direction", "Type", "Messages", "Size"], *rows], align_right=False)
        print()
    print(f"{audit_log.path} is intact, with {format_count(summary['lines'], 'line')}.")
    if summary["lines"]:
        print(f"Last hash:        {summary['last_hash']} ({summary['last_time']})")
    if is_enrolled:
        print(f"Key fingerprint:  {summary['key_fingerprint']}")
