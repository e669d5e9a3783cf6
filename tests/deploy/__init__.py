"""Tests of what is in docker/, against the real programs that read it."""
