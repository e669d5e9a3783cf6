"""Hands a parallelized model's segments to the backend of `torch.compile`."""
