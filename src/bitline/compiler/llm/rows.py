"""The rows of a launch, and of each text among them, as sizes that follow its parameters."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from bitline.compiler.codegen.builder import ProgramBuilder, Size, Tile, moved
from bitline.hardware.isa.language import Launches, Parameter
from bitline.hardware.isa.operands import Affine, Between


def added(*terms: Size) -> Affine:
    total = Affine()
    for term in terms:
        total = moved(total, term, 1)
    return total


class Rows:
    def __init__(self, b: ProgramBuilder, launches: Launches) -> None:
        self.b, self.launches, self.serving = b, launches, launches.serving
        self.all = replace(added(self.parameter("last_row"), 1), cap=launches.tokens)
        self.texts = range(self.serving.batch)

    def parameter(self, name: Parameter, text: int = 0) -> Affine:
        return Affine(launch=(*[0] * self.launches.numbers[name, text], 1))

    def count(self, text: int) -> Affine:
        """Return how many of the rows are a text's."""
        return added(self.all) if self.serving.batch == 1 else self.parameter("count", text)

    def of_text(self, tile: Tile, text: int) -> Tile:
        """Return a text's rows of a tile. One that has none gets the next text's first."""
        if self.serving.batch == 1:
            return tile
        count = replace(self.count(text), cap=self.launches.tokens, floor=1)
        first = added(*map(self.count, range(text)))
        return tile.cut("t", first, count).changed(fill=0.0 if tile.view.dtype == "float32" else 0)

    @contextmanager
    def only_for(self, text: int) -> Iterator[None]:
        """Let the instructions of a block run only in launches that have rows of a text."""
        if self.serving.batch == 1:
            yield
            return
        with self.b.only_if(Between(self.launches.numbers["count", text], 1, self.launches.tokens)):
            yield

    def enter_stage(self, stage: int) -> None:
        """Let all further instructions run only in one stage. That of the decoder is 0."""
        if self.serving.encoder:
            self.b.conditions = (Between(self.launches.numbers["stage", 0], stage, stage),)

    def of_stage(self, state: Tile) -> Tile:
        """Return the rows of a whole source's tensor that this launch of an encoder works on."""
        fill = 0.0 if state.view.dtype == "float32" else 0
        return state.cut("t", self.parameter("row"), self.all).changed(fill=fill)

    def if_scores(self, size: int) -> Affine:
        """Return `size` if the launch asks for scores, and else 1, so that they need not travel."""
        return replace(moved(Affine(), self.parameter("scores"), size), cap=size, floor=1)
