"""Run a Flower app on a stock SuperLink and SuperNodes, on loopback with TLS."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from fedrad_common.transport.address import find_free_port
from fedrad_common.transport.keys import generate_key_pem, load_key
from fedrad_server.membership.authority import CertificateAuthority
from tests.support import flower_launchers
from tests.support.subprocesses import start_processes

TIMEOUT_S = 1500


def run_flower_app(
    directory: Path,
    app: Path,
    run_config: str,
    node_configs: Iterable[str],
    *,
    use_fast_launchers: bool = False,
    **environment: str,
) -> str:
    """Run `app` with one SuperNode per node config, and return the output of `flwr run`.

    `use_fast_launchers` selects those of `flower_launchers`, which a benchmark must not use.
    """
    port = find_free_port()
    _write_connection_files(directory, port)
    search_path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    fork_servers = []
    if use_fast_launchers:
        flower_launchers.write_launchers(directory / "bin")
        search_path = f"{directory / 'bin'}:{search_path}"
        fork_servers.append([sys.executable, "-P", flower_launchers.__file__])
    environment |= {
        "FLWR_HOME": str(directory),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "NO_PROXY": "127.0.0.1",
        "PATH": search_path,
    }
    options = {"cwd": directory, "env": os.environ | environment}
    superlink = (
        f"flower-superlink --port {port} --disable-runtime-dependency-installation "
        "--ssl-ca-certfile ca.pem --ssl-certfile link.pem --ssl-keyfile key.pem"
    ).split()
    supernode = f"flower-supernode --superlink 127.0.0.1:{port} --root-certificates ca.pem".split()
    node_arguments = [
        ["--port", find_free_port(), *(["--node-config", config] if config else [])]
        for config in node_configs
    ]
    with (
        start_processes(directory / "clientapp.log", *fork_servers, program=(), **options),
        start_processes(directory / "link.log", superlink, program=(), **options) as (server,),
    ):
        while not _is_listening(port):
            assert server.poll() is None
            time.sleep(0.1)
        with start_processes(
            directory / "nodes.log", *node_arguments, program=supernode, **options
        ):
            command = ["flwr", "run", app, "test", "--stream", "--run-config", run_config]
            result = subprocess.run(
                command, capture_output=True, text=True, timeout=TIMEOUT_S, **options
            )
    return result.stdout + result.stderr


def _write_connection_files(directory: Path, port: int) -> None:
    authority, key_pem = CertificateAuthority.create(), generate_key_pem()
    certificate = authority.issue_server_certificate("127.0.0.1", load_key(key_pem).public_key())
    (directory / "ca.pem").write_text(authority.certificate_pem)
    (directory / "key.pem").write_text(key_pem)
    (directory / "link.pem").write_text(certificate)
    (directory / "config.toml").write_text(
        f'[superlink.test]\naddress = "127.0.0.1:{port}"\n'
        f'root-certificates = "{directory}/ca.pem"\n'
    )


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
