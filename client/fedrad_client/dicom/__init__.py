"""DICOM headers and series, and the SEG and RTSTRUCT objects that refer to them."""
