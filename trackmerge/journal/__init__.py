"""The journal: append-only, checksummed files with one writer. docs/journal.md lists them."""
