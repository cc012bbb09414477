"""Single-issue cores: their operations, and the order and time of those."""
