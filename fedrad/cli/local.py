"""Top-level commands, which run on one machine."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated, Literal

import typer

import fedrad
from fedrad.cli import comparison_options, terminal
from fedrad.cli.terminal import (
    DashboardOption,
    DeviceOption,
    PortOption,
    RunOption,
    SetOption,
    SettingsOption,
    StudyArgument,
    StudyOption,
    TokenOption,
)
from fedrad_common.errors import UserError, format_count, suggest_alternative

app = terminal.create_app(
    "Federated learning for hospital imaging. Research software, not a medical device."
)

ModelArgument = Annotated[Path, typer.Argument(help="A model directory, such as run/model.")]
DataArgument = Annotated[Path, typer.Argument(help="A site directory with scans and masks.")]
SitesOption = Annotated[list[str], typer.Option(metavar="NAME=DIR", help="Repeat for each site.")]
OutOption = Annotated[Path, typer.Option(help="The output directory.")]


@app.callback(invoke_without_command=True)
def _show_version(
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    if version:
        print(f"fedrad {fedrad.__version__}")
        raise typer.Exit


@app.command("demo")
def start_demo(
    task: Annotated[
        Literal["segmentation", "nodule", "outcome"], typer.Argument()
    ] = "segmentation",
    out: Annotated[Path | None, typer.Option(help="New directory; default: fedrad-demo.")] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 10,
    device: DeviceOption = "auto",
    server_host: Annotated[
        str | None,
        typer.Option(help="Only create the directories for a server on this host and its sites."),
    ] = None,
) -> None:
    """Train across three simulated hospitals, on synthetic scans."""
    from fedrad.demo.run import NOTE, create_deployment, run_demo

    if server_host:
        directory = create_deployment(task, out, server_host, rounds=rounds)
        print(f"The server and its sites can start from {directory}.")
        return
    run, overlay = run_demo(task, out, rounds=rounds, device=device)
    terminal.print_run(run)
    print(f"Overlay: {overlay}\n\n{NOTE}")


@app.command("init")
def write_study_template(
    template: Annotated[
        str, typer.Argument(help="segmentation, pancreas-parts, lung-nodule or gastric-recurrence.")
    ],
    out: Annotated[Path, typer.Option(help="The file to write.")] = Path("study.yaml"),
) -> None:
    """Write a commented study file."""
    from fedrad_common.storage import write_text

    templates = {
        file.name.removesuffix(".yaml"): file for file in (files("fedrad") / "templates").iterdir()
    }
    if template not in templates:
        raise UserError(
            f"There is no template '{template}'. {suggest_alternative(template, templates)}"
        )
    if out.exists():
        raise UserError(f"{out} already exists. Specify another file with `--out`.")
    write_text(out, templates[template].read_text(encoding="utf-8"))
    print(f"Wrote {out}. Check its name, and its labels or target.")


@app.command("split")
def split_data(
    data: DataArgument,
    out: OutOption,
    sites: Annotated[int | None, typer.Option(min=1, help="Number of random partitions.")] = None,
    dirichlet: Annotated[
        float | None,
        typer.Option(metavar="ALPHA", help="Dirichlet concentration; lower is less even."),
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="With --dirichlet, the class column.")
    ] = None,
    by: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Create one site per value.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Partition a dataset into site directories, by patient."""
    from fedrad.split import split_dataset

    cases_by_site = split_dataset(
        data, out, sites=sites, dirichlet=dirichlet, target=target, by=by, seed=seed
    )
    for site, cases in cases_by_site.items():
        patient_count = len({case.patient_key for case in cases})
        print(
            f"{out / site}: {format_count(len(cases), 'case')} "
            f"of {format_count(patient_count, 'patient')}"
        )


@app.command("simulate")
def simulate_study(
    study: StudyArgument,
    site: SitesOption,
    out: RunOption,
    overrides: SetOption = None,
    engine: Annotated[Literal["grpc", "ray"], typer.Option(help="The simulation engine.")] = "grpc",
    ray_address: Annotated[
        str | None, typer.Option(help="A running Ray cluster with access to the same paths.")
    ] = None,
    device: DeviceOption = "auto",
    dashboard: DashboardOption = True,
    dashboard_port: PortOption = None,
    dashboard_token: TokenOption = None,
) -> None:
    """Run a study on this machine, with one process per site."""
    loaded_study = terminal.load_study(study, overrides)
    sites = terminal.parse_pairs("--site", "NAME=DIR", site)
    dashboard_server = terminal.create_dashboard(dashboard, dashboard_port, dashboard_token)
    run = fedrad.simulate(
        loaded_study,
        sites,
        out,
        device=device,
        engine=engine,
        ray_address=ray_address,
        dashboard=dashboard_server,
    )
    terminal.print_run(run)


@app.command("compare")
def compare_methods(
    study: StudyArgument,
    site: SitesOption,
    out: comparison_options.OutOption,
    vary: comparison_options.VaryOption = None,
    methods: comparison_options.MethodsOption = None,
    folds: comparison_options.FoldsOption = None,
    repeats: comparison_options.RepeatsOption = 1,
    overrides: SetOption = None,
    device: DeviceOption = "auto",
    dashboard: DashboardOption = True,
    dashboard_port: PortOption = None,
    dashboard_token: TokenOption = None,
) -> None:
    """Simulate several methods on the same patients, and write one report with statistics."""
    comparison = fedrad.compare(
        terminal.load_study(study, overrides),
        terminal.parse_pairs("--site", "NAME=DIR", site),
        out,
        vary=comparison_options.parse_vary_options(vary),
        methods=comparison_options.load_methods(methods),
        folds=folds,
        repeats=repeats,
        device=device,
        dashboard=terminal.create_dashboard(dashboard, dashboard_port, dashboard_token),
    )
    comparison_options.print_comparison(comparison)


@app.command("predict")
def predict_cases(
    model: ModelArgument,
    images: Annotated[
        Path, typer.Argument(metavar="INPUT", help="A scan, DICOM files, or a directory of scans.")
    ],
    out: OutOption,
    output_format: Annotated[Literal["nifti", "dicom-seg"], typer.Option("--format")] = "nifti",
    state: SettingsOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Run a model on new scans, and write its masks, measurements or risks."""
    rows = fedrad.predict(
        model, images, out, output_format=output_format, state=state, device=device
    )
    case_count = len({row["case_id"] for row in rows})
    print(f"Wrote predictions.csv and the files of {format_count(case_count, 'case')} to {out}")


@app.command("evaluate")
def evaluate_model(
    model: ModelArgument,
    data: DataArgument,
    out: OutOption,
    state: SettingsOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Score a model on every case of a site directory."""
    from fedrad_common.models.directory import ModelDescription

    summary = fedrad.evaluate(model, data, out, state=state, device=device)
    if summary:
        terminal.print_scores(ModelDescription.load(model / "model.json").study, summary, {})
    print(f"\nReport: {out / 'report.html'}")


@app.command("convert")
def convert_data(
    data: Annotated[Path, typer.Argument(help="DICOM files, or any other site directory.")],
    out: OutOption,
    study: StudyOption = None,
    state: SettingsOption = None,
) -> None:
    """Convert a site directory to NIfTI. Without --study, all series and structures."""
    from fedrad_client.conversion import convert_to_nifti

    loaded_study = terminal.load_study(study) if study else None
    case_count = convert_to_nifti(data, out, study=loaded_study, state=state)
    print(f"Wrote {format_count(case_count, 'case')} to {out}")


@app.command("export")
def export_model(
    model: ModelArgument,
    output_format: Annotated[Literal["monai-bundle", "onnx"], typer.Option("--format")],
    out: Annotated[Path, typer.Option(help="A new bundle directory, or a new .onnx file.")],
) -> None:
    """Export a model to a format that runs without fedrad."""
    from fedrad_client.export.bundle import export_bundle
    from fedrad_client.export.onnx_model import export_onnx

    export = export_onnx if output_format == "onnx" else export_bundle
    export(model, out)
    print(f"Wrote {out}")


@app.command("report")
def regenerate_report(
    run: Annotated[Path, typer.Argument(help="A run, finished or not, or a comparison.")],
) -> None:
    """Regenerate report.html, with its tables and figures."""
    from fedrad_server.reporting.comparison_report import write_comparison_report
    from fedrad_server.reporting.run_report import write_report
    from fedrad_server.run.comparison import COMPARISON_FILE, ComparisonDirectory
    from fedrad_server.run.directory import RunDirectory

    if (run / COMPARISON_FILE).exists():
        print(f"Report: {write_comparison_report(ComparisonDirectory(run))}")
    else:
        print(f"Report: {write_report(RunDirectory(run))}")


@app.command("health")
def check_health(
    directory: Annotated[
        Path,
        typer.Argument(metavar="DIR", envvar="FEDRAD_STATE", help="A state or server directory."),
    ],
) -> None:
    """Exit with status 0 if a site or server is running in the directory, otherwise 1."""
    from fedrad_common.storage import is_directory_locked

    is_running = directory.is_dir() and is_directory_locked(directory)
    print(f"{'A' if is_running else 'No'} site or server is running on {directory}.")
    raise typer.Exit(0 if is_running else 1)
