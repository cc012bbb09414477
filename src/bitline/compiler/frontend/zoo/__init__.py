"""The library's recipes, and what `zoo:NAME` stands for: a model and data to calibrate it on."""
