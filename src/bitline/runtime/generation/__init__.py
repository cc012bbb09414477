"""Running language models: generation and perplexity."""
