"""The macro tools' speeds, each beside its limit.

    python benchmarks/macro.py [--model resnet8.onnx --data calib.npz [--layer NAME]]

With a model, one of its layers is also replayed through `sram-cim`'s Verilog. Exits with 1 if a
check fails or a limit is missed. A small macro goes first, untimed, to compile the kernels.
"""

import argparse
import sys
import tempfile

from speed import command

PRESETS = "rram-mesh", "pcm-64", "flash-tiny", "sram-cim"
ASSEMBLY_S, BUILD_AND_VERIFY_S, CHARACTERIZE_S = 5, 120, 30


def square(side: int) -> list[str]:
    return ["--set", f"matrix.rows={side}", "--set", f"matrix.cols={side}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in "--model", "--data", "--layer":
        parser.add_argument(name)
    given, missed = parser.parse_args(), []

    def show(what: str, seconds: float, limit: int) -> None:
        missed.append(seconds > limit)
        print(f"{what:44}{seconds:6.1f} s, limit {limit} s{'  MISSED' * missed[-1]}", flush=True)

    with tempfile.TemporaryDirectory() as folder:

        def build(chip: str, *more: str) -> float:
            return command("macro", "build", "--chip", chip, "-o", folder, *more)[0]

        def verify(*more: str) -> float:
            return command("macro", "verify", folder, *more)[0]

        build("rram-mesh", *square(8))
        verify()
        for chip in PRESETS:
            show(f"build {chip} at 1024x1024", build(chip, *square(1024)), ASSEMBLY_S)
            show(f"build and verify {chip}", build(chip) + verify(), BUILD_AND_VERIFY_S)
            seconds = command("macro", "characterize", folder, "-o", f"{folder}/chip.toml")[0]
            show(f"characterize {chip}", seconds, CHARACTERIZE_S)
        if given.model:
            program = f"{folder}/model.blp"
            command(
                "compile", given.model, "--chip", "sram-cim", "--calib", given.data, "-o", program
            )
            layer = ["--layer", given.layer] if given.layer else []
            seconds = verify("--program", program, "--input", given.data, *layer)
            show("verify sram-cim, replaying a layer", seconds, BUILD_AND_VERIFY_S)
    sys.exit(any(missed))


if __name__ == "__main__":
    main()
