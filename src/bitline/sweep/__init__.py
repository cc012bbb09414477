"""Design-space sweeps: a study file, its points, their results, and a page of them."""
