"""Matches mask files to cases by their paths."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from fedrad_client.data.cases import Case
from fedrad_client.imaging.image_files import strip_image_suffix
from fedrad_client.imaging.references import get_files
from fedrad_client.sources.directory_layout import DirectoryLayout, is_slicer_segmentation
from fedrad_client.sources.file_references import FileReferenceFactory
from fedrad_client.sources.table_join import CaseIndex

# After the case id in a file name, these denote a label map and not a structure.
_LABEL_MAP_SUFFIXES = ("", "seg", "mask", "label", "labels", "segmentation", "gt")

type _Interpretations = Iterable[tuple[str, str]]  # (case name, structure name), most likely first


def attach_masks(
    cases: list[Case],
    layout: DirectoryLayout,
    mask_names: Mapping[Path, str],
    factory: FileReferenceFactory,
) -> list[Path]:
    """Add each mask file to the case that its path names, and return the unmatched files.

    `mask_names` has the name to match for each of `layout.list_masks()`.
    """
    index = CaseIndex(cases)
    attached = {file for case in cases for mask in case.masks for file in get_files(mask)}
    optional = set(layout.list_candidate_masks())
    interpretations: dict[Path, _Interpretations] = {
        path: _split_mask_name(name) for path, name in mask_names.items()
    }
    for path in (*layout.list_nested_masks(), *sorted(optional)):
        directory_name, file_name = path.parent.name, strip_image_suffix(path.name)
        interpretations[path] = [(directory_name, file_name), (file_name, directory_name)]

    unmatched = []
    for path, pairs in interpretations.items():
        if path in attached:
            continue
        case, structure_name = _find_case(index, pairs)
        # Slicer's default file name is "Segmentation", which is unambiguous beside a single scan.
        if not case and is_slicer_segmentation(path) and len(cases) == 1:
            case = cases[0]
        if not case:
            if path not in optional:
                unmatched.append(path)
        elif structure_name.lower() in _LABEL_MAP_SUFFIXES or is_slicer_segmentation(path):
            case.masks.append(factory.create_mask(path))
        else:
            case.masks.append(factory.create_mask(path, structure_name))
    return unmatched


def _find_case(index: CaseIndex, interpretations: _Interpretations) -> tuple[Case | None, str]:
    for case_name, structure_name in interpretations:
        cases = index.find_by_name(case_name)
        if len(cases) == 1:
            return cases[0], structure_name
    return None, ""


def _split_mask_name(name: str) -> Iterator[tuple[str, str]]:
    """Yield `name` as CASE, and then as CASE_STRUCTURE from the longest case to the shortest."""
    yield name, ""
    for separator in reversed(list(re.finditer("[_-]", name))):
        structure_name = name[separator.end() :]
        if not structure_name.isdigit():
            yield name[: separator.start()], structure_name
