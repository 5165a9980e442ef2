"""Reads a case: its scan, and its masks as a label map on the scan's grid.

A label map is a uint8 array [i, j, k] that numbers the labels of a `LabelSchema` from 1.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import chain, count, islice

import numpy as np

from fedrad_client.data.cases import Case
from fedrad_client.imaging.references import Structure
from fedrad_client.imaging.resampling import remove_shear, require_same_grid, resample_volume
from fedrad_client.imaging.volume import Grid, Volume
from fedrad_common.data_spec import LabelSchema
from fedrad_common.errors import InvalidInputError, format_count
from fedrad_common.name_normalization import normalize_name

MAX_LISTED_NAME_COUNT = 12


def read_scan(case: Case) -> Volume:
    """Read all channels onto the stored grid of the first.

    Raises `InvalidInputError` if the grids differ, or the scan is constant or not finite.
    """
    first, *others = (image.read_volume() for image in case.images)
    channels = [first.voxels]
    for image, volume in zip(case.images[1:], others, strict=True):
        if not image.is_coregistered:
            require_same_grid(volume, first.grid, image.name, "Resample it onto the first channel.")
        channels.append(resample_volume(volume, first.grid, linear=True).voxels)
    scan = Volume(np.concatenate(channels), first.affine) if others else first
    minimum, maximum = scan.voxels.min(), scan.voxels.max()
    if not np.isfinite([minimum, maximum]).all():
        raise InvalidInputError(
            f"{np.count_nonzero(~np.isfinite(scan.voxels)):,} voxels are NaN or infinite",
            "Export it again, or set them to the background value.",
        )
    if minimum == maximum:
        raise InvalidInputError(f"the scan is blank: every voxel is {minimum}", "Export it again.")
    return scan


def require_channel_count(scan: Volume, expected_count: int) -> None:
    """Raise `InvalidInputError` unless `scan` has `expected_count` channels."""
    if len(scan.voxels) != expected_count:
        raise InvalidInputError(
            f"it has {format_count(len(scan.voxels), 'channel')}, "
            f"and the model takes {expected_count}",
            "Provide the channels as NAME_0000, NAME_0001 and so on, or as one 4D file.",
        )


def to_canonical(volume: Volume, *, linear: bool) -> Volume:
    """Remove shear and reorient to canonical axes, as every step after reading expects."""
    return remove_shear(volume, linear=linear).to_canonical_axes()


def to_canonical_pair(scan: Volume, label_map: np.ndarray) -> tuple[Volume, np.ndarray]:
    """Apply `to_canonical` to a scan and to a label map on its grid."""
    labels = to_canonical(Volume(label_map[None], scan.affine), linear=False)
    # A flipped view would slow down each of the many passes over the label map.
    return to_canonical(scan, linear=True), np.asfortranarray(labels.voxels[0])


def read_labeled_scan(case: Case, schema: LabelSchema) -> tuple[Volume, np.ndarray]:
    """Read the scan and its label map, both canonical."""
    scan = read_scan(case)
    return to_canonical_pair(scan, read_label_map(case, scan.grid, schema))


def read_label_map(case: Case, grid: Grid, schema: LabelSchema) -> np.ndarray:
    """Merge the case's masks into one label map on `grid`.

    Structures are matched to labels by name or site alias, and otherwise by mask value. Raises
    `InvalidInputError` if two masks have the same label, or if an unmatched structure may be one.
    """
    labels_by_name = {normalize_name(name): label for label, name in enumerate(schema.names, 1)}
    for name, aliases in case.structure_names.aliases.items():
        if normalize_name(name) in labels_by_name:
            label_index = labels_by_name[normalize_name(name)]
            labels_by_name |= dict.fromkeys(map(normalize_name, aliases), label_index)
    labels_by_value = {value: label for label, value in enumerate(schema.values, 1)}

    matched: dict[int, list[Structure]] = defaultdict(list)
    mask_indices: dict[int, int] = {}  # by label
    unmatched = []
    for mask_index, mask in enumerate(case.masks):
        structures = mask.list_structures(grid)
        named_labels = [labels_by_name.get(normalize_name(item.name or "")) for item in structures]
        for structure, label in zip(structures, named_labels, strict=True):
            if not label:
                if structure.name and case.structure_names.is_ignored(structure.name):
                    continue
                label = labels_by_value.get(structure.value or 0)
                if not label or label in named_labels:  # a name takes precedence over a value
                    unmatched.append(structure)
                    continue
            first_index = mask_indices.setdefault(label, mask_index)
            if first_index != mask_index:
                raise InvalidInputError(
                    f"both {case.masks[first_index].name} and {mask.name} contain "
                    f"{schema.names[label - 1]}",
                    "Remove one, or list its path under `exclude` in site.yaml.",
                )
            matched[label].append(structure)
    _check_unmatched_structures(unmatched, matched.keys(), schema)
    return merge_masks(
        grid, [(label, structure) for label in matched for structure in matched[label]]
    )


def list_named_structures(case: Case, grid: Grid) -> dict[str, Structure]:
    """Return every structure of the case's masks, under a unique name such as `label 1`."""
    structures: dict[str, Structure] = {}
    for mask in case.masks:
        for structure in mask.list_structures(grid):
            base_name = structure.name or f"label {structure.value}"
            candidates = chain([base_name], (f"{base_name} {number}" for number in count(2)))
            structures[next(name for name in candidates if name not in structures)] = structure
    return structures


def read_lesion_mask(case: Case, grid: Grid, schema: LabelSchema) -> np.ndarray:
    """Return the Boolean union of the schema's labels on `grid`.

    With an empty schema it is the only non-empty structure; several raise `InvalidInputError`.
    """
    if schema.names:
        return read_label_map(case, grid, schema) > 0
    structures = list_named_structures(case, grid)
    masks = (
        structure.read_mask()
        for name, structure in structures.items()
        if not case.structure_names.is_ignored(name)
    )
    non_empty = list(islice((mask for mask in masks if mask.any()), 2))
    if len(non_empty) > 1:
        raise InvalidInputError(
            f"its masks have several structures ({_format_list(structures)})",
            "Name the lesion in the study, as in `labels: {1: tumour}`, or list the others "
            "under `ignore_structures` in site.yaml.",
        )
    return non_empty[0] if non_empty else np.zeros(grid.size, bool)


def to_label_values(label_map: np.ndarray, schema: LabelSchema) -> np.ndarray:
    """Convert a label map to the schema's mask values, in the smallest dtype that fits."""
    values = np.array([0, *schema.values], np.min_scalar_type(max(schema.values)))
    return values[label_map.T].T


def merge_masks(grid: Grid, structures: Iterable[tuple[int, Structure]]) -> np.ndarray:
    """Merge (label, structure) pairs into one label map on `grid`.

    Where two overlap, the smaller takes precedence, so that a lesion is kept within its organ.
    """
    regions = [(np.flatnonzero(structure.read_mask().T), label) for label, structure in structures]
    label_map = np.zeros(grid.size[::-1], np.uint8)
    for indices, label in sorted(regions, key=lambda region: (-len(region[0]), region[1])):
        label_map.put(indices, label)
    return label_map.T


def _check_unmatched_structures(
    unmatched: list[Structure], matched_labels: Collection[int], schema: LabelSchema
) -> None:
    is_strict = not schema.allows_other_values
    values = [
        structure.value
        for structure in unmatched
        if is_strict and structure.value and structure.read_mask().any()
    ]
    if values:
        raise InvalidInputError(
            f"the mask has the label value {_format_list(values)}, but the study has only "
            f"{_format_list(schema.values)}",
            "Fix the mask, or set `other_labels: background` in the study.",
        )
    # Extra structures are normal, but if a label is missing, one of them may be that label.
    missing = [name for label, name in enumerate(schema.names, 1) if label not in matched_labels]
    names = [repr(structure.name) for structure in unmatched if structure.value is None]
    if names and missing and (is_strict or not matched_labels):
        raise InvalidInputError(
            f"it has no structure named {_format_list(missing)}, but has {_format_list(names)}",
            "In site.yaml, map the site's names under `structures`, or list those that the study "
            "does not use under `ignore_structures`.",
        )


def _format_list(items: Iterable[object]) -> str:
    texts = [str(item) for item in items]
    suffix = " and more" if len(texts) > MAX_LISTED_NAME_COUNT else ""
    return ", ".join(texts[:MAX_LISTED_NAME_COUNT]) + suffix
