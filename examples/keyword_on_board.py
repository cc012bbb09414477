"""Take a spoken keyword through firmware on the board's RISC-V host, and print the word.

    python examples/keyword_on_board.py kws_ref_model.tflite tst_000000_Stop_7.bin

The model is MLPerf Tiny's int8 DS-CNN, and the clip is one of that benchmark's: a second of speech
as 49 frames of 10 int8 features. docs/board.md says where to get both, and which tools this needs.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

WORDS = (
    "down", "go", "left", "no", "off", "on", "right", "stop", "up", "yes", "silence", "unknown",
)  # fmt: skip
FRAMES, FEATURES = 49, 10


def bitline(*words: object) -> dict:
    """Run a command, and return its report. If it fails, it has said why."""
    command = [sys.executable, "-m", "bitline", *map(str, words), "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(done.returncode)
    return json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("clip", type=Path)
    given = parser.parse_args()
    if not given.clip.is_file() or given.clip.stat().st_size != FRAMES * FEATURES:
        parser.error(f"{given.clip} is no clip, which is a file of {FRAMES * FEATURES} bytes")

    with tempfile.TemporaryDirectory() as folder:
        program, clip, scores = (Path(folder, x) for x in ("kws.blp", "clip.npy", "scores.npz"))
        np.save(clip, np.fromfile(given.clip, np.int8).reshape(1, FRAMES, FEATURES, 1))
        bitline("compile", given.model, "--chip", "npu-micro", "-o", program)
        report = bitline("run", program, "--input", clip, "--on", "board", "-o", scores)
        (output,) = np.load(scores).values()

    print(f"The UART says: {report['uart'][0]}")
    print(f"The core took {report['cycles']:,} cycles, and the host {report['host_cycles']:,}.")
    print(f"The word is: {WORDS[output.argmax()]}")


if __name__ == "__main__":
    main()
