"""What Hugging Face's models do beside their forward pass. Their libraries are imported on use."""
