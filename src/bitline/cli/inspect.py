from enum import StrEnum
from typing import Annotated

import typer

import bitline
from bitline.cli import options, terminal
from bitline.compiler.graph.text import graph_text
from bitline.hardware.isa.disassemble import disassemble


class Stage(StrEnum):
    graph = "graph"
    plan = "plan"
    asm = "asm"


def command(
    program: options.ProgramFile,
    stage: Annotated[Stage, typer.Option(help="What to print.")] = Stage.graph,
) -> None:
    loaded = bitline.load(program)
    if stage != Stage.asm and (loaded._binary.language or loaded._debug.info.kernel):
        print(loaded._debug.text("plan" if stage == Stage.plan else "graph"), end="")
    elif stage == Stage.graph:
        print(graph_text(loaded._debug.graph), end="")
    elif stage == Stage.plan:
        print(loaded._debug.plan, end="")
    else:
        text = disassemble(loaded._binary.code, loaded._debug.optional_facts.layer_names)
        print(terminal.assembly(text), end="")
