"""Frames in, rows and findings out. Nothing here does I/O or reads a clock: time is an argument."""
