"""Puts the same questions to Paddle's own SPMD rules and to ours, and executes both answers."""
