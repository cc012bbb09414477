"""Figures laid out for people."""
