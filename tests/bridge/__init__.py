"""Tests of shardplan.torch: real models, planned by the real server and run on real processes."""
