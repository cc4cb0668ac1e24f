"""Lays out the rows of a run that counts its own steps, as W&B's does. Like all routing, it reads only records."""
