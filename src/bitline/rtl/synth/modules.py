"""The modules of generated Verilog. Those that are alike need synthesizing only once."""

import re

_MODULE = re.compile(r"^module \\?([\w.]+)(.*?)^endmodule\n", re.MULTILINE | re.DOTALL)
_SERIAL_NUMBER = re.compile(r"dump_module\$\d+")  # of a register that only simulators need


def merged(verilog: str) -> tuple[str, list[str]]:
    """Return Verilog in which no two modules are alike, and those that now stand for others."""
    first_with_body: dict[str, str] = {}
    repeated = []
    for module in _MODULE.finditer(verilog):
        name, body = module.groups()
        first = first_with_body.setdefault(_SERIAL_NUMBER.sub("", body), name)
        if first != name:
            verilog = verilog.replace(module[0], "").replace(f"\\{name} ", f"\\{first} ")
            repeated.append(first)
    return verilog, list(dict.fromkeys(repeated))
