"""The size of two large reports, and the time in which Chromium opens them, beside an empty page.

    python benchmarks/report.py [--model resnet18.onnx] [--program FILE.blp ...]

Exits with 1 if a target is missed. Run it on an idle machine. On a busy one, only the processor's
time means much.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from speed import REPEATS, command, resnet18, show

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from browsers import chromium, drawn


def opening_seconds(browser, path: Path) -> tuple[float, float]:
    """The best of a few times until a page is drawn in an open tab: by the clock, and its work."""
    times = []
    for _ in range(REPEATS):
        page = browser.new_page(viewport={"width": 1200, "height": 900})
        devtools = page.context.new_cdp_session(page)
        devtools.send("Performance.enable")
        start = time.perf_counter()
        page.goto(path.as_uri())
        drawn(page)
        wall_s = time.perf_counter() - start
        metrics = {
            x["name"]: x["value"] for x in devtools.send("Performance.getMetrics")["metrics"]
        }
        times.append((wall_s, metrics["ProcessTime"]))
        page.close()
    walls_s, works_s = zip(*times)
    return min(walls_s), min(works_s)


def compiled(model: Path | None, folder: Path) -> Iterator[Path]:
    models = {"rram-mesh": model or resnet18(folder), "sram-cim": "hf:distilbert/distilgpt2"}
    for chip, source in models.items():
        program = folder / f"{Path(source).stem} on {chip}.blp"
        command("compile", source, "--chip", chip, "-o", program)
        yield program


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", type=Path, help="as examples/resnet18.py exports it")
    parser.add_argument("--program", type=Path, nargs="+", help="measure these, and compile none")
    given, met = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as name, chromium() as browser:
        page, empty = Path(name, "report.html"), Path(name, "empty.html")
        empty.touch()
        for program in given.program or compiled(given.model, Path(name)):
            made_s = command("report", program, "-o", page)[0]
            (empty_s, idle_s), (open_s, work_s) = (
                opening_seconds(browser, x) for x in (empty, page)
            )
            rows = [
                ("size, MB", page.stat().st_size / 1e6, "<=", 5, f"made in {made_s:.1f} s"),
                ("opens in, s", open_s, "<=", 1, f"{open_s / empty_s:.1f}x an empty page"),
                ("processor, s", work_s, "<=", 1, f"{work_s / idle_s:.1f}x an empty page"),
            ]
            met.append(show(program.stem, rows))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
