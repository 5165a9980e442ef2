"""Groups DICOM headers into cases: selects series, and matches SEG and RTSTRUCT objects to them."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from fedrad_client.data.cases import Case
from fedrad_client.data.source import CaseListing
from fedrad_client.dicom.headers import Header
from fedrad_client.dicom.masks import RtStruct, Seg
from fedrad_client.dicom.series import Series
from fedrad_client.imaging.file_cache import FileCache
from fedrad_client.imaging.references import MaskReference
from fedrad_common.data_spec import DataSpec
from fedrad_common.errors import InvalidInputError, format_count

_MASK_TYPES: dict[str, type[Seg | RtStruct]] = {"seg": Seg, "rtstruct": RtStruct}


def add_dicom_cases(
    listing: CaseListing, headers: dict[Path, Header], spec: DataSpec, digest_cache: FileCache
) -> None:
    """Add one case per series that matches `spec`, or per DICOM study if it has several channels.

    Issues, and the series and masks that do not match, are also recorded in `listing`.
    """
    groups: dict[tuple[str, ...], dict[Path, Header]] = defaultdict(dict)
    for path, header in headers.items():
        if header.kind not in _MASK_TYPES:
            series_key = header.series_uid or str(path.parent)
            groups[header.patient_id, series_key, header.skip_reason][path] = header
    all_series = [Series(group, digest_cache=digest_cache) for group in groups.values()]
    selected = []
    for series in all_series:
        reason = _get_skip_reason(series, spec)
        if reason:
            listing.skipped.append(f"{describe_series(series)}: {reason}")
        else:
            selected.append(series)

    masks: dict[Series, list[MaskReference]] = defaultdict(list)
    matcher = _SeriesMatcher(all_series, selected)
    for path, header in headers.items():
        if header.kind not in _MASK_TYPES:
            continue
        with listing.collect_issue(str(path)):
            series = matcher.find_series(header)
            if series in matcher.selected:
                mask_type = _MASK_TYPES[header.kind]
                masks[series].append(mask_type(path, series, digest_cache=digest_cache))
            else:
                listing.skipped.append(f"{path}: it refers to {series.name}, which is skipped")

    if len(spec.series) > 1:
        scans = _group_channels(selected, spec.series, listing)
    else:
        scans = [[series] for series in selected]
    case_ids = _create_case_ids([channels[0] for channels in scans])
    listing.cases += [
        Case(
            case_id,
            list(channels),
            [mask for series in channels for mask in masks[series]],
            patient_id=channels[0].first_header.patient_id,
            alternate_ids=_list_alternate_ids(channels),
        )
        for case_id, channels in zip(case_ids, scans, strict=True)
    ]


def describe_series(series: Series) -> str:
    """Return the patient, name and file count of `series`, or a path if it has no UID."""
    header = series.first_header
    if not header.series_uid:
        return str(series.files[0])
    return f"patient {header.patient_id}, {series.name} ({format_count(len(series.files), 'file')})"


def _matches_description(series: Series, words: str) -> bool:
    """`T1` matches `eT1W_SE` and `ax t1`, but not `T12` or `post1`. `|` separates alternatives."""
    alternatives = (re.findall(r"[^\W_]+", alternative) for alternative in words.split("|"))
    pattern = "|".join(r"[\W_]*".join(tokens) for tokens in alternatives if tokens)
    description = series.first_header.description
    return bool(re.search(rf"(?<![a-z]{{2}})(?:{pattern})(?!\d)", description, re.IGNORECASE))


def _get_skip_reason(series: Series, spec: DataSpec) -> str | None:
    first = series.first_header
    if first.skip_reason:
        return first.skip_reason
    if sum(len(header.planes) for header in series.headers.values()) == 1:
        return "a single slice"
    if re.search(r"locali[sz]er|scout|topogram", first.description, re.IGNORECASE):
        return "a localiser"
    if spec.modality and first.modality != spec.modality:
        return f"its modality is {first.modality}, and the study's is {spec.modality}"
    if spec.series and not any(_matches_description(series, words) for words in spec.series):
        return f"its description does not match {' or '.join(spec.series)}"
    return None


class _SeriesMatcher:
    """Finds the series that a SEG or an RTSTRUCT refers to."""

    def __init__(self, all_series: list[Series], selected: list[Series]) -> None:
        self.selected = set(selected)
        self._by_patient_and_uid: dict[tuple[str, str], Series] = {}
        self._by_patient: dict[str, list[Series]] = defaultdict(list)
        for series in all_series:
            if series.first_header.kind == "image":
                self._by_patient[series.first_header.patient_id].append(series)
                for header in series.headers.values():
                    for uid in filter(None, (header.series_uid, header.instance_uid)):
                        self._by_patient_and_uid[header.patient_id, uid] = series

    def find_series(self, mask: Header) -> Series:
        """Match by referenced UIDs or, because anonymisers break those, by patient and position."""
        for uid in mask.referenced_uids:
            for patient_id in (mask.patient_id, ""):
                if (patient_id, uid) in self._by_patient_and_uid:
                    return self._by_patient_and_uid[patient_id, uid]
        candidates = self._by_patient[mask.patient_id]
        if not candidates:
            raise InvalidInputError(
                f"it refers to the patient {mask.patient_id}, who has no scan here",
                "Add the scan, or list this path under `exclude` in site.yaml.",
            )
        # Each criterion narrows the candidates, unless it would remove all of them.
        for criterion in (
            lambda series: (
                series.first_header.frame_of_reference_uid == mask.frame_of_reference_uid
            ),
            lambda series: series.first_header.study_uid == mask.study_uid,
            lambda series: _has_slices_at(series, mask.sample_points),
            lambda series: series in self.selected,
        ):
            candidates = list(filter(criterion, candidates)) or candidates
        if len(candidates) == 1 or self.selected.isdisjoint(candidates):
            return candidates[0]  # the mask's position is verified when it is read
        raise InvalidInputError(
            "it refers to no series that is here, and could belong to "
            + " or ".join(series.name for series in candidates),
            "Select one by its description with `series` in site.yaml.",
        )


def _has_slices_at(series: Series, points_lps: Sequence[Sequence[float]]) -> bool:
    try:
        stack = series.stack
    except InvalidInputError:
        return False
    coordinates = stack.to_grid_coordinates(np.reshape(points_lps, (-1, 3)))
    return all(stack.find_slice(point[2:]) is not None for point in coordinates)


def _group_channels(
    selected: list[Series], descriptions: Sequence[str], listing: CaseListing
) -> list[list[Series]]:
    """Return, for each DICOM study, one series for each of `descriptions`."""
    series_by_study = defaultdict(list)
    for series in selected:
        header = series.first_header
        series_by_study[header.patient_id, header.study_uid].append(series)
    scans = []
    for (patient_id, _), available in series_by_study.items():
        channels = []
        for words in descriptions:
            matches = [series for series in available if _matches_description(series, words)]
            if len(matches) == 1:
                channels += matches
        if len(set(channels)) < len(descriptions):
            cause = f"it needs one series each of {', '.join(descriptions)}, and has "
            cause += ", ".join(series.name for series in available)
            listing.add_issue(patient_id, cause, "Set `series` in site.yaml.")
        elif len({series.first_header.frame_of_reference_uid for series in channels}) > 1:
            cause = "its series have different frames of reference, so they may not be aligned"
            remedy = "Register them, and provide them as NIfTI channels."
            listing.add_issue(patient_id, cause, remedy)
        else:
            scans.append(channels)
    return scans


def _list_alternate_ids(channels: Iterable[Series]) -> tuple[str, ...]:
    ids = []
    for series in channels:
        header = series.first_header
        ids += [header.series_uid, header.accession_number, header.patient_id]
    return tuple(dict.fromkeys(filter(None, ids)))


def _create_case_ids(scans: list[Series]) -> list[str]:
    """Use the patient id. Append the series number to duplicates, and then a hash."""
    case_ids = [
        re.sub(r"[^\w.-]+", "_", series.first_header.patient_id).lstrip(".")[:64] or "patient"
        for series in scans
    ]
    for get_suffix in (_format_series_number, _hash_series):
        counts = Counter(case_id.casefold() for case_id in case_ids)
        for index, series in enumerate(scans):
            if counts[case_ids[index].casefold()] > 1:
                case_ids[index] = "_".join(filter(None, [case_ids[index], get_suffix(series)]))
    return case_ids


def _format_series_number(series: Series) -> str:
    return re.sub(r"\W", "", series.first_header.series_number)


def _hash_series(series: Series) -> str:
    header = series.first_header
    text = f"{header.patient_id} {header.series_uid or series.files[0]}"
    return hashlib.sha256(text.encode()).hexdigest()[:8]
