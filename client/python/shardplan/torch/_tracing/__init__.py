"""Turns one call of a model into a graph with kernels, and notes what the call read."""
