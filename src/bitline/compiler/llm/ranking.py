"""Finding the highest scores on the chip: the experts of a token, and the likeliest next token."""

from collections.abc import Iterable

import numpy as np

from bitline._base.types import Array
from bitline.compiler.codegen.builder import ProgramBuilder, Tile
from bitline.compiler.llm.block import MASKED
from bitline.compiler.llm.config import Experts
from bitline.compiler.llm.layout import length
from bitline.compiler.llm.numbers import Constants
from bitline.compiler.llm.products import Piece
from bitline.compiler.llm.rows import Rows


def _best(b: ProgramBuilder, scores: Tile, ranks: Tile) -> Tile:
    """Return [t, 2]: the highest score, and the highest rank among those that have it."""
    best = b.buffer("shared", scores.core, "float32", t=scores.sizes["t"], c=2)
    reaches = b.vec("le", b.reduce("max", best.at("c", 0), scores), scores, dtype="bool")
    b.reduce("max", best.at("c", 1), reaches, ranks)
    return best


def routed(constants: Constants, experts: Experts, scores: Tile) -> tuple[Tile, Tile]:
    """Return each token's share of each expert, and whether any token has chosen each expert."""
    b, left = constants.b, scores
    ranks = constants.fixed(scores.core, "n", np.arange(experts.count)[::-1])
    for _ in range(experts.chosen):
        is_best = b.vec(
            "eq", ranks, _best(b, left, ranks).at("c", 1), to=b.like(scores, dtype="bool")
        )
        left = b.vec("select", is_best, MASKED, left, dtype="float32")
    is_chosen = b.vec("le", left, MASKED, dtype="bool")
    powers = b.update(b.vec("sub", scores, b.reduce("max", "t", scores)), "exp")
    shares = b.vec("mul", powers, is_chosen)
    b.update(shares, "div", b.reduce("sum", "t", shares if experts.renormalises else powers))
    return shares, b.reduce("max", b.like(is_chosen, names="n"), is_chosen)


def likeliest(
    constants: Constants,
    rows: Rows,
    pieces: Iterable[Piece],
    bests: Tile,
    scores: Tile,
    is_barred: Array,
) -> Tile:
    """Return the likeliest token that is not barred, and write all `scores` if they are wanted.

    Each core finds its own likeliest token, so that the scores need not travel.
    """
    b, size = constants.b, len(is_barred)
    # The first of equals has the higher rank, and wins. A barred token has none.
    all_ranks = np.where(is_barred, -1, size - 1 - np.arange(size))
    for number, piece in enumerate(pieces):
        y, count, own = piece.tile, length(piece.columns), all_ranks[slice(*piece.columns)]
        ranks = constants.floats(y.core, "n", (count,), lambda _: own, piece.stays)  # noqa: B023
        wanted = rows.if_scores(count)
        b.send(scores.cut("n", piece.first, wanted), y.cut("n", 0, wanted))
        if own.min() < 0:
            y = b.vec("select", b.vec("lt", ranks, 0.0, dtype="bool"), MASKED, y)
        b.send(bests.at("n", number), _best(b, y, ranks))
    rank = _best(b, bests.at("c", 0), bests.at("c", 1)).at("c", 1)
    return b.vec("sub", float(size - 1), rank, dtype="int32")
