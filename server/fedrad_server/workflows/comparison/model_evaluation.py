"""`server evaluate`: a comparison of models that have already been trained."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path

from fedrad_common.config.study import Study
from fedrad_common.errors import UserError
from fedrad_common.models.directory import Model
from fedrad_common.statistics.design import MAX_METHODS, ComparisonDesign
from fedrad_common.storage import lock_directory
from fedrad_server.membership.server_directory import ServerDirectory
from fedrad_server.run.comparison import ComparisonDirectory, MethodRecord
from fedrad_server.workflows.comparison.grid import format_cli_value
from fedrad_server.workflows.comparison.server import open_comparison_server
from fedrad_server.workflows.evaluation import remove_training_settings
from fedrad_server.workflows.launch import list_invited_sites

MAX_MODELS_FOR_ALL_PAIRS = 5  # with more, each model is compared only with the first
_OVERRIDABLE_KEYS = ("name", "sites", "subgroups", "deadline")


def evaluate_at_sites(
    server_path: Path,
    model_paths: Sequence[Path],
    output_directory: Path,
    overrides: Mapping[str, object],
) -> ComparisonDirectory:
    """Test finished models at the invited sites, on patients that none of the models has used.

    Each of `model_paths` is a model or run directory. Raises `UserError` if the models differ in
    task, labels or target, or if the sites are not invited.
    """
    server_directory = ServerDirectory(server_path)
    directories = _name_models(model_paths)
    model_ids, studies = {}, {}
    for name, directory in directories.items():
        model = Model.load(directory)
        model_ids[name] = _compute_model_id(name, model)
        studies[name] = model.description.study
    study = _create_evaluation_study(studies, overrides)
    design = ComparisonDesign(
        methods={name: [model_id] for name, model_id in model_ids.items()},
        pairs=_list_model_pairs(list(directories)),
    )
    models = {model_ids[name]: directory for name, directory in directories.items()}
    training_sites = {site for trained in studies.values() for site in trained.sites or ()}

    with lock_directory(server_path, "server"):
        sites = _resolve_sites(server_directory, study)
        comparison = ComparisonDirectory.open_or_create(output_directory, study, simulated=False)
        if comparison.has_started:
            raise UserError(
                f"{output_directory} holds a comparison with runs of its own. Name a new `--out`."
            )
        record = comparison.record
        record.command = [
            *("fedrad", "server", "evaluate", str(server_path.resolve())),
            *map(str, directories.values()),
            *(f"--set={key}={format_cli_value(value)}" for key, value in overrides.items()),
        ]
        record.methods = [
            MethodRecord(name=name, settings={}, model=directory)
            for name, directory in directories.items()
        ]
        internal_sites = [site for site in sites if site in training_sites]
        external_sites = [site for site in sites if site not in training_sites]
        with open_comparison_server(server_directory, comparison) as server:
            record.internal = server.evaluate_models(
                internal_sites, design, models, requires_all_sites=True
            )
            record.external = server.evaluate_models(
                external_sites, design, models, requires_all_sites=True
            )
    return comparison


def _name_models(paths: Sequence[Path]) -> dict[str, Path]:
    """Return the model directories, each named by the part of its path that distinguishes it."""
    directories = [
        (path / "model" if (path / "run.json").exists() else path).resolve() for path in paths
    ]
    if not 0 < len(set(directories)) == len(directories) <= MAX_METHODS:
        raise UserError(f"Give 1 to {MAX_METHODS} model directories, each once.")
    named_paths = [path.parent if path.name == "model" else path for path in directories]
    common_parent = os.path.commonpath([path.parent for path in named_paths])
    names = [os.path.relpath(path, common_parent) for path in named_paths]
    return dict(zip(names, directories, strict=True))


def _compute_model_id(name: str, model: Model) -> str:
    digest = hashlib.sha256(name.encode())
    for array in (*model.weights.values(), *model.classifier.values()):
        digest.update(array.tobytes())
    return digest.hexdigest()[:16]


def _list_model_pairs(names: list[str]) -> list[tuple[str, str]]:
    reference, *other_names = names
    pairs = [(name, reference) for name in other_names]
    if len(names) <= MAX_MODELS_FOR_ALL_PAIRS:
        pairs += combinations(other_names, 2)
    return pairs


def _create_evaluation_study(
    studies: Mapping[str, Study], overrides: Mapping[str, object]
) -> Study:
    (first_name, first_study), *other_studies = studies.items()
    for name, study in other_studies:
        for key in ("task", "labels", "target"):
            if getattr(study, key) != getattr(first_study, key):
                raise UserError(
                    f"{name} has the {key} {getattr(study, key)}, and {first_name} has "
                    f"{getattr(first_study, key)}. Models that are evaluated together must have "
                    "the same task, labels and target."
                )
    for key in overrides:
        if key.partition(".")[0].lower() not in _OVERRIDABLE_KEYS:
            raise UserError(
                f"A finished model's '{key}' is fixed. Set only: {', '.join(_OVERRIDABLE_KEYS)}."
            )
    return remove_training_settings(first_study, overrides)


def _resolve_sites(server_directory: ServerDirectory, study: Study) -> list[str]:
    invited_sites = list_invited_sites(server_directory, study.name)
    sites = study.sites or invited_sites
    if not sites or not server_directory.load_members().keys() >= set(sites):
        raise UserError(
            f"The models are of the study '{study.name}'. Invite the sites to it with "
            f"`fedrad server invite --study`. Invited so far: {', '.join(invited_sites) or 'none'}."
        )
    return sites
