"""Which tensors get more than 8 bits: those that the user names, and those that need them."""

from collections.abc import Mapping, Sequence
from math import log10

from bitline.compiler.graph.contract import Contract
from bitline.compiler.graph.host import Host
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.graph.reduce import Reduce
from bitline.compiler.quant.formats import WIDTHS, GridGroup, TensorFormats, widest
from bitline.compiler.quant.groups import is_real, multiplies, probes
from bitline.compiler.quant.sensitivity import Noise
from bitline.errors import BitlineError, nearest

PRECISIONS = ("int8", "int16", "float")

# Noise at the outputs, as a share of their variance. A model with more than is tolerated is widened
# until it is well clear. Of class scores only the order matters, so they can bear more.
_TOLERATED = 10**-1.8
_TOLERATED_IN_SCORES = 10**-1.3
_AIM = 10**-2.2
_NAMES_SHOWN = 4


def pinned_layers(graph: Graph, precision: Mapping[str, str], floats: bool) -> dict[Node, str]:
    """Return the layers whose precision the user chose, having checked each choice."""
    layers = {
        node.name: node
        for node in graph.nodes
        if not node.is_constant and not isinstance(node.op, Host)
    }
    for name, wanted in precision.items():
        if name not in layers:
            raise BitlineError(f"the model has no layer '{name}': {nearest(name, layers)}")
        if wanted not in PRECISIONS:
            hint = nearest(str(wanted), PRECISIONS)
            raise BitlineError(f"layer '{name}' cannot have precision '{wanted}': {hint}")
        if wanted == "float" and not floats:
            raise BitlineError(
                f"layer '{name}' cannot run in float on a chip that has only integers"
            )
        if layers[name].grid:
            raise BitlineError(f"layer '{name}' keeps the precision that the model itself gives it")
    return {layers[name]: wanted for name, wanted in precision.items()}


def pinned_widths(layout: TensorFormats, pinned: Mapping[Node, str]) -> dict[GridGroup, str]:
    """Return the widths of pinned layers' inputs and outputs. The wider of two claims wins."""
    widths: dict[GridGroup, str] = {}
    for layer, width in pinned.items():
        for node in filter(is_real, (layer, *layer.inputs)):
            if group := layout.groups.get(node):
                widths[group] = max(width, widths.get(group, width), key=WIDTHS.index)
    return widths


def widen(
    graph: Graph, noise: Noise, fixed: Mapping[GridGroup, str], floats: bool
) -> tuple[dict[GridGroup, str], list[str]]:
    """Return the widths to use, and notes on them.

    Tensors that repay the most for their cost go first.
    """
    widths = {group: fixed.get(group, group.width) for group in noise}

    def power(group: GridGroup) -> float:
        return noise[group].get(widths[group], 0.0)

    free = [group for group in noise if group not in fixed]
    before = left = sum(map(power, free))
    if before <= (_TOLERATED_IN_SCORES if _is_classifier(graph) else _TOLERATED):
        return dict(fixed), []
    costs = {group: widening_cost(graph, group) for group in free}
    steps = [(g, "int8", "int16") for g in free if g.width == "int8"]
    steps += [(g, "int16", widest(floats)) for g in free if not feeds_matrix(graph, g)]
    gains = {s: noise[s[0]][s[1]] - noise[s[0]].get(s[2], 0.0) for s in steps}
    # Twice over, because a tensor's second step may gain more than its first and so come before it.
    for step in 2 * sorted(steps, key=lambda s: -gains[s] / costs[s[0]]):
        group, old, new = step
        if left > _AIM and widths[group] == old and gains[step] > _AIM / (4 * len(free)):
            widths[group], left = new, left - gains[step]
    changed = sorted((g for g in free if widths[g] != g.width), key=lambda g: -noise[g][g.width])
    if not changed:
        return dict(fixed), []
    names = listed([group_name(group) for group in changed])
    why = f"rounding would leave the outputs a signal-to-noise ratio of {_decibels(before)}"
    return {**widths, **fixed}, [f"widened {names}: {why}, and now leaves {_decibels(left)}"]


def _is_classifier(graph: Graph) -> bool:
    """Tell whether its one result is a vector that a layer of weights makes, or a mean of such."""
    judged = probes(graph)
    return len(judged) == 1 and all(
        isinstance(x.op, Contract | Reduce) and 1 < x.size == max(x.shape) for x in judged
    )


def listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def group_name(group: GridGroup) -> str:
    return max(group.members, key=multiplies).name


def _decibels(power: float) -> str:
    return f"{-10 * log10(max(power, 1e-12)):.0f} dB"


def _readers(graph: Graph, group: GridGroup) -> list[Node]:
    users = dict.fromkeys(user for member in group.members for user in graph.users[member])
    return [user for user in users if multiplies(user)]


def feeds_matrix(graph: Graph, group: GridGroup) -> bool:
    return bool(_readers(graph, group))


def widening_cost(graph: Graph, group: GridGroup) -> float:
    """Return the price of 16 bits: a second pass of each product, and 32 products a byte."""
    return 1 + sum(x.macs for x in _readers(graph, group)) + 32 * sum(x.size for x in group.members)
