"""The task `volume`: regression of the labelled volume of a scan, in millilitres."""
