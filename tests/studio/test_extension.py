"""The extension for VS Code."""

import json
import os
import shutil
import subprocess
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest

from bitline.hardware.isa.assemble import MNEMONICS
from bitline.studio.adapter.launch import Launch
from bitline.studio.grammar import grammar

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
EXTENSION = ROOT / "editors/vscode"
MANIFEST = json.loads((EXTENSION / "package.json").read_text("utf-8"))
GRAMMAR = MANIFEST["contributes"]["grammars"][0]["path"]


@pytest.fixture(scope="session")
def node(unavailable):
    if not (shutil.which("node") and shutil.which("npm")):
        unavailable("needs node and npm")

    def run(script, *words, **options):
        done = subprocess.run(
            ["node", HERE / script, *words], capture_output=True, text=True, **options
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def test_the_grammar_is_current():
    """To renew it: python -m bitline.studio.grammar > editors/vscode/syntaxes/THE_FILE"""
    assert json.loads((EXTENSION / GRAMMAR).read_text("utf-8")) == grammar()


def test_the_manifest_has_the_package_s_version_and_the_adapter_s_arguments():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert MANIFEST["version"] == project["version"]
    listed = MANIFEST["contributes"]["debuggers"][0]["configurationAttributes"]["launch"]
    taken = {field.alias or name for name, field in Launch.model_fields.items()}
    assert listed["properties"].keys() == taken - {"noDebug"}


def test_the_commands_start_bitline_without_a_shell(node, tmp_path):
    command = shutil.which("bitline", path=sysconfig.get_path("scripts"))
    target = tmp_path / "my $project; 'one'"
    seen = node("activate.js", EXTENSION, command, target)
    assert "error" not in seen and (target / "test.wav").exists()
    assert seen["server"] == {"command": command, "args": ["lsp"]}
    assert seen["adapter"] == {"command": command, "args": ["dap"], "cwd": str(target)}
    started = [(x["command"], x["args"][0], x["cwd"]) for x in seen["tasks"]]
    assert started == [(command, word, str(target)) for word in ("compile", "run", "report")]
    assert seen["opened"] == [str(target), str(target / "report.html")]


@pytest.mark.long
def test_the_vsix_builds_and_vs_code_s_tokenizer_takes_its_grammar(
    node, tmp_path, built, unavailable
):
    copy = tmp_path / "editors/vscode"
    shutil.copytree(EXTENSION, copy, ignore=shutil.ignore_patterns("node_modules"))
    make = ["make", "-f", ROOT / "Makefile", "extension"]
    done = subprocess.run(make, cwd=tmp_path, capture_output=True, text=True)
    if done.returncode and not (copy / "node_modules").exists():
        unavailable(f"needs npm's registry: {done.stderr}")
    assert done.returncode == 0, done.stdout + done.stderr
    with zipfile.ZipFile(tmp_path / "build/bitline.vsix") as vsix:
        vsix.extractall(tmp_path / "vsix")
    packed = tmp_path / "vsix/extension"
    needed = MANIFEST["main"], "node_modules/vscode-languageclient/node.js"
    assert all((packed / name).exists() for name in needed)
    assert not (packed / "node_modules/@vscode").exists()

    example = "  VEC dst=shared.int8(at=[2*i0]), fn='max', args=[1e-05], waits=[c3 >= 1] # LOOP c1"
    lines = [example, *MNEMONICS, *built["npu-edge"], *built["rram-mesh"]]
    env = os.environ | {"NODE_PATH": str(copy / "node_modules")}
    first, *others = node("tokenize.js", packed / GRAMMAR, input="\n".join(lines), env=env)
    wanted = {
        "VEC": "keyword.control.instruction",
        "dst": "entity.other.attribute-name",
        "shared.int8": "storage.type.view",
        "i0": "variable.parameter.index",
        "'max'": "string.quoted",
        "1e-05": "constant.numeric",
        "c3": "variable.other.counter",
        ">=": "keyword.operator",
        "# LOOP c1": "comment.line.number-sign",
    }
    assert {
        text: scope.removesuffix(".bitline") for text, scope in first if text in wanted
    } == wanted
    plain = "".join(text for line in others for text, scope in line if scope == "source.bitline")
    assert set(plain) <= set("[](), ")
