"""The JSON of `fedrad client check`, which scripts read."""

import json

from fedrad.cli.check_output import print_check_result
from fedrad_client.check.data import summarize_cases
from fedrad_client.check.site import SiteCheckResult
from fedrad_common.errors import ValidationIssue


def test_json_keeps_the_keys_of_release_0_4_0(capsys):
    issue = ValidationIssue("port", "cannot connect", "Start the server.")
    print_check_result(SiteCheckResult(summarize_cases([], {}), [issue], [], []), as_json=True)
    output = json.loads(capsys.readouterr().out)
    assert " ".join(output) == "ok data findings notes passed_over contact_sheets server training"
    assert output["findings"] == [
        {"where": "port", "cause": "cannot connect", "remedy": "Start the server."}
    ]
