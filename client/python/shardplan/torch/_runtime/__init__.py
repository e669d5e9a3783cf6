"""Runs a plan on the processes of a device mesh. It decides no placement."""
