"""The mapper for cores that do one operation at a time."""
