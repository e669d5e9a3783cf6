"""Passes from the trace of a whole call to the trace that is planned."""
