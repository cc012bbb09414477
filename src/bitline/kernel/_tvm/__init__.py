"""From a scheduled TVM function to a kernel: its loop nests become blocks of strided views."""
