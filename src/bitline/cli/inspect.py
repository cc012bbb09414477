"""`bitline inspect`: print a program's integer graph, its Plan or its assembly."""

from enum import StrEnum
from typing import Annotated

import typer

import bitline
from bitline.cli import options, terminal
from bitline.compiler.graph.text import graph_text
from bitline.errors import BitlineError
from bitline.hardware.isa.disassemble import disassemble


class PrintedStage(StrEnum):
    graph = "graph"
    plan = "plan"
    asm = "asm"


def command(
    program: options.ProgramFile,
    stage: Annotated[
        PrintedStage | None,
        typer.Option(help="What to print. By default the graph, and with --layer the assembly."),
    ] = None,
    layer: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Print only this layer's assembly, queue by queue."),
    ] = None,
) -> None:
    stage = stage or (PrintedStage.graph if layer is None else PrintedStage.asm)
    if layer is not None and stage != PrintedStage.asm:
        raise BitlineError("--layer is for --stage asm")
    loaded = bitline.load(program)
    if stage != PrintedStage.asm and (loaded._binary.language or loaded._debug.info.kernel):
        print(loaded._debug.text("plan" if stage == PrintedStage.plan else "graph"), end="")
    elif stage == PrintedStage.graph:
        print(graph_text(loaded._debug.graph), end="")
    elif stage == PrintedStage.plan:
        print(loaded._debug.plan, end="")
    elif layer is not None:
        from bitline.explore.layer_lines import layer_assembly  # which imports the virtual chip

        print(terminal.assembly(layer_assembly(loaded._binary.code, loaded._debug, layer)), end="")
    else:
        text = disassemble(loaded._binary.code, loaded._debug.optional_facts.layer_names)
        print(terminal.assembly(text), end="")
