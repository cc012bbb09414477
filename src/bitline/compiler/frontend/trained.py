"""The file of a trained model. It is a .npz archive of bytes, and nothing in it is pickled."""

import json
from math import inf
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from bitline._base.files import PathLike
from bitline._base.outputs import check_input
from bitline._base.stored import stored_fields
from bitline.compiler.graph.learned import Learned, Trained
from bitline.compiler.graph.store import dump_graph, load_graph
from bitline.data.array_files import read_arrays, write_arrays
from bitline.errors import BitlineError

SUFFIX = ".blt"
_FORMAT = 1
_WIDTHS = ("int8", "int16", "int32", "float")


def check_name(path: PathLike) -> PathLike:
    if Path(path).suffix.lower() != SUFFIX:
        raise BitlineError(
            f"a trained model is known by its suffix, so {path} must end in {SUFFIX}"
        )
    return path


def write_trained(path: PathLike, trained: Trained) -> None:
    learned = json.dumps(trained.learned, default=stored_fields).encode()
    blobs = {f"graph{number}": blob for number, blob in enumerate(dump_graph(trained.graph))}
    arrays = {
        name: np.frombuffer(x, np.uint8) for name, x in (blobs | {"learned": learned}).items()
    }
    write_arrays(path, arrays | {"format": np.array(_FORMAT)})


def _check(trained: Trained) -> None:
    """Raise ValueError or LookupError if what was learned does not suit the graph."""
    if not set(trained.learned.widths.values()) <= set(_WIDTHS):
        raise ValueError("a width is unknown")
    if not all(2 <= bits < 8 for bits in trained.learned.weight_bits.values()):
        raise ValueError("a layer's bits are wrong")
    for name, grid in trained.learned.grids.items():
        channels = trained.graph.by_name[name].shape[-1:]
        has_scales = (len(grid.scale),) in ((1,), channels) and all(0 < x < inf for x in grid.scale)
        if not has_scales or not -128 <= grid.zero[0] < 128:
            raise ValueError(f"the range of '{name}' is wrong")


def read_trained(path: PathLike) -> Trained:
    check_input(path)
    arrays = read_arrays(path)
    try:
        if (found := int(arrays["format"])) > _FORMAT:
            raise BitlineError(f"{path} has format {found}, which takes a newer Bitline")
        count = sum(name.startswith("graph") for name in arrays)
        graph = load_graph([arrays[f"graph{number}"].tobytes() for number in range(count)])
        trained = Trained(graph, TypeAdapter(Learned).validate_json(arrays["learned"].tobytes()))
        _check(trained)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise BitlineError(f"{path} is corrupt, or is no model from `bitline finetune`") from None
    return trained
