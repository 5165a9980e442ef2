"""Lists the cases in a directory, from its file names, DICOM headers and tables."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from fedrad_client.data.cases import Case, StructureNames
from fedrad_client.data.source import CaseListing
from fedrad_client.data.table import find_table, read_table
from fedrad_client.data.targets import read_targets
from fedrad_client.dicom.series import Series
from fedrad_client.imaging.file_cache import FileCache
from fedrad_client.imaging.image_files import strip_image_suffix
from fedrad_client.imaging.references import get_files
from fedrad_client.sources.dataset_json import DatasetJson, read_dataset_json
from fedrad_client.sources.dicom_grouping import add_dicom_cases, describe_series
from fedrad_client.sources.dicom_index import index_dicom_files
from fedrad_client.sources.directory_layout import DirectoryLayout
from fedrad_client.sources.file_references import FileReferenceFactory
from fedrad_client.sources.mask_matching import attach_masks
from fedrad_client.sources.options import SourceOptions
from fedrad_client.sources.point_table import attach_points, remove_point_cells
from fedrad_client.sources.table_join import CaseIndex, join_table
from fedrad_common.data_spec import DataSpec, RoiFormat
from fedrad_common.errors import UserError, ValidationIssue, format_count
from fedrad_common.name_normalization import fold_case

MAX_EXAMPLE_COUNT = 3
_CHANNEL_SUFFIX = re.compile(r"_\d{4}$")  # as in nnU-Net
_AUXILIARY_FILE_NAME = re.compile(
    r"(cases|nodules|annotations)\.(csv|tsv|xlsx)|dataset\.json|site\.yaml|.*\.z?raw(\.gz)?",
    re.IGNORECASE,
)


class DirectorySource:
    """A `DataSource` for a directory of DICOM or image files, with optional masks and tables.

    If no ground truth is required, `path` may also be a flat directory of scans, or one file.
    DICOM headers and file digests are cached in `cache_directory`, if one is given.
    """

    def __init__(
        self,
        path: Path,
        options: SourceOptions | None = None,
        *,
        cache_directory: Path | None = None,
    ) -> None:
        self._path = path
        self._options = options or SourceOptions()
        self._cache_directory = cache_directory
        self._digest_cache = self._open_cache("digests.json")

    @property
    def name(self) -> str:
        """The path, for messages."""
        return str(self._path)

    def list_cases(self, spec: DataSpec) -> CaseListing:
        """List the cases that match `spec`. Raises `UserError` if the path does not exist."""
        if spec.requires_ground_truth and not self._path.is_dir():
            raise UserError(f"{self._path} is not a directory. Check the path.")
        if not self._path.exists():
            raise UserError(f"{self._path} is not a file or directory. Check the path.")
        spec = replace(spec, series=tuple(self._options.series) or spec.series)
        listing = CaseListing()
        layout = DirectoryLayout(self._path, self._options.exclude)
        description = DatasetJson()
        with listing.collect_issue(self.name):
            description = read_dataset_json(self._path)
        listing.value_names = description.value_names
        factory = FileReferenceFactory(
            self._digest_cache, description.value_names, self._options.resample_masks
        )
        mask_names = {}
        for path in layout.list_masks():
            name = strip_image_suffix(path.name)
            mask_names[path] = description.scan_names_by_mask.get(name, name)

        self._add_scans(listing, spec, layout, set(map(fold_case, mask_names.values())), factory)
        if self._path.is_dir():
            with listing.collect_issue(self.name):
                self._join_tables(listing, spec, factory)
        for path in attach_masks(listing.cases, layout, mask_names, factory):
            if spec.requires_ground_truth:
                case_id = strip_image_suffix(path.name)
                listing.add_issue(case_id, f"the mask {path} has no scan", "Add the scan.")
            else:
                listing.skipped.append(f"{path}: a mask without a scan")
        if not listing.cases:
            self._report_no_scans(listing)
        _select_cases(listing, spec, self._options)
        return listing

    def save_cache(self) -> None:
        """Write the file digests computed so far to `cache_directory`."""
        self._digest_cache.save()

    def _open_cache(self, file_name: str) -> FileCache:
        return FileCache(self._cache_directory / file_name if self._cache_directory else None)

    def _add_scans(
        self,
        listing: CaseListing,
        spec: DataSpec,
        layout: DirectoryLayout,
        mask_names: set[str],
        factory: FileReferenceFactory,
    ) -> None:
        include_root = not spec.requires_ground_truth
        scan_paths = layout.list_scans(include_root=include_root)
        for case_id, paths in _group_channel_files(scan_paths, mask_names, spec, listing):
            listing.cases.append(Case(case_id, [factory.create_image(path) for path in paths]))

        header_cache = self._open_cache("dicom.json")
        index = index_dicom_files(layout.list_dicom_roots(), layout.is_excluded, header_cache)
        listing.issues += index.issues
        add_dicom_cases(listing, index.headers, spec, self._digest_cache)

        used_files: set[Path] = set()
        if RoiFormat.CROP in spec.roi_formats:
            if not listing.cases:
                for case_id, paths in layout.list_raster_cases(include_root=include_root):
                    alternate_ids = (paths[0].name,) if len(paths) == 1 else ()
                    image = factory.create_raster_images(paths)
                    listing.cases.append(Case(case_id, [image], alternate_ids=alternate_ids))
            images = (image for case in listing.cases for image in case.images)
            used_files = {file for image in images for file in get_files(image)}
        _report_other_files([path for path in index.other_files if path not in used_files], listing)

    def _join_tables(
        self, listing: CaseListing, spec: DataSpec, factory: FileReferenceFactory
    ) -> None:
        columns = self._options.columns
        table = find_table(self._path)
        rows = read_table(table, columns) if table else []
        if RoiFormat.POINT in spec.roi_formats:
            join_table(listing, remove_point_cells(rows), self._path, factory)
            attach_points(listing, self._path, rows, columns, is_strict=spec.target is not None)
        else:
            join_table(listing, rows, self._path, factory)

    def _report_no_scans(self, listing: CaseListing) -> None:
        cause = "no scans were found"
        if listing.skipped:
            cause += f" (skipped: {'; '.join(listing.skipped[:MAX_EXAMPLE_COUNT])})"
        remedy = (
            "Provide DICOM files, or NIfTI, NRRD or MetaImage scans in images/ with masks in "
            "labels/."
        )
        listing.issues.append(ValidationIssue(self.name, cause, remedy))


def _group_channel_files(
    paths: list[Path], mask_names: set[str], spec: DataSpec, listing: CaseListing
) -> list[tuple[str, list[Path]]]:
    """Return each case's id and files. `NAME_0000`, `NAME_0001`, ... may be channels or cases."""
    groups: dict[str, dict[str, Path]] = defaultdict(dict)
    for path in paths:
        case_id = strip_image_suffix(path.name)
        name = fold_case(case_id)
        first_path = groups[_CHANNEL_SUFFIX.sub("", name)].setdefault(name, path)
        if first_path != path:
            listing.add_issue(case_id, f"both {first_path} and {path} have its name", "Keep one.")
    cases = []
    for prefix, paths_by_name in groups.items():
        names = sorted(paths_by_name)
        group = [paths_by_name[name] for name in names]
        are_channels = (
            names == [f"{prefix}_{channel:04}" for channel in range(len(names))]
            and mask_names.isdisjoint(names)
            and (prefix in mask_names or spec.channel_count != 1 or len(names) == 1)
        )
        if are_channels:
            cases.append((_CHANNEL_SUFFIX.sub("", strip_image_suffix(group[0].name)), group))
        else:
            cases += [(strip_image_suffix(path.name), [path]) for path in group]
    return cases


def _report_other_files(paths: list[Path], listing: CaseListing) -> None:
    names = [path.name for path in paths if not _AUXILIARY_FILE_NAME.fullmatch(path.name)]
    if names:
        examples = ", ".join(names[:MAX_EXAMPLE_COUNT])
        listing.skipped.append(
            f"{format_count(len(names), 'file')} in other formats, such as {examples}"
        )


def _select_cases(listing: CaseListing, spec: DataSpec, options: SourceOptions) -> None:
    """Keep the cases that are not excluded and are annotated as `spec` requires, sorted by id."""
    index = CaseIndex(listing.cases)
    excluded_ids = {case.id for name in options.exclude for case in index.find_by_name(name)}
    patients_with_masks = {case.patient_key for case in listing.cases if case.masks}
    structure_names = StructureNames(options.structures, options.ignore_structures)
    expects_lesions = spec.target is not None and RoiFormat.POINT in spec.roi_formats
    selected: dict[str, Case] = {}
    for case in sorted(listing.cases, key=lambda case: case.id):
        case.structure_names = structure_names
        # A PACS export has every series of an examination, and usually only one has a mask.
        is_extra_series = _is_dicom(case) and case.patient_key in patients_with_masks
        is_unannotated = not case.masks and not case.points
        if case.id in excluded_ids:
            listing.skipped.append(f"case {case.id}: excluded in site.yaml")
        elif expects_lesions and is_unannotated and (listing.has_points or is_extra_series):
            # Without other annotated scans, it would be treated as a crop around one lesion.
            listing.skipped.append(f"case {case.id}: no mask or row marks a nodule in it")
        elif not case.masks and _requires_mask(case, spec):
            if is_extra_series:
                _skip_extra_series(case, listing)
            else:
                remedy = "Add its SEG or RTSTRUCT, or a mask with the case's name in labels/."
                listing.add_issue(case.id, "it has no mask", remedy)
        elif selected.setdefault(fold_case(case.id), case) is not case:
            listing.add_issue(case.id, "two scans have this id", "Rename or remove one.")
    listing.cases = list(selected.values())
    if spec.requires_ground_truth:
        read_targets(listing, spec)
    excluded_locations = {fold_case(f"case {name}") for name in (*excluded_ids, *options.exclude)}
    listing.issues = [
        issue for issue in listing.issues if fold_case(issue.location) not in excluded_locations
    ]


def _skip_extra_series(case: Case, listing: CaseListing) -> None:
    series = case.images[0]
    assert isinstance(series, Series)
    listing.skipped.append(f"{describe_series(series)}: another series of the patient has a mask")
    listing.unlabeled_series.append(case)


def _is_dicom(case: Case) -> bool:
    return isinstance(case.images[0], Series)


def _requires_mask(case: Case, spec: DataSpec) -> bool:
    if RoiFormat.POINT in spec.roi_formats and (spec.target or case.points):
        return False
    if _is_dicom(case):
        # A series is never a 2D crop, so even a prediction of a target needs the lesion's mask.
        return spec.requires_ground_truth or spec.target is not None
    return spec.requires_ground_truth and RoiFormat.CROP not in spec.roi_formats
