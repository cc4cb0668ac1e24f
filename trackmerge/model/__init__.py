"""The plain data that all parts share, and the few helpers that all of them need."""
