"""Measures where each training step's time goes, and puts that on the user's step axis.

spans ─▶ timeline ─▶ steps ─▶ books ─▶ the `time/` keys, the surveys, and the functions behind the time
"""
