"""The studies of a comparison: each combination of the varied keys, in each fold and repeat."""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import permutations, product
from pathlib import Path
from typing import Any

import yaml

from fedrad_common.config.sections import MAX_FOLDS
from fedrad_common.config.study import Study
from fedrad_common.errors import UserError
from fedrad_common.name_normalization import normalize_name
from fedrad_common.settings_file import normalize_key, read_mapping, set_key, validate_section
from fedrad_common.statistics.design import BASELINE_METHOD, MAX_METHODS, MAX_RUNS
from fedrad_server.run.comparison import DIRICHLET_KEY, EPSILON_KEY, SHARED_KEYS

NAMED_METHODS_AXIS = "method"
_KEY_ALIASES = {
    "epsilon": EPSILON_KEY,
    "alpha": DIRICHLET_KEY,
    "network.name": "network",
    "strategy.name": "strategy",
}
_DISABLED_VALUES = ("none", "off", "false", "no", "inf")

Overrides = Mapping[str, Any]  # YAML values, by dotted study key
Axis = dict[str, Overrides]  # by the value's display text


@dataclass(frozen=True)
class Method:
    """One point of the grid."""

    name: str
    settings: dict[str, str]  # its value on each axis
    studies: list[Study]  # one per repeat and fold


@dataclass(frozen=True)
class ParameterGrid:
    """The methods to compare.

    `vary` has the values of each varied study key. `named` is one more axis, of named methods with
    their overrides.
    """

    vary: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    named: Mapping[str, Overrides | None] = field(default_factory=dict)
    folds: int | None = None
    repeats: int = 1

    def expand_methods(self, study: Study) -> list[Method]:
        """Return every combination applied to `study`, or raise `UserError` if any is invalid."""
        axes = self._create_axes()
        self._check_size(math.prod(map(len, axes.values())))
        methods = []
        for values in product(*axes.values()):
            settings = dict(zip(axes, values, strict=True))
            labels = [_format_label(key, value) for key, value in settings.items()]
            name = ", ".join(labels) or study.strategy.name
            overrides: dict[str, Any] = {}
            for key, value in settings.items():
                overrides |= axes[key][value]
            method_study = validate_section(
                Study, _apply_overrides(study, overrides), f"The method '{name}'"
            )
            methods.append(Method(name, settings, self._expand_runs(method_study)))
        return methods

    def to_cli_options(self) -> list[str]:
        """Return the command-line options that reproduce this grid."""
        options = [
            f"--vary={key}={','.join(map(format_cli_value, values))}"
            for key, values in self.vary.items()
        ]
        if self.named:
            options.append("--methods=methods.yaml")
        if self.folds:
            options.append(f"--folds={self.folds}")
        if self.repeats > 1:
            options.append(f"--repeats={self.repeats}")
        return options

    def _create_axes(self) -> dict[str, Axis]:
        axes: dict[str, Axis] = {}
        for name, overrides in self.named.items():
            if not isinstance(overrides or {}, Mapping) or str(name) in ("", BASELINE_METHOD):
                raise UserError(
                    f"The method '{name}' needs a unique name and its changes to the study, "
                    "as in `no geometry: {network.geometry: false}`."
                )
            axes.setdefault(NAMED_METHODS_AXIS, {})[str(name)] = {
                _resolve_key(key): value for key, value in (overrides or {}).items()
            }
        for raw_key, values in self.vary.items():
            if isinstance(values, str) or not isinstance(values, Sequence) or not values:
                raise UserError(f"Give a list of values for '{raw_key}', as in `{raw_key}=A,B`.")
            key = _resolve_key(raw_key)
            axis: Axis = {_format_value(value): {key: value} for value in values}
            if key in axes or len(axis) < len(values):
                raise UserError(f"'{raw_key}' or one of its values is given twice. Give each once.")
            axes[key] = axis
        return axes

    def _check_size(self, method_count: int) -> None:
        if not (self.folds is None or 2 <= self.folds <= MAX_FOLDS) or self.repeats < 1:
            raise UserError(f"Give 2 to {MAX_FOLDS} folds, and at least one repeat.")
        run_count = method_count * (self.folds or 1) * self.repeats
        if method_count > MAX_METHODS or run_count > MAX_RUNS:
            raise UserError(
                f"The grid has {method_count:,} methods in {run_count:,} runs, and the limits are "
                f"{MAX_METHODS} methods and {MAX_RUNS} runs. Divide it into several comparisons."
            )

    def _expand_runs(self, study: Study) -> list[Study]:
        settings = study.model_dump()
        splits = [settings["split"]]
        if self.folds:
            splits = [
                settings["split"] | {"folds": self.folds, "fold": fold}
                for fold in range(1, self.folds + 1)
            ]
        return [
            Study.from_dict(settings | {"seed": (study.seed + repeat) % 2**32, "split": split})
            for repeat in range(self.repeats)
            for split in splits
        ]


def read_methods(path: Path) -> dict[str, Overrides | None]:
    """Read named methods from a YAML file. Raises `UserError` if it has none."""
    methods = read_mapping(path)
    if not methods:
        raise UserError(f"{path} has no methods. Write one `name: {{key: value}}` per line.")
    return methods


def list_method_pairs(methods: Sequence[Method]) -> list[tuple[str, str]]:
    """Return the (method, reference) pairs to test, among methods that differ in one setting.

    The references are local training, pooled training, and the setting's first value.
    """

    def get_rank(method: Method, key: str) -> tuple[bool, bool, bool]:
        """Return a sort key under which a reference precedes the methods compared with it."""
        entry = method.studies[0].strategy_entry
        is_first_value = method.settings[key] == methods[0].settings[key]
        return entry.sends_model, not entry.pools_data, not is_first_value

    pairs = []
    for reference, method in permutations(methods, 2):
        keys = [key for key, value in method.settings.items() if value != reference.settings[key]]
        if len(keys) == 1 and get_rank(reference, keys[0]) < get_rank(method, keys[0]):
            pairs.append((method.name, reference.name))
    return pairs


def format_cli_value(value: object) -> str:
    """Return `value` as `--vary` and `--set` parse it: plain text, or flow-style YAML."""
    if isinstance(value, str) and normalize_name(value):
        return value
    text = yaml.safe_dump([value], default_flow_style=True, width=math.inf, allow_unicode=True)
    return text.strip()[1:-1]


def _resolve_key(raw_key: str) -> str:
    key = ".".join(map(normalize_key, str(raw_key).split(".")))
    if key.partition(".")[0] in SHARED_KEYS:
        raise UserError(
            f"'{raw_key}' cannot be varied: the methods would not be tested on the same patients. "
            "Run a comparison for each value, or use `--folds` for other splits."
        )
    return _KEY_ALIASES.get(key, key)


def _apply_overrides(study: Study, overrides: Overrides) -> dict[str, Any]:
    settings = study.model_dump(exclude_none=True)
    # A selection such as `strategy` is applied before its options, such as `strategy.mu`.
    for key in sorted(overrides, key=lambda key: key.count(".")):
        value = deepcopy(overrides[key])
        current = settings.get(key)
        if key in (EPSILON_KEY, DIRICHLET_KEY) and normalize_name(value) in _DISABLED_VALUES:
            set_key(settings, key.removesuffix(".epsilon"), None)
        elif isinstance(current, dict) and (
            normalize_name(current.get("name", key)) == normalize_name(value)
        ):
            continue  # selecting the study's own entry keeps its options
        else:
            set_key(settings, key, value)
    return settings


def _format_value(value: object) -> str:
    if isinstance(value, Mapping):
        words = [f"{key}={_format_value(item)}" for key, item in value.items() if key != "name"]
        if "name" in value:
            words.insert(0, str(value["name"]))
        return " ".join(words)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_format_value, value))}]"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _format_label(key: str, value: str) -> str:
    if key in (NAMED_METHODS_AXIS, "network", "strategy"):
        return value
    return f"{key.removeprefix('privacy.dp.').removeprefix('training.')}={value}"
