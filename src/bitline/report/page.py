"""The report on one program: a single HTML file that needs no network."""

from functools import partial
from typing import TYPE_CHECKING

from bitline._base.progress import report
from bitline.explore.buffers import layer_name
from bitline.explore.explain import loss_heading, loss_text
from bitline.explore.html import render
from bitline.report import views
from bitline.report.accuracy import Accuracy
from bitline.report.facts import facts_of
from bitline.report.layers import WAITING, assembly, layer_facts
from bitline.report.limits import Limit, limits
from bitline.report.timeline import timeline
from bitline.runtime.caveats import caveats
from bitline.sim.analog import Conditions

if TYPE_CHECKING:
    from bitline._program import Program


def report_page(
    program: "Program", title: str, accuracy: Accuracy | None
) -> tuple[str, list[Limit]]:
    """Return the report as HTML, and the limits that it names."""
    binary, chip, info = program._binary, program._chip, program._debug.optional_facts
    profile = program.profile()
    name = partial(layer_name, program._debug)
    main_limits = limits(
        chip, profile, accuracy.analog_cost if accuracy else "", bool(info.addresses)
    )
    report("Drawing the report")
    matrix = binary.chip.matrix
    uses = [("cores", profile.cores_used, binary.chip.cores, False)]
    if matrix.holds_weights:
        uses.append(("arrays", profile.arrays_used, binary.chip.cores * matrix.arrays, False))
    uses += [(s, size, binary.chip.memory[s].size, True) for s, size in profile.peak_bytes.items()]
    cores = views.floor_plan(chip, name)
    layers = dict(zip(chip.timing.layers, profile.layers))
    busy = [tag for tag, layer in layers.items() if layer.limited_by != WAITING]
    page = render(
        "bitline.report",
        "report.html",
        title=title,
        binary=binary,
        chip=binary.chip,
        info=info,
        facts=facts_of(program),
        profile=profile,
        tags=list(layers),
        layers=layer_facts(chip, name, layers, cores),
        tag_of={name(tag): tag for tag in layers},
        slowest=max(busy, key=lambda tag: layers[tag].cycles, default=None),
        hungriest=max(layers, key=lambda tag: layers[tag].energy_uj, default=None),
        accuracy=accuracy,
        loss_heading=loss_heading,
        loss_text=loss_text,
        caveats=list(caveats(binary, None, False, Conditions())),
        limits=main_limits,
        uses=uses,
        cores=cores,
        chips=sorted({core // binary.chip.cores_per_chip for core in cores}),
        timeline=timeline(chip),
        memory=list(views.memory_charts(chip)),
        roofline=views.roofline(chip, name),
        assembly=assembly(binary.code, info.layer_names),
    )
    return page, main_limits
