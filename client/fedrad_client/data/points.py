"""The world positions of point annotations, in LUNA16's columns and axes."""

import re

import numpy as np

from fedrad_client.data.cases import PointAnnotation
from fedrad_client.data.table import parse_number
from fedrad_client.imaging.volume import LPS_TO_RAS
from fedrad_common.errors import InvalidInputError
from fedrad_common.name_normalization import normalize_name

COORDINATE_COLUMNS = ("coordx", "coordy", "coordz")
LPS_SIGNS = np.diag(LPS_TO_RAS)[:3]
MAX_LESION_COUNT = 255  # per scan: its uint8 label map has one value for each lesion


def parse_position_ras_mm(point: PointAnnotation) -> np.ndarray:
    """Return the position (x, y, z) in RAS millimetres. The table has it in DICOM's LPS.

    Raises `InvalidInputError` if a coordinate is missing or not a number.
    """
    cells = {normalize_name(name): cell for name, cell in point.cells.items()}
    texts = [cells.get(column, "") for column in COORDINATE_COLUMNS]
    coordinates = [_parse_coordinate(text) for text in texts]
    if None in coordinates:
        raise InvalidInputError(
            f"{point.location}, has the position {', '.join(map(repr, texts))}",
            "Give coordX, coordY and coordZ as plain numbers, in mm.",
        )
    return np.array(coordinates, float) * LPS_SIGNS


def _parse_coordinate(text: str) -> float | None:
    # Coordinates are rarely above 1000 mm, so a comma without a point is a decimal separator.
    return parse_number(re.sub(r"^([^.]*),", r"\1.", text.replace("\N{MINUS SIGN}", "-")))
