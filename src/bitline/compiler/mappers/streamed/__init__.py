"""Mappers for chips that stream their weights through a systolic array."""
