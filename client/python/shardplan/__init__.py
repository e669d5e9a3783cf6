"""The Python client of shardplan, which places tensors on a mesh of processes."""
