"""Measuring a program: accuracy and verification."""
