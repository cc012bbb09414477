"""The size of two large reports, and the time in which Chromium opens them, beside an empty page.

    python benchmarks/report.py [--model resnet18.onnx]

Exits with 1 if a target is missed. Run it on an idle machine.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from speed import command, resnet18, seconds, show

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from browsers import chromium, opened


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", type=Path, help="as examples/resnet18.py exports it")
    given, met = parser.parse_args().model, []
    with tempfile.TemporaryDirectory() as name, chromium() as browser:
        program, page, empty = (Path(name, x) for x in ("model.blp", "report.html", "empty.html"))
        empty.touch()
        models = {
            "rram-mesh": given or resnet18(Path(name)),
            "sram-cim": "hf:distilbert/distilgpt2",
        }
        for chip, model in models.items():
            command("compile", model, "--chip", chip, "-o", program)
            made_s = command("report", program, "-o", page)[0]
            empty_s, open_s = (
                seconds(lambda x=x: opened(browser, x)[0].close()) for x in (empty, page)
            )
            rows = [
                ("size, MB", page.stat().st_size / 1e6, "<=", 15, f"made in {made_s:.1f} s"),
                ("opens in, s", open_s, "<=", 3, f"{open_s / empty_s:.1f}x an empty page"),
            ]
            met.append(show(f"{Path(model).stem} on {chip}", rows))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
