"""Training rows and batches over a sealed output."""
