"""Seeded damage to each kind of file that Bitline parses, and what a user then does with it.

`PARSERS[name](folder)` gives a function of a seed, which damages a valid file and uses it. Anything
but a return or a BitlineError is a fault. benchmarks/fuzz.py runs 10,000 seeds of each.
"""

import hashlib
import json
import re
import struct
from dataclasses import asdict, replace
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path
from random import Random

import numpy as np
import tflite_cases
from networks import Network

import bitline
from bitline.compiler.graph.text import graph_text
from bitline.export.tosa import to_tosa
from bitline.hardware.chip.complete import preset_names
from bitline.hardware.chip.keys import describe, flatten
from bitline.hardware.chip.load import from_description
from bitline.hardware.cost.area import area_mm2
from bitline.hardware.isa.assemble import assemble
from bitline.hardware.isa.container import pack
from bitline.hardware.isa.disassemble import disassemble
from bitline.kernel._tiling.operator import read_operator

NUMBERS = [0, 1, 2, 3, -1, 7, 127, 128, 255, 256, 65_536, 2**31 - 1, 2**31, -(2**31), 2**40]
NUMBERS += [2**63 - 1, 2**63, -(2**63), 10**30]
ODDITIES = [None, True, "", "x", "\0", "\ud800", "../x", "9" * 300, [], {}, [[]], [0], {"": 0}]
ODDITIES += [0.5, -0.0, 1e308, 5e-324, float("inf"), float("nan")]
_TOKENS = re.compile(r"[\w.]+|[^\w\s]")
_SCRAPS = [*"()[]{}=,-*'\"#\\\0\r\f", "é", "[" * 300, "-" * 3000, "9" * 5000, "1e999", "nan", "0.5"]
_PREFIX = struct.Struct("<8sIQQ")
_SMALL = {"mesh": [2, 2], "matrix.rows": 16, "matrix.cols": 32, "matrix.arrays": 4}
CHIPS = [
    ("npu-edge", {"matrix.rows": 8, "matrix.cols": 4}),
    ("rram-mesh", _SMALL),
    ("sram-cim", _SMALL | {"mesh": [1, 1], "matrix.arrays": 2, "matrix.rows": 64}),
]


def _times(random):
    return range(random.choice([1, 1, 1, 2, 4]))


def damaged_bytes(data, random, keep_length=False):
    data = bytearray(data or b"\0")
    for _ in _times(random):
        at, kind = random.randrange(max(len(data), 1)), random.randrange(4 if keep_length else 6)
        if kind == 0 and data:
            data[at] ^= 1 << random.randrange(8)
        elif kind < 3:
            data[at : at + 1] = [random.choice([0, 1, 2, 3, 4, 7, 127, 128, 255])]
        elif kind == 3:
            at -= at % 4
            data[at : at + 4] = (random.choice(NUMBERS) % 2**32).to_bytes(4, "little")
        elif kind == 4:
            del data[at : at + random.choice([1, 4, len(data)])]
        else:
            data[at:at] = random.choice([b"\xff" * 4, b"\xfe" * 8, data[at : at + 16]])
    return bytes(data)


def _places(tree):
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(item, dict | list):
            yield from _places(item)


def damaged_tree(tree, random):
    """A copy with values changed, lost, repeated, or taken from elsewhere in it."""
    tree = json.loads(json.dumps(tree))
    for _ in _times(random):
        places = list(_places(tree)) or [([0], 0)]
        (parent, key), kind = random.choice(places), random.randrange(8)
        old = parent[key]
        if kind < 2 and isinstance(old, int):
            parent[key] = not old if isinstance(old, bool) else old + random.choice([-1, 1, old])
        elif kind < 4 and isinstance(old, int | float | None):
            parent[key] = random.choice(NUMBERS)
        elif kind < 5:
            alike = [p[k] for p, k in places if type(p[k]) is type(old)]
            parent[key] = json.loads(json.dumps(random.choice(alike)))
        elif kind == 5:
            del parent[key]
        elif kind == 6 and isinstance(parent, list):
            parent.insert(key, json.loads(json.dumps(old)))
        else:
            parent[key] = json.loads(json.dumps(random.choice(ODDITIES)))
    return tree


def damaged_text(text, random):
    lines = text.split("\n")
    for _ in _times(random):
        at, kind = random.randrange(len(lines)), random.randrange(8)
        tokens = list(_TOKENS.finditer(lines[at]))
        numbers = [token for token in tokens if token[0].isdigit()]
        if kind < 3 and numbers:
            token = random.choice(numbers)
            new = random.choice([*NUMBERS, *[int(token[0][:18]) + step for step in (-1, 1)] * 6])
        elif kind < 7 and tokens:
            token, others = random.choice(tokens), _TOKENS.findall(random.choice(lines)) or [""]
            new = random.choice(_SCRAPS if kind == 6 else others)
        else:
            lines[at] = random.choice(["", random.choice(lines), f"{lines[at]}\n{lines[at]}"])
            continue
        lines[at] = f"{lines[at][: token.start()]}{new}{lines[at][token.end() :]}"
    return "\n".join(lines)


def damaged_json(data, random):
    """Mostly still JSON, so that the damage gets past the syntax."""
    if kind := random.randrange(10):
        text = json.dumps(damaged_tree(json.loads(data), random))
        return (damaged_text(text, random) if kind == 1 else text).encode()
    return damaged_bytes(data, random)


def damaged_program(data, random):
    """With its lengths and its checksum put right."""
    magic, version, _, header_bytes = _PREFIX.unpack_from(data)
    start = _PREFIX.size + header_bytes
    header = json.loads(data[_PREFIX.size : start])
    blobs = [data[a:b] for a, b in pairwise(accumulate(header["blob_bytes"], initial=start))]
    settings = [number for own in header["settings"] for number in own[3:]]
    part = random.choice(["header", "header", "code", "code", "debug", "debug", "settings", "any"])
    if part == "debug":
        number = random.choice([*header["debug"][:3], header["debug"][2]])
        is_json = blobs[number].startswith((b"{", b"["))
        blobs[number] = (damaged_json if is_json else damaged_bytes)(blobs[number], random)
    elif part != "header":
        numbers = {"code": [header["code"]], "settings": settings}.get(part) or range(len(blobs))
        number = random.choice(numbers)
        blobs[number] = damaged_bytes(blobs[number], random)
    text = json.dumps(header | {"blob_bytes": list(map(len, blobs))}).encode()
    text = damaged_json(text, random) if part == "header" else text
    total = _PREFIX.size + len(text) + sum(map(len, blobs)) + 32
    body = b"".join([_PREFIX.pack(magic, version, total, len(text)), text, *blobs])
    return body + hashlib.sha256(body).digest()


@cache
def _compiled():
    """A small model with a padded convolution, a pool and a dense layer; a sample; its programs."""
    net = Network((1, 2, 4, 3))
    y = net.op("MaxPool", [net.conv(net.input, 3)], (1, 3, 3, 2), kernel_shape=[2, 2])
    model, x = net.model(net.dense(y, 2)), net.samples(1)[0]
    return model, x, [bitline.compile(model, bitline.load_chip(*own), calib=x) for own in CHIPS]


def _each(*uses):
    """A refusal by one does not spare the others."""
    refusals = []
    for use in uses:
        try:
            use()
        except bitline.BitlineError as error:
            refusals.append(error)
    if refusals:
        raise refusals[0]


def _profile(program):
    json.dumps(asdict(program.profile()), allow_nan=False)


def programs(_):
    _, x, originals = _compiled()

    def use(seed):
        program = bitline.Program(damaged_program(originals[seed % 3]._data, Random(seed)))
        debug = program._debug
        _each(
            lambda: program.run(x),
            lambda: _profile(program),
            lambda: disassemble(program._binary.code, debug.info.layer_names).encode(),
            lambda: str(debug.plan).encode(),
            lambda: graph_text(debug.graph).encode(),
            lambda: to_tosa(debug.graph),
        )

    return use


def assembly(_):
    _, x, originals = _compiled()
    texts = [disassemble(program._binary.code) for program in originals]

    def use(seed):
        base, code = originals[seed % 3], assemble(damaged_text(texts[seed % 3], Random(seed)))
        program = bitline.Program(pack(replace(base._binary, code=code), base._debug.blobs))
        _each(lambda: program.run(x), lambda: _profile(program))

    return use


def plans(folder):
    model, x, originals = _compiled()
    wanted = [program.run(x, ideal=True) for program in originals]

    def use(seed):
        base, path = originals[seed % 3], folder / "plan.json"
        path.write_bytes(damaged_json(str(base._debug.plan).encode(), Random(seed)))
        program = bitline.compile(model, base._binary.chip, calib=x, plan=path)
        np.testing.assert_equal(program.run(x, ideal=True), wanted[seed % 3])

    return use


def tflite_models(folder):
    names = list(tflite_cases.CASES)
    chips = [bitline.load_chip(name) for name in ("npu-edge", "npu-micro")]
    original = cache(lambda name: tflite_cases.CASES[name]()[0])

    def use(seed):
        random, path = Random(seed), folder / "model.tflite"
        data = original(random.choice(names))
        path.write_bytes(damaged_bytes(data, random, keep_length=seed % 8 > 0))
        bitline.compile(path, random.choice(chips))

    return use


def chip_files(folder):
    tables = [dict(flatten(describe(bitline.load_chip(name)))) for name in preset_names()]
    presets = sorted(Path(bitline.__file__).parent.glob("hardware/chip/presets/*.toml"))
    texts = [path.read_text("utf-8") for path in presets]
    texts.append('extends = "pcm-64"\nmesh = [2, 2]\n[matrix.device]\ntable = "cells.csv"\n')

    def toml(value):
        return json.dumps(value).replace("Infinity", "inf").replace("NaN", "nan").replace(":", "=")

    def use(seed):
        random, path = Random(seed), folder / "chip.toml"
        if seed % 2:
            table = damaged_tree(random.choice(tables), random)
            text = "".join(f"{key} = {toml(value)}\n" for key, value in table.items())
        else:
            text = damaged_text(re.sub(" *#.*", "", random.choice(texts)), random)
        path.write_bytes(text.encode() if seed % 10 else damaged_bytes(text.encode(), random))
        chip = bitline.load_chip(path)
        assert from_description(json.loads(json.dumps(describe(chip)))) == chip
        assert np.isfinite(area_mm2(chip))

    return use


def operator_files(folder):
    def tensor(name):
        keys = {"dtype": "float16", "format": "ND", "shape": [8, 2048], "param_type": "required"}
        return keys | {"name": name, "ignore": False, "data_file": f"{name}.bin"}

    scalar = {"name": "s", "dtype": "float32", "shape": None, "data_value": 2}
    original = {"op_type": "AddCustom", "gen_data": False, "data_script": ""}
    original |= {"inputs": [tensor("x"), [tensor("a"), tensor("b")], scalar]}
    original |= {"outputs": [tensor("z")], "attrs": [{"name": "k", "dtype": "int", "value": [1]}]}
    chip = bitline.load_chip("npu-multi")

    def use(seed):
        path = folder / "op.json"
        path.write_bytes(damaged_json(json.dumps(original).encode(), Random(seed)))
        operator = read_operator(path)
        operator.arguments()
        json.dumps([operator.request(chip), operator.model_dump(mode="json")])

    return use


PARSERS = {
    "blp": programs,
    "assembly": assembly,
    "plan": plans,
    "tflite": tflite_models,
    "chip": chip_files,
    "operator": operator_files,
}
