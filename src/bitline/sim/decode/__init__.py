"""From a binary's code to the tables and events that the fault check and both passes read."""
