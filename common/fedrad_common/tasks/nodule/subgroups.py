"""The size and shape groups of nodules."""

from bisect import bisect_right

SIZE_EDGES_MM = (3, 6, 10, 20)
SUBGROUPS = {
    "size": ("under 3 mm", "3 to 6 mm", "6 to 10 mm", "10 to 20 mm", "from 20 mm"),
    "shape": ("round", "semi-round", "irregular", "pleural"),
}


def get_size_group(diameter_mm: float) -> str:
    """Return the size group of a nodule. Each group includes its lower edge."""
    return SUBGROUPS["size"][bisect_right(SIZE_EDGES_MM, diameter_mm)]
