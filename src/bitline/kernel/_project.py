"""A new operator's folder, from the templates."""

import os
from pathlib import Path

from bitline._base.arguments import one_of
from bitline.errors import BitlineError
from bitline.kernel._tiling.functions import DATA
from bitline.kernel._tiling.operator import as_operator
from bitline.kernel._tiling.results import make_folder, write

LANGUAGES = "python", "c++"


def create(folder: Path, lang: str = "python") -> list[Path]:
    """Write a new operator that is named like the folder, and return its files.

    `lang` is the language of its kernel.
    """
    one_of("language", lang, LANGUAGES)
    as_operator({"op_type": folder.name, "inputs": [], "outputs": [None]}, folder)
    if os.path.lexists(folder) and not (folder.is_dir() and not any(folder.iterdir())):
        raise BitlineError(f"{folder} already exists: choose another name, or remove it")
    make_folder(folder)
    templates = [*(DATA / "op").glob("*.in"), *(DATA / "op" / lang).glob("*.in")]
    files = dict(sorted((folder / x.stem, x) for x in templates))
    for path, template in files.items():
        write(path, template.read_bytes().replace(b"@NAME@", folder.name.encode()))
    return list(files)
