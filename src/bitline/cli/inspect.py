"""`bitline inspect`: print a program's integer graph, its Plan or its assembly."""

from enum import StrEnum
from typing import Annotated

import typer

import bitline
from bitline.cli import options, terminal
from bitline.compiler.graph.text import graph_text
from bitline.hardware.isa.disassemble import disassemble


class PrintedStage(StrEnum):
    graph = "graph"
    plan = "plan"
    asm = "asm"


def command(
    program: options.ProgramFile,
    stage: Annotated[PrintedStage, typer.Option(help="What to print.")] = PrintedStage.graph,
) -> None:
    loaded = bitline.load(program)
    if stage != PrintedStage.asm and (loaded._binary.language or loaded._debug.info.kernel):
        print(loaded._debug.text("plan" if stage == PrintedStage.plan else "graph"), end="")
    elif stage == PrintedStage.graph:
        print(graph_text(loaded._debug.graph), end="")
    elif stage == PrintedStage.plan:
        print(loaded._debug.plan, end="")
    else:
        text = disassemble(loaded._binary.code, loaded._debug.optional_facts.layer_names)
        print(terminal.assembly(text), end="")
