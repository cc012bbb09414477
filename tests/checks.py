"""What must hold for every program."""

from bitline.data.loading import load_samples
from bitline.explore.verify import binary_against_graph

ORDERS = ("producers", "consumers", "random")


def assert_binary_equals_graph(program, data, orders=ORDERS, limit=None):
    """Layer by layer, with inferences back to back."""
    samples, _ = load_samples(program._binary.inputs, data, limit)
    for order in orders:
        layers = binary_against_graph(program._chip, program._debug, samples, order)
        assert len(layers) >= len(program._binary.outputs)
        assert [layer for layer in layers if not layer.ok] == [], order
    figures = program.profile()
    assert figures.bound_cycles <= figures.cycles
    assert sum(figures.above_bound_cycles.values()) == figures.cycles - figures.bound_cycles
    assert figures.throughput_per_s <= figures.bound_throughput_per_s
    chip = program._binary.chip
    assert all(size <= chip.memory[scope].size for scope, size in figures.peak_bytes.items())
