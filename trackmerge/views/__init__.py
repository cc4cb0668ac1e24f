"""Saved views in the trackers, and the HTML report."""
