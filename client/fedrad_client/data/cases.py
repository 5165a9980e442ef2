"""A case: references to one scan and its masks, with its table row and target."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from fedrad_client.imaging.references import ImageReference, MaskReference
from fedrad_common.data_spec import TargetValue
from fedrad_common.errors import InvalidInputError, ValidationIssue
from fedrad_common.name_normalization import fold_case, normalize_name, strip_leading_zeros
from fedrad_common.progress import track_progress
from fedrad_common.protocol.messages import Split

MAX_READER_THREADS = 4  # each holds a whole scan in memory


@dataclass
class PointAnnotation:
    """A table row with the position of one lesion."""

    location: str  # the file and row number, for messages
    cells: dict[str, str]
    target: TargetValue | None = None


@dataclass(frozen=True)
class StructureNames:
    """How a site names the structures in its masks."""

    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by label name
    ignored: Sequence[str] = ()

    def is_ignored(self, name: str) -> bool:
        """Return whether `name` is in `ignored`, disregarding letter case and punctuation."""
        return normalize_name(name) in map(normalize_name, self.ignored)


@dataclass
class Case:
    """One scan with its annotations. No voxels are loaded until a reference is read."""

    id: str
    images: list[ImageReference]  # in channel order
    masks: list[MaskReference] = field(default_factory=list)
    patient_id: str | None = None  # None: the patient has no other case
    alternate_ids: tuple[str, ...] = ()  # by which a table, a mask file or an exclusion may name it
    split: Split | None = None  # if the site's table assigns one
    target: TargetValue | None = None  # the value of `DataSpec.target`, if it is known
    cells: dict[str, str] = field(default_factory=dict)  # its table row, by normalised column name
    points: list[PointAnnotation] = field(default_factory=list)
    structure_names: StructureNames = field(default_factory=StructureNames)

    @property
    def patient_key(self) -> str:
        """The normalised patient id, or case id, by which cases are grouped and splits stored."""
        if self.patient_id:
            return strip_leading_zeros(fold_case(self.patient_id))
        return fold_case(self.id)


def find_positive_patients(cases: Iterable[Case]) -> set[str]:
    """Return the keys of the patients who have a case with a positive target."""
    return {
        case.patient_key for case in cases if case.target is not None and case.target.is_positive
    }


def map_cases[T](
    title: str, cases: Iterable[Case], function: Callable[[Case], T], thread_count: int = 1
) -> tuple[dict[str, T], list[ValidationIssue]]:
    """Apply `function` to each case in a thread pool, showing progress under `title`.

    Returns the results by case id, and one issue for each case that was invalid or unreadable.
    """

    def process_case(case: Case) -> T | ValidationIssue:
        try:
            return function(case)
        except InvalidInputError as error:
            return error.to_issue(f"case {case.id}")
        except (PermissionError, FileNotFoundError, IsADirectoryError) as error:
            cause = f"{error.filename} cannot be opened ({error.strerror})"
            return ValidationIssue(f"case {case.id}", cause, "Check its permissions and any link.")
        finally:
            advance()

    cases = list(cases)
    results: dict[str, T] = {}
    issues = []
    with (
        track_progress(title, len(cases)) as advance,
        ThreadPoolExecutor(min(thread_count, MAX_READER_THREADS)) as pool,
    ):
        for case, result in zip(cases, pool.map(process_case, cases), strict=True):
            if isinstance(result, ValidationIssue):
                issues.append(result)
            else:
                results[case.id] = result
    return results, issues
