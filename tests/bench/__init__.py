"""Measures shardplan against its targets and its peers. docs/reference/speed.md has the method."""
