"""A program's contents in other tools' formats."""
