"""The manual's tables come from the code. Run this file to rewrite them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import bitline
from bitline.debugger.commands import HELP
from bitline.hardware.chip.complete import IMPLIED, defaults
from bitline.hardware.chip.keys import documented_keys
from bitline.hardware.isa.assemble import assemble
from bitline.hardware.isa.binary import Binary, Port
from bitline.hardware.isa.codec import typed_fields
from bitline.hardware.isa.container import pack
from bitline.hardware.isa.instructions import OPCODES, Instruction, mnemonic
from bitline.hardware.laws.derive import LAWS

ROOT = Path(__file__).resolve().parents[1]


def keys():
    yield "Key", "Default", "Meaning"
    for key, meaning in documented_keys().items():
        usual = f"`{json.dumps(defaults()[key])}`" if key in defaults() else IMPLIED.get(key, "")
        yield f"`{key}`", "derived" if key in LAWS else usual, meaning


def instructions():
    yield "Instruction", "Engines", "Fields", "Meaning"
    for kind in OPCODES.values():
        shared = typed_fields(Instruction)
        names = [field[0] for field in typed_fields(kind) if field not in shared]
        yield (
            mnemonic(kind),
            ", ".join(kind.engines),
            ", ".join(names),
            " ".join(kind.__doc__.split()),
        )


def commands():
    yield "Command", "Does"
    for usage, meaning in HELP.items():
        yield f"`{usage}`".replace("|", r"\|"), meaning


TABLES = {"chips.md": keys, "debugger.md": commands, "isa.md": instructions}


def current(page):
    heading, *rows = (f"| {' | '.join(row)} |\n" for row in TABLES[page]())
    table = "".join([heading, "|---" * (heading.count("|") - 1) + "|\n", *rows])
    start = f"<!-- {TABLES[page].__name__} -->\n"
    before, _, rest = (ROOT / "docs" / page).read_text("utf-8").partition(start)
    return before + start + table + rest[rest.index("<!-- end -->") :]


@pytest.mark.parametrize("page", TABLES)
def test_a_table_is_current(page):
    assert (ROOT / "docs" / page).read_text("utf-8") == current(page)


def test_the_example_assembly_doubles():
    text = re.search(r"```\n(COUNTER.*?)```", (ROOT / "docs/isa.md").read_text("utf-8"), re.S)[1]
    ports = (Port("x", (4,), "int32", 0),), (Port("y", (4,), "int32", 1),)
    program = bitline.Program(
        pack(Binary(bitline.load_chip("npu-edge"), assemble(text), *ports), [])
    )
    assert program.run(np.arange(4))["y"].tolist() == [0, 2, 4, 6]


def test_links_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [
        page.parent / target
        for page in pages
        for target in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text("utf-8"))
    ]
    assert links and [link for link in links if not link.exists()] == []


def test_the_architecture_names_files_that_exist():
    text = (ROOT / "docs/architecture.md").read_text("utf-8")
    paths = set(re.findall(r"`(?!src/)(\w+/[\w/.]*|\w+\.py)`", text))
    assert paths and [path for path in paths if not (ROOT / "src/bitline" / path).exists()] == []


if __name__ == "__main__":
    for page in TABLES:
        (ROOT / "docs" / page).write_text(current(page), "utf-8")
