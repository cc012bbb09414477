"""The process in which a tiling function runs: `python child.py FUNCTION REQUEST ANSWER SECONDS`.

It imports nothing of Bitline, so that it starts at once. The structs follow bitline_tiling.h.
"""

import ctypes
import json
import runpy
import signal
import sys
import traceback
from ctypes import POINTER, c_char, c_char_p, c_double, c_int64, c_ubyte, c_uint64
from pathlib import Path
from types import SimpleNamespace
from typing import Any

MAX_DATA_BYTES = 2048
_MAX_FILE_BYTES = 16 << 20  # so that printing in an endless loop cannot fill the disk
_CHIP = (
    "cores", "global_bytes", "shared_bytes", "register_bytes", "vector_lanes", "matrix_rows",
    "matrix_cols",
)  # fmt: skip
Json = dict[str, Any]


def _struct(**fields: Any) -> Any:
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


_Tensor = _struct(
    name=c_char_p, dtype=c_char_p, format=c_char_p, position=c_int64, rank=c_int64,
    shape=POINTER(c_int64), size=c_int64, item_bytes=c_int64, value=c_double,
)  # fmt: skip
_Attr = _struct(
    name=c_char_p, text=c_char_p, count=c_int64, ints=POINTER(c_int64), floats=POINTER(c_double)
)
_Context = _struct(
    op_type=c_char_p, input_count=c_int64, inputs=POINTER(_Tensor), output_count=c_int64,
    outputs=POINTER(_Tensor), attr_count=c_int64, attrs=POINTER(_Attr),
    **dict.fromkeys(_CHIP, c_int64), global_bytes_per_cycle=c_double,
)  # fmt: skip
_Tiling = _struct(
    block_dim=c_int64, tiling_key=c_uint64, workspace=c_int64, error=c_char * 256,
    fields=c_char_p, data_bytes=c_int64, data=c_ubyte * MAX_DATA_BYTES,
)  # fmt: skip


def _array(kind: Any, items: list[Any]) -> Any:
    return (kind * len(items))(*items)


def _tensors(operands: list[Any]) -> tuple[int, Any]:
    """Return the count and the C array of the operands that are present, with lists flattened."""
    tensors = [
        _Tensor(
            *(x[key].encode() for key in ("name", "dtype", "format")),
            position,
            len(x["shape"]),
            _array(c_int64, x["shape"]),
            x["size"],
            x["item_bytes"],
            x["value"] or 0,
        )
        for position, operand in enumerate(operands)
        for x in (operand if isinstance(operand, list) else [operand])
        if x
    ]
    return len(tensors), _array(_Tensor, tensors)


def _numbers(value: Any) -> list[Any]:
    if isinstance(value, list):
        return [number for item in value for number in _numbers(item)]
    return [value] if isinstance(value, int | float) else []


def _attr(name: str, value: Any) -> Any:
    numbers = _numbers(value)
    text = value if isinstance(value, str) else json.dumps(value)
    wholes = _array(c_int64, [int(n) if abs(n) < 2**63 else 0 for n in numbers])
    return _Attr(name.encode(), text.encode(), len(numbers), wholes, _array(c_double, numbers))


def _from_library(path: str, request: Json) -> Json:
    """Call the tiling function of a shared library, and return its result or its error."""
    try:
        function = ctypes.CDLL(path).bitline_tiling
    except OSError as error:
        return {"error": f"cannot be loaded: {error}", "foreign": True}
    except AttributeError:
        return {"error": "exports no function bitline_tiling", "foreign": True}
    attrs = _array(_Attr, [_attr(*pair) for pair in request["attrs"].items()])
    operands = *_tensors(request["inputs"]), *_tensors(request["outputs"]), len(attrs), attrs
    chip = (request[key] for key in (*_CHIP, "global_bytes_per_cycle"))
    context = _Context(request["op_type"].encode(), *operands, *chip)
    tiling = _Tiling()
    if status := function(ctypes.byref(context), ctypes.byref(tiling)):
        why = tiling.error.decode(errors="replace") or "it gave no reason"
        return {"error": f"failed with status {status}: {why}"}
    if not tiling.fields:
        return {"error": "returned without calling BITLINE_SET_TILING"}
    return {
        "result": {key: getattr(tiling, key) for key in ("block_dim", "tiling_key", "workspace")}
        | {"struct": tiling.fields.decode(errors="replace")},
        "bytes": list(tiling.data[: tiling.data_bytes]),
    }


def context_of(request: Json) -> SimpleNamespace:
    """Return a request as the `context` that a tiling function in Python is given."""

    def operand(x: Any) -> Any:
        if isinstance(x, list):
            return [operand(item) for item in x]
        return SimpleNamespace(**x | {"shape": tuple(x["shape"])}) if x else x

    return SimpleNamespace(
        **request | {key: operand(request[key]) for key in ("inputs", "outputs")}
    )


def _from_python(path: str, request: Json) -> Json:
    """Call the function `tiling` of a Python file, and return its result or its error."""
    sys.path.insert(0, str(Path(path).parent))
    try:
        function = runpy.run_path(path).get("tiling")
        if not callable(function):
            return {"error": "defines no function tiling(context)"}
        result = json.dumps(function(context_of(request)), default=lambda array: array.tolist())
    except Exception as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == path]
        where = f" in line {lines[-1]}" if lines else ""
        return {"error": f"raised {type(error).__name__}{where}: {error}"}
    return {"result": json.loads(result)}


def _main(function: str, request: str, answer: str, seconds: str) -> None:
    import resource  # which Windows lacks

    signal.alarm(int(seconds))  # in case whoever would stop it has itself been killed
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    most = _MAX_FILE_BYTES if limit == resource.RLIM_INFINITY else min(limit, _MAX_FILE_BYTES)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
    # Unbuffered, what a library prints is not lost when it crashes.
    libc = ctypes.CDLL(None)
    stdout = ctypes.c_void_p.in_dll(libc, "__stdoutp" if sys.platform == "darwin" else "stdout")
    libc.setbuf(stdout, None)
    call = _from_python if function.endswith(".py") else _from_library
    outcome = call(function, json.loads(Path(request).read_bytes()))
    Path(answer).write_text(json.dumps(outcome))


if __name__ == "__main__":
    _main(*sys.argv[1:])
