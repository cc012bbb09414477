"""The JSON files in a language model's folder."""

import json
from pathlib import Path
from typing import Any

from bitline._base.files import read_text
from bitline.errors import BitlineError

MAX_FILE_BYTES = 1 << 28


def read_table(path: Path) -> dict[str, Any]:
    try:
        table = json.loads(read_text(path, MAX_FILE_BYTES))
    except (ValueError, RecursionError) as error:
        raise BitlineError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(table, dict):
        raise BitlineError(f"{path} must hold a JSON object")
    return table


def optional_table(path: Path) -> dict[str, Any]:
    return read_table(path) if path.is_file() else {}
