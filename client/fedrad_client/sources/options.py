"""A site's own settings for reading its data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """Maps a study's `DataSpec` to one site's names. The fields are keys of `site.yaml`."""

    series: Sequence[str] = ()  # replaces `DataSpec.series`
    structures: Mapping[str, Sequence[str]] = field(default_factory=dict)  # aliases by label name
    ignore_structures: Sequence[str] = ()
    resample_masks: bool = False  # True: resample a mask file whose grid is not the scan's
    columns: Mapping[str, str] = field(default_factory=dict)  # the site's header by column name
    exclude: Sequence[str] = ()  # case ids, and paths within the data directory
