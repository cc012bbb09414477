"""The names that programs, Plans and sweep results have in users' files. They never change.

A class whose objects are stored is marked with `stored_as`. Its name and its fields' names in
Python are then free to change: a renamed field gets a pair here, and files stay as they were.

Two other kinds of names are stored, and each is declared in one place too: the keys of a chip
file in `hardware/chip/schema.py`, and the words of assembly in `hardware/isa/instructions.py`.
"""

from collections.abc import Callable
from dataclasses import fields
from functools import cache
from typing import Any, TypeVar

from pydantic import ConfigDict

# For each record, its fields as they are stored. "stored=python" is one that Python renames.
# "name?" came later, and is left out while it has its default, so that files stay as they were.
_RECORDS = {
    # The header of a .blp file.
    "header": "chip inputs outputs synthetic code constants images host_models debug blob_bytes "
    "settings blind=uncalibrated state language timing_only high_inputs token_rules flow "
    "initial_states compensations serving? chat?",
    "header port": "name shape dtype slot scale zero fixed",
    "state": "scope core address size_bytes",
    "token rules": "repetition_penalty no_repeat_ngram_size suppress_tokens min_length "
    "min_new_tokens begin_suppress_tokens?",
    "serving": "batch in_flight ring long_from suppresses encoder",
    "encoder": "length stages prompt languages mel",
    "mel": "rate_hz window hop",
    "layer flow": "feeds vector_operations suits_either_unit",
    "feed": "layer need is_factor is_used_up",
    # The first blob of its debug section.
    "debug info": "layer_names addresses host_ops notes compiler fingerprints images analog kernel "
    "output_error describes sound reading goal? preset? overrides? rewritten?",
    "reading": "states keeps_lstm stream_axis stream_hop has_scans shapes",
    "image preparation": "resize mean std",
    "sound framing": "rate_hz hop",
    "analog layer": "name copies high_bit pn cells error_before error_after digital",
    # Its last blob, in a program of the library.
    "card": "model weights licence labels",
    # A Plan, in the debug section and as a file.
    "plan": "buffers groups",
    "buffer": "tensor scope core box ring barrier overwrites block loaded_from context",
    "stage": "layer part core box context tile order buffering prefetch weight_slots sources rects "
    "rewrites next joined load_context high_bit",
    "rect": "array row column rows columns input output down across signs",
    # The integer graph, whose records are stored with these names too.
    "Graph": "inputs outputs states",
    "Tie": "name node next",
    "Port": "name node dtype grid fixed",
    "Node": "name op inputs shape dtype formula=epilogue clamp grid origin",
    "Grid": "scale zero dtype axis style",
    "Origin": "tensor axes",
    "Expr": "fn args dtype",
    "Window": "size stride dilation before after",
    "Spread": "down across signs",
    "Input": "",
    "Constant": "data bits?",
    "Map": "",
    "Contract": "windows fill spread",
    "DigitalContract": "windows fill spread",
    "Depthwise": "windows fill spread",
    "DiagonalDepthwise": "windows fill spread",
    "Product": "",
    "WrittenProduct": "",
    "Reduce": "fn windows fill",
    "Reshape": "to",
    "Permute": "axes",
    "Interleave": "points groups",
    "Slice": "starts steps to fill",
    "Concat": "axis",
    "Gather": "axis",
    "Host": "model ops macs",
    "HostOp": "node op reason",
    "Custom": "model ops macs kind attributes absent results",
    "Result": "index",
    "State": "initial",
    "History": "axis",
    "ScanStart": "model ops macs steps",
    "ScanEnd": "model ops macs carried",
    "Step": "steps backwards",
    "Hold": "steps",
    "Carry": "steps number",
    "Stack": "steps backwards",
    "Last": "steps",
    # A trained model, whose float graph has the records above too.
    "learned": "floats widths grids weight_bits has_shifts widenings",
    "Softmax": "axis log",
    "Normalize": "axes epsilon centre",
    # One point of a sweep.
    "sweep result": "status reason figures warnings bitline format on_host scatter",
    "sweep scatter": "samples by_group chip_variance",
}

Class = TypeVar("Class", bound=type)
_RECORD_OF: dict[type, str] = {}


@cache
def python_names(record: str) -> dict[str, str]:
    """Return the name that each stored field of a record has in Python."""
    pairs = (field.removesuffix("?").split("=") for field in _RECORDS[record].split())
    return {pair[0]: pair[-1] for pair in pairs}


def stored_as(record: str, *, refuses_others: bool = False) -> Callable[[Class], Class]:
    """Tie a dataclass to its record, so that pydantic reads it by the stored names.

    With `refuses_others`, a file that has any other field is refused.
    """

    def mark(kind: Class) -> Class:
        stored_name = {python: stored for stored, python in python_names(record).items()}
        if differing := stored_name.keys() ^ {field.name for field in fields(kind)}:
            raise TypeError(f"{__name__} and {kind.__name__} disagree on {sorted(differing)}")
        extra: Any = "forbid" if refuses_others else "ignore"
        config = ConfigDict(alias_generator=stored_name.__getitem__, extra=extra)
        kind.__pydantic_config__ = config  # type: ignore[attr-defined]
        _RECORD_OF[kind] = record
        return kind

    return mark


def record_of(kind: type) -> str:
    return _RECORD_OF[kind]


def stored_fields(value: Any) -> dict[str, Any]:
    """Return an object's fields by their stored names. It serves as `default` for json.dumps."""
    names = python_names(record := _RECORD_OF[type(value)])
    found = {stored: getattr(value, python) for stored, python in names.items()}
    for stored in _later_fields(record):
        if found[stored] == getattr(type(value), names[stored]):
            del found[stored]
    return found


@cache
def _later_fields(record: str) -> list[str]:
    return [field[:-1] for field in _RECORDS[record].split() if field.endswith("?")]
