"""The graph of primitives that every reader builds and every later stage takes."""
