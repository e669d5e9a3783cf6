"""Measures shardplan against its targets, beside its peers. docs/speed.md gives the method."""
