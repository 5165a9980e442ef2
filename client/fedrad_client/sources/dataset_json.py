"""The `dataset.json` of the Medical Segmentation Decathlon and of nnU-Net."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fedrad_client.data.table import MAX_TABLE_BYTES
from fedrad_client.imaging.image_files import strip_image_suffix, translate_read_errors
from fedrad_common.errors import InvalidInputError
from fedrad_common.storage import write_text


@dataclass
class DatasetJson:
    """The fields that name mask values, and that pair masks with scans."""

    value_names: dict[int, str] = field(default_factory=dict)  # without the background
    scan_names_by_mask: dict[str, str] = field(default_factory=dict)  # without file suffixes


def read_dataset_json(directory: Path) -> DatasetJson:
    """Read the directory's `dataset.json`, if any. Raises `InvalidInputError` if malformed."""
    path = directory / "dataset.json"
    description = DatasetJson()
    if not path.is_file():
        return description
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise InvalidInputError(
            f"dataset.json is over {MAX_TABLE_BYTES >> 20} MB", "Check that it is the right file."
        )
    with translate_read_errors("dataset.json"):
        fields = json.loads(path.read_bytes())
        for key, entry in fields.get("labels", {}).items():
            # The Decathlon has {"1": "name"}. nnU-Net has {"name": 1}, or a list for a region.
            is_decathlon = key.isdigit() and isinstance(entry, str)
            value, name = (key, entry) if is_decathlon else (entry, key)
            values = value if isinstance(value, list) else [value]
            if len(values) == 1 and int(values[0]):
                description.value_names[int(values[0])] = name
        for pair in fields.get("training", []):
            mask_name = strip_image_suffix(Path(pair["label"]).name)
            description.scan_names_by_mask[mask_name] = strip_image_suffix(Path(pair["image"]).name)
    return description


def write_dataset_json(directory: Path, value_names: Mapping[int, str]) -> None:
    """Write `value_names` in the Decathlon's format, unless there are none."""
    if value_names:
        write_text(directory / "dataset.json", json.dumps({"labels": value_names}, indent=2))
