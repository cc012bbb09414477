"""From a kernel function to a binary: record its operations, find its loops, place its buffers."""
