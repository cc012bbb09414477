"""Programs and profiles in Jupyter."""

from bitline.compiler.debug import Facts
from bitline.explore.profile import Profile
from bitline.hardware.isa.binary import Binary
from bitline.hardware.isa.validate import peak_bytes
from bitline.report.html import render


def program_html(binary: Binary, facts: Facts) -> str:
    return render("program.html", binary=binary, facts=facts, peaks=peak_bytes(binary))


def profile_html(profile: Profile) -> str:
    return render("profile.html", profile=profile)
