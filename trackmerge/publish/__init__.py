"""Brings the journal to the sinks: read from a cursor, thin, route to a name, and write."""
