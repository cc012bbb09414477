"""The Plan, its checker, and what the user asks of it. Nothing here searches."""
