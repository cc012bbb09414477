"""Mappers for chips that keep their weights in arrays of cells."""
