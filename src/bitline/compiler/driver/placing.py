"""What any model's compile is wrapped in: the cores that it may take, and the wires' drop."""

from collections.abc import Callable

from bitline.compiler.analog.trial import planned_age_s
from bitline.compiler.analog.wires import with_compensation
from bitline.compiler.driver.confine import Compiled, confined
from bitline.compiler.driver.request import Request
from bitline.compiler.plan.options import CompileOptions
from bitline.hardware.chip.schema import Chip


def placed(compile_model: Callable[[Chip, CompileOptions], Compiled], request: Request) -> Compiled:
    def compile_for(chip: Chip, options: CompileOptions) -> Compiled:
        binary, debug = compile_model(chip, options)
        if chip.matrix.device.wire_ohms and options.switches.everywhere.get("compensate", True):
            binary = with_compensation(binary, planned_age_s(chip.matrix))
        return binary, debug

    if request.cores is None:
        return compile_for(request.chip, request.options)
    return confined(compile_for, request.chip, request.options, request.cores)
