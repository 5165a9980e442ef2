"""The hospital's and the server's commands in containers.md, on the files in `deploy/`.

`.ci/compose` runs this once it has built the image, so `make test` does not collect it.
"""

import os
import subprocess

import psutil
import pytest
import yaml

from fedrad_common.models.directory import Model
from tests.support import scans
from tests.support.guides import DOCS, read_code_blocks
from tests.support.processes import wait_until


class ComposeProject:
    """A directory with a compose file and its own project name, so no real volume is removed."""

    def __init__(self, directory, role):
        self.directory, self.exports = directory / role, ""
        self.directory.mkdir()
        compose = yaml.safe_load((DOCS.parent / f"deploy/{role}/docker-compose.yml").read_text())
        service = compose["services"][role]
        service["image"] = "fedrad-demo"
        service.pop("deploy", None)  # as the file says for a machine without a GPU
        service["environment"].pop("FEDRAD_DEVICE", None)
        (self.directory / "docker-compose.yml").write_text(yaml.safe_dump(compose))
        self.run_command(f"export COMPOSE_PROJECT_NAME=fedrad-ci-{role}; unset HTTPS_PROXY")

    def run_command(self, command):
        if command.startswith("export"):
            self.exports += f"{command}\n"
        if os.getuid() == 0:
            command = command.removeprefix("sudo ")
        return subprocess.check_output(
            ["sh", "-ec", self.exports + command],
            cwd=self.directory,
            stdin=subprocess.DEVNULL,
            text=True,
            timeout=120,
        )

    def wait_for_log(self, text):
        wait_until(lambda: text in self.run_command("docker compose logs"))


@pytest.fixture
def projects(tmp_path):
    projects = ComposeProject(tmp_path, "server"), ComposeProject(tmp_path, "site")
    yield projects
    for project in projects:
        print(project.run_command("docker compose logs; docker compose down --volumes --timeout 2"))


def test_a_hospital_and_a_server_each_in_their_container(tmp_path, projects):
    server, site = projects
    start_commands, site_commands, server_commands = (
        block.replace("\\\n", "").splitlines() for block in read_code_blocks("containers.md")[-3:]
    )
    host = psutil.net_if_addrs()["docker0"][0].address  # the host's address for containers
    (server.directory / "study.yaml").write_text(scans.STUDY_TEXT + "rounds: 1\n")
    *setup_commands, status, fetch_run = server_commands
    for command in setup_commands:
        server.run_command(command.replace("fl.example.org", host))
    server.wait_for_log("Waiting for north")
    assert "north" in server.run_command(status)

    (server.directory / "north.invite").rename(site.directory / "site.invite")
    data = scans.write_site(tmp_path / "scans", 30)
    chown, export, *start_commands = (
        line.replace("/path/to/scans", str(data)) for line in start_commands
    )
    *final_commands, send_settings = site_commands
    (site.directory / "site.yaml").write_text("policy: {require_masking: false}")  # the only site
    while_stopped = send_settings.replace("exec -T site sh", "run --rm -T --entrypoint sh site")
    for command in (chown, export, while_stopped, *start_commands):
        site.run_command(command.replace("--follow", ""))
    site.wait_for_log("has finished")

    server.run_command("docker compose wait server || true")
    server.run_command(fetch_run)
    for command in final_commands:
        site.run_command(command)
    server_model, site_model = (
        Model.load(server.directory / "run/model"),
        Model.load(site.directory / "results/model"),
    )
    assert all(
        (array == site_model.weights[name]).all() for name, array in server_model.weights.items()
    )
