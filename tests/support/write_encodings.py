"""Write one scan in five DICOM encodings, for the container to read.

python -m tests.support.write_encodings DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np
from pydicom import dcmread, uid

from tests.support import dicom_files

ENCODINGS = [None, "jpeg", uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless]

if __name__ == "__main__":
    values = np.random.default_rng(0).integers(0, 3000, (6, 40, 36))
    for index, encoding in enumerate(ENCODINGS):
        series = dicom_files.make_series(values, PatientID=f"P{index}")
        for path in dicom_files.write_series(Path(sys.argv[1], str(index)), series):
            if encoding == "jpeg":
                dicom_files.compress_to_jpeg_lossless(path)
            elif encoding:
                dataset = dcmread(path)
                dataset.compress(encoding)
                dataset.save_as(path)
