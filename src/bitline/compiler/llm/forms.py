"""How each matrix of a language model is quantized and laid out, and what the user asks of that."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Literal, TypeVar

from bitline.compiler.analog.fit import Treatment
from bitline.compiler.llm.config import Config, MatrixShape
from bitline.compiler.plan.switches import Choice, Switches
from bitline.errors import BitlineError, nearest
from bitline.hardware.chip.schema import Matrix

Value = TypeVar("Value")
_PRECISIONS = "int8", "int16"


@dataclass(frozen=True)
class Form:
    """A form is all that is chosen for one matrix."""

    bits: int = 8
    rotates: bool = False  # its inputs go through a Hadamard transform, which its weights undo
    has_common: bool = False  # its outputs share a part, which the vector unit computes once
    passes: int = 1  # 2 if its inputs have a low byte too
    # On analog arrays:
    copies: int = 1
    signs: int = 1  # 2 if the inputs' negative parts have rows of their own
    treatment: Treatment = field(default_factory=Treatment)
    is_digital: bool = False  # the vector units multiply by it, from `global`

    def per_array(self, matrix: Matrix) -> tuple[int, int]:
        """Return the inputs and the outputs that one array holds."""
        unit = matrix.for_weight_bits(self.bits)
        return unit.rows // self.signs, unit.weights_per_row // self.copies


Forms = Mapping[str, Form]


def for_matrix(table: Mapping[str, Value], name: str) -> Value | None:
    """Return a matrix's own entry, or else that of the last pattern, such as *.down, that fits."""
    patterns = [pattern for pattern in table if fnmatchcase(name, pattern)]
    return table[name if name in table else patterns[-1]] if patterns else None


def choice_for(switches: Switches, switch: str, name: str) -> Choice | None:
    named = {x: table[switch] for x, table in switches.by_layer.items() if switch in table}
    own = for_matrix(named, name)
    return switches.everywhere.get(switch) if own is None else own


def check_names(config: Config, patterns: Iterable[str]) -> None:
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in config.matrices):
            hint = nearest(pattern, config.matrices)
            raise BitlineError(f"the model has no matrix named '{pattern}': {hint}")


@dataclass(frozen=True)
class Wishes:
    """These are all that quantizing depends on, so chips with equal wishes share its result."""

    bits: int | Literal["auto"] = 8
    most_bits: int = 8  # that the chip takes
    bits_by_layer: Mapping[str, int] = field(default_factory=dict)
    precisions: Mapping[str, str] = field(default_factory=dict)
    rotate: Switches = field(default_factory=Switches)  # with that switch alone
    is_analog: bool = False
    clips: bool = False  # the cells are so noisy that the largest weights had better give way
    max_error: float | None = None

    def has_set_bits(self, shape: MatrixShape) -> bool:
        """Tell whether a matrix's bits are settled. A router's error would be a wrong expert."""
        return shape.kind == "router" or for_matrix(self.bits_by_layer, shape.name) is not None


def only_rotate(switches: Switches) -> Switches:
    def kept(table: Mapping[str, Choice]) -> dict[str, Choice]:
        return {name: value for name, value in table.items() if name == "rotate"}

    by_layer = {layer: kept(table) for layer, table in switches.by_layer.items() if kept(table)}
    return Switches(kept(switches.everywhere), by_layer)


def first_forms(config: Config, wishes: Wishes, all_rotate: bool = False) -> dict[str, Form]:
    """Return the forms that follow from the wishes, before any weights have been seen."""
    check_names(config, [*wishes.bits_by_layer, *wishes.precisions])
    for name, precision in wishes.precisions.items():
        if precision not in _PRECISIONS:
            raise BitlineError(
                f"a language model's matrices take int8 or int16 inputs, and '{name}' has "
                f"the precision '{precision}'"
            )

    def form(shape: MatrixShape) -> Form:
        is_router = shape.kind == "router"
        usual = wishes.most_bits if is_router or wishes.bits == "auto" else wishes.bits
        bits = for_matrix(wishes.bits_by_layer, shape.name) or usual
        rotates = choice_for(wishes.rotate, "rotate", shape.name)
        if rotates is None:  # an encoder's errors reach every token, and cost no token's time
            is_coarse = bits < 8 or wishes.bits == "auto" or wishes.is_analog
            rotates = not is_router and (all_rotate or is_coarse or bool(config.encoder_layers))
        precision = for_matrix(wishes.precisions, shape.name) or _PRECISIONS[is_router]
        has_common = shape.kind == "head" and bool(rotates)
        return Form(bits, bool(rotates), has_common, 1 + _PRECISIONS.index(precision))

    return {name: form(shape) for name, shape in config.matrices.items()}


def with_switches(
    config: Config, forms: Forms, switches: Switches, matrix: Matrix
) -> dict[str, Form]:
    """Return the forms with the analog strategies that the user names."""
    check_names(config, switches.by_layer)

    def form(shape: MatrixShape) -> Form:
        def choice(switch: str, usual: bool) -> Choice:
            given = choice_for(switches, switch, shape.name)
            return usual if given is None else given

        how = (bool(choice(*x)) for x in (("amplify", True), ("high-bit", False), ("trim", True)))
        copies = choice("replicate", False)
        return replace(
            forms[shape.name],
            copies=1 if isinstance(copies, bool) else copies,
            signs=2 if choice("pn", False) and matrix.rows > 1 else 1,
            treatment=Treatment(*how),
            is_digital=bool(choice("digital", shape.kind == "router")),
        )

    return {x.name: form(x) for x in config.matrices.values()} if matrix.is_analog else dict(forms)
