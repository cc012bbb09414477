"""The HTML report, and how programs and profiles show themselves in notebooks."""
