"""The staging of one store on one box.

The units reach only their core's memories. So whatever the schedule left in `global`, and each
part of a formula, goes through a tile that is as large as there is room for.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from math import prod

from bitline._base.types import Shape
from bitline.kernel._build.builder import BYTES, Kernel, takes_bytes
from bitline.kernel._build.tensor import ITEM_BYTES, Tensor
from bitline.kernel._tvm.tree import Value, VectorCall, values

_SLOTS = 2
_MOST_ELEMENTS, _LEAST_ELEMENTS = 1 << 16, 16  # of a tile
Key = tuple[slice, ...]


def _shape(value: Value, rank: int) -> Shape:
    """Return a value's shape, with a length of 1 along the dims in which it does not vary."""
    shapes = [x._distinct().shape for x in values(value) if isinstance(x, Tensor)]
    return tuple(map(max, zip((1,) * rank, *shapes)))


def part_of(value: Value, key: Key) -> Value:
    if not key:
        return value
    if isinstance(value, VectorCall):
        return VectorCall(value.fn, value.dtype, tuple(part_of(x, key) for x in value.args))
    return value[key] if isinstance(value, Tensor) else value


def _is_tile(value: Value) -> bool:
    return isinstance(value, VectorCall) or (isinstance(value, Tensor) and value.scope == "global")


def _cuts(shape: Shape, limits: list[tuple[Shape, int]]) -> list[list[slice]]:
    """Return the slices of each dim, so that each shape of `limits` keeps within its elements."""
    tile = list(shape)
    for extents, most in limits:
        dims = [dim for dim, length in enumerate(extents) if length > 1]
        while prod(tile[dim] for dim in dims) > most:
            longest = max(dims, key=tile.__getitem__)
            tile[longest] = (tile[longest] + 1) // 2
    if tuple(tile) == shape:
        return []  # which makes one part, with the empty key
    return [[slice(i, i + n) for i in range(0, length, n)] for length, n in zip(shape, tile)]


def _factor(value: Value, dtype: str) -> Value:
    """Return a factor without a cast that the unit does anyway, but with any that it needs."""
    if isinstance(value, VectorCall) and (value.fn, value.dtype) == ("cast", dtype):
        (x,) = value.args
        if isinstance(x, Tensor) and x.dtype in BYTES and dtype in ("int16", "int32", "int64"):
            return x
    is_half = isinstance(value, Tensor | VectorCall) and value.dtype == "float16"
    return (
        VectorCall("cast", dtype, (value,))
        if is_half or not isinstance(value, Tensor | VectorCall)
        else value
    )


@dataclass
class TiledStore:
    """This does one store in tiles. `room` is the bytes of `shared` and `register` for them."""

    k: Kernel
    name: str
    room: tuple[int, int]
    _made: int = 0  # tiles of the current part
    _fetched: dict[object, Tensor] = field(default_factory=dict)

    def _tile(self, shape: Shape, dtype: str, slots: int, scope: str = "shared") -> Tensor:
        self._made += 1
        name = f"{self.name}: {dtype} tile {self._made} in {scope}"
        if slots > 1:
            name += " (DMA)"
        return self.k.alloc(name, scope, shape, dtype, buffering=slots)

    def _most(self, parts: list[Value]) -> int:
        typed = [x for x in parts if isinstance(x, Tensor | VectorCall)]
        each_bytes = sum(_SLOTS * ITEM_BYTES[x.dtype] for x in typed)
        return max(min(self.room[0] // each_bytes, _MOST_ELEMENTS), _LEAST_ELEMENTS)

    def _operand(self, value: Value, rank: int) -> Tensor | int | float:
        """Bring a value to where the units reach it: compute a call, or fetch from global."""
        if isinstance(value, VectorCall):
            args = [self._operand(x, rank) for x in value.args]
            tile = self._tile(_shape(value, rank), value.dtype, 1)
            self.k.vector(value.fn, tile, *args)
            return tile
        assert isinstance(value, Tensor | int | float)
        if not isinstance(value, Tensor):
            return value
        if (distinct := value._distinct()).scope != "global":
            return distinct
        if (
            key := (distinct._buffer, distinct._offset, distinct.shape, distinct._strides)
        ) not in self._fetched:
            self._fetched[key] = self._tile(distinct.shape, distinct.dtype, _SLOTS)
            self.k.copy(self._fetched[key], distinct)
        return self._fetched[key]

    def _put(self, dst: Tensor, value: Value) -> None:
        if isinstance(value, Tensor) and value.dtype == dst.dtype:
            self.k.copy(dst, value)
            return
        call = value if isinstance(value, VectorCall) else VectorCall("cast", dst.dtype, (value,))
        args = [self._operand(x, len(dst.shape)) for x in call.args]
        result = self._tile(dst.shape, dst.dtype, _SLOTS) if dst.scope == "global" else dst
        self.k.vector(call.fn, result, *args)
        if result is not dst:
            self.k.copy(dst, result)

    def _restart(self, made: int = 0) -> None:
        self._made = made
        self._fetched = {}

    def assign(self, dst: Tensor, value: Value) -> None:
        if isinstance(value, Tensor) and value.dtype == dst.dtype:
            self.k.copy(dst, value)
            return
        parts = [dst, *values(value)]
        rank = len(dst.shape)
        tiles = [x for x in parts if _is_tile(x) and (x is not value or dst.scope == "global")]
        most = self._most(parts)
        for key in product(*_cuts(dst.shape, [(_shape(x, rank), most) for x in tiles])):
            self._restart()
            self._put(dst[key], part_of(value, key))

    def _parts(self, dst: Tensor, cuts: list[list[slice]]) -> Iterator[list[Key]]:
        """Yield, for each part of the result, the parts that add up to it."""
        kept = [slices if stride else [None] for slices, stride in zip(cuts, dst._strides)]
        for outer in product(*kept):
            yield list(
                product(*(slices if one is None else [one] for one, slices in zip(outer, cuts)))
            )

    def fold(self, fn: str, dst: Tensor, value: Value, accumulate: bool) -> None:
        """Reduce a value into `dst`, which has the box's shape and repeats along reduced dims."""
        dtype = dst.dtype.replace("float16", "float32")
        rank = len(dst.shape)
        is_product = fn == "sum" and isinstance(value, VectorCall) and value.fn == "mul"
        terms = [_factor(x, dtype) for x in (value.args if is_product else [value])]  # type: ignore[union-attr]
        of_bytes = all(isinstance(x, Tensor) and x.dtype in BYTES for x in terms)
        on_matrix = is_product and of_bytes and dtype == "int32" and takes_bytes(self.k.chip)
        parts = [x for term in terms for x in values(term)]
        most = self._most(parts + ([] if on_matrix else [dst] * 4))
        limits = [(_shape(x, rank), most) for x in parts if _is_tile(x)]
        in_place = dst.scope == "register" if on_matrix else dst.scope != "global"
        in_place = in_place and dst.dtype == dtype
        if not in_place:
            sums = max(self.room[1] // (4 * _SLOTS), 1)
            limits.append((_shape(dst, rank), min(sums, _MOST_ELEMENTS) if on_matrix else most))
        for keys in self._parts(dst, _cuts(dst.shape, limits)):
            self._restart()
            total = result = dst[keys[0]]._distinct()
            if not in_place:
                total = self._tile(
                    result.shape, dtype, _SLOTS, "register" if on_matrix else "shared"
                )
                if accumulate:
                    self._put(total, result)
            for place, key in enumerate(keys):
                self._restart(3)  # after those of the result
                shape = dst[key].shape
                factors = [self._operand(part_of(x, key), rank) for x in terms]
                spread = [x._broadcast(shape) for x in factors if isinstance(x, Tensor)]
                self.k._fold(
                    fn, total._distinct()._broadcast(shape), spread, accumulate or place > 0
                )
            if not in_place:
                self._restart(2)
                self._put(result, total)
