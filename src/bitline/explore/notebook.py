"""Programs and profiles in Jupyter."""

from bitline.compiler.debug import Debug
from bitline.explore.host_work import host_ops, macs_on_host
from bitline.explore.html import render
from bitline.explore.profile import Profile
from bitline.hardware.isa.binary import Binary
from bitline.hardware.isa.validate import peak_bytes
from bitline.hardware.isa.workload import macs_on_chip


def program_html(binary: Binary, debug: Debug) -> str:
    return render(
        "bitline.explore",
        "program.html",
        binary=binary,
        macs_on_chip=macs_on_chip(binary),
        macs_on_host=macs_on_host(binary),
        host_ops=host_ops(binary, debug),
        peaks=peak_bytes(binary),
    )


def profile_html(profile: Profile) -> str:
    return render("bitline.explore", "profile.html", profile=profile)
