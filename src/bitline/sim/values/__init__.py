"""The values pass, which executes the instructions on samples."""
