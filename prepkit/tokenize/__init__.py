"""Text to the ids that AutoTokenizer gives, on the fastest engine that can be trusted."""
