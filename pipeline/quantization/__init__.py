"""Calibration and export. The only user of ModelOpt."""
