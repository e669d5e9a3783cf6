"""Plans an unmodified PyTorch model, and runs it as planned."""
