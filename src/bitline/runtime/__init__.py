"""The host's side of running a binary."""
