"""Plans: where and in what tiles each layer runs."""
