"""The debug adapter, through which an editor drives the debugger."""
