"""What every layer may use: files, units, arguments and progress. Nothing here knows of chips."""
