"""A case's scan and annotations, as the data check displays them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedrad_client.data.cases import Case
from fedrad_client.data.reading import list_named_structures, merge_masks, to_canonical_pair
from fedrad_client.imaging.volume import Grid, Volume

MAX_LABEL_COUNT = 255  # a label map has eight bits


@dataclass(frozen=True, kw_only=True)
class CasePreview:
    """A canonical scan and a label map of the same size, in which i + 1 stands for `names[i]`."""

    scan: Volume
    label_map: np.ndarray
    names: Sequence[str]
    original_grid: Grid
    volumes_ml: dict[str, float]  # of the nonempty structures
    notes: list[str]  # on missing annotations that do not make the case unusable

    @classmethod
    def from_label_map(
        cls,
        case: Case,
        scan: Volume,
        label_map: np.ndarray,
        names: Sequence[str],
        voxel_counts: Sequence[int] | None = None,
    ) -> Self:
        """Convert `scan` and `label_map` from the scan's own grid.

        `voxel_counts` has the size of each structure, if overlaps hide some of it in `label_map`.
        """
        if voxel_counts is None:
            labels = range(1, len(names) + 1)
            voxel_counts = [int(np.count_nonzero(label_map == label)) for label in labels]
        voxel_ml = abs(np.linalg.det(scan.affine)) / 1000
        counts = zip(names, voxel_counts, strict=True)
        canonical_scan, canonical_labels = to_canonical_pair(scan, label_map)
        return cls(
            scan=canonical_scan,
            label_map=canonical_labels,
            names=names,
            original_grid=scan.grid,
            volumes_ml={name: count * voxel_ml for name, count in counts if count},
            notes=["its masks are empty"] if case.masks and not any(voxel_counts) else [],
        )

    @classmethod
    def from_structures(cls, case: Case, scan: Volume) -> Self:
        """Show every structure in the masks of `case`, whose `scan` is on its own grid."""
        structures = list_named_structures(case, scan.grid)
        displayed = list(structures.values())[:MAX_LABEL_COUNT]
        label_map = merge_masks(scan.grid, enumerate(displayed, start=1))
        counts = [int(np.count_nonzero(structure.read_mask())) for structure in structures.values()]
        return cls.from_label_map(case, scan, label_map, list(structures), counts)
