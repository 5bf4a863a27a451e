"""Fitting: the closed-form default, the paper's gradient phases, joint training, calibration."""
