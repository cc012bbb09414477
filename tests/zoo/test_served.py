"""Folders of programs: building one, and taking programs from a disk or a server on loopback."""

import json
import os
import shutil
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import bitline
from bitline.compiler.frontend.zoo.recipes import all_recipes
from bitline.hardware.isa.container import pack, parse
from bitline.zoo import building, index
from bitline.zoo.fetching import entries_at, fetched
from bitline.zoo.figures import PRESETS

EDGE = bitline.load_chip("npu-edge")


def build(folder, models, chips):
    recipes = [all_recipes()[name] for name in models]
    return [
        x.status for x in building.build(Path(folder), recipes, [*map(bitline.load_chip, chips)])
    ]


@pytest.fixture
def shelf(library, tmp_path_factory):
    """A fresh copy of a folder that is built once."""
    built = tmp_path_factory.getbasetemp() / "shelf"
    if not built.exists():
        assert build(built, ["colours", "twin"], ["npu-edge", "sram-cim"]) == ["built"] * 4
    return Path(shutil.copytree(built, "shelf"))


def entry_of(shelf, model="colours", chip="npu-edge"):
    return next(x for x in entries_at(str(shelf)) if (x.model, x.chip) == (model, chip))


class Handler(SimpleHTTPRequestHandler):
    """This serves a folder, and does to each program what its server's `fault` says."""

    def do_GET(self):
        fault = self.server.fault
        if not (fault and self.path.endswith(".blp")):
            return super().do_GET()
        data = Path(self.translate_path(self.path)).read_bytes()
        self.send_response(200)
        if fault == "cut":
            self.send_header("Content-Length", str(len(data)))
        elif fault == "cut chunk":
            self.send_header("Transfer-Encoding", "chunked")
            data = b"%x\r\n" % len(data) + data
        self.end_headers()
        self.wfile.write(data * 2 if fault == "too long" else data[: len(data) // 2])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(shelf, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=os.getcwd())) as made:
        made.fault, made.url = None, f"http://127.0.0.1:{made.server_port}/shelf"
        threading.Thread(target=made.serve_forever, args=(0.01,), daemon=True).start()
        yield made
        made.shutdown()


def test_a_program_comes_with_no_compiling(shelf, server, monkeypatch):
    monkeypatch.setattr(bitline, "compile", None)
    stored = (shelf / entry_of(shelf).file).read_bytes()
    for source in (
        "shelf",
        "shelf/index.json",
        server.url,
        f"{server.url}/",
        f"{server.url}/index.json",
    ):
        assert fetched(source, "colours", EDGE)._data == stored


def test_a_changed_byte_of_a_program_is_refused(shelf, server):
    path = shelf / entry_of(shelf).file
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    for source in "shelf", server.url:
        with pytest.raises(bitline.BitlineError, match="has been changed"):
            fetched(source, "colours", EDGE)


def test_any_changed_byte_of_the_index_is_refused(shelf):
    data = (shelf / index.NAME).read_bytes()
    assert len(index.read_index(data, "it")) == 4
    for place, byte in enumerate(data):
        for other in byte ^ 1, ord("\t"):
            with pytest.raises(bitline.BitlineError):
                index.read_index(data[:place] + bytes([other]) + data[place + 1 :], "it")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("cut", "was cut short"),
        ("cut with no length", "is cut short"),
        ("cut chunk", "cannot download"),
        ("too long", "has more than"),
    ],
)
def test_a_broken_download_is_refused(server, fault, message):
    server.fault = fault
    with pytest.raises(bitline.BitlineError, match=message):
        fetched(server.url, "colours", EDGE)


@pytest.mark.parametrize(
    "name", ["../p.blp", "{here}/p.blp", "..\\p.blp", "{url}/p.blp", "p.blp\n"]
)
def test_an_index_cannot_point_out_of_its_folder(shelf, server, name):
    entry = entry_of(shelf)
    shutil.copy(shelf / entry.file, "p.blp")
    hostile = replace(entry, file=name.format(here=os.getcwd(), url=server.url), bitline="old")
    (shelf / index.NAME).write_bytes(index.index_bytes([hostile]))
    with pytest.raises(bitline.BitlineError, match="plain file name"):
        fetched(server.url, "colours", EDGE)
    with pytest.raises(bitline.BitlineError, match="plain file name"):
        build(shelf, ["colours"], ["npu-edge"])  # which removes the files that it supersedes
    assert Path("p.blp").exists()


@pytest.mark.parametrize(
    ("model", "chip", "message"),
    [("colours", "sram-cim", "is for another chip"), ("twin", "npu-edge", "not the library's")],
)
def test_a_program_that_the_index_misnames_is_refused(shelf, model, chip, message):
    other = entry_of(shelf, model, chip)
    lie = replace(
        entry_of(shelf), file=other.file, size_bytes=other.size_bytes, sha256=other.sha256
    )
    (shelf / index.NAME).write_bytes(index.index_bytes([lie]))
    with pytest.raises(bitline.BitlineError, match=message):
        fetched("shelf", "colours", EDGE)


def test_what_a_folder_lacks_is_explained(server):
    cases = [
        (server.url, "colours", bitline.load_chip("npu-multi"), "npu-edge, sram-cim, and not for"),
        (server.url, "colours", bitline.load_chip(EDGE, {"matrix.rows": 16}), "its keys differ"),
        (server.url, "color", EDGE, "did you mean 'colours'"),
        (f"{server.url}/none", "colours", EDGE, "404"),
        ("none", "colours", EDGE, "there is no folder"),
        (Path("shelf").resolve().as_uri(), "colours", EDGE, "http or https"),
    ]
    for source, model, chip, message in cases:
        with pytest.raises(bitline.BitlineError, match=message):
            fetched(source, model, chip)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_chip_is_the_same_once_it_is_stored(programs, preset):
    chip = bitline.load_chip(preset)
    stored = parse(pack(replace(programs["npu-edge"]._binary, chip=chip), []))[0].chip
    assert index.chip_digest(stored) == index.chip_digest(chip)


def test_a_build_goes_on_and_mends(shelf):
    (shelf / entry_of(shelf, "twin").file).write_bytes(b"cut")
    statuses = build(shelf, ["colours", "twin"], ["npu-edge"])
    assert statuses == ["kept", "built"]
    assert fetched("shelf", "twin", EDGE).labels == ("red", "green", "blue")
    assert sorted(os.listdir(shelf)) == sorted([index.NAME, *(x.file for x in entries_at("shelf"))])
    assert len(entries_at("shelf")) == 4


def test_a_build_keeps_an_index_that_is_not_its_own(library):
    Path(index.NAME).write_text(text := json.dumps({"pages": []}))
    with pytest.raises(bitline.BitlineError, match="is not from `bitline models build`"):
        build(".", ["colours"], ["npu-edge"])
    assert Path(index.NAME).read_text() == text


def test_a_model_that_does_not_fit_is_left_out(library):
    assert build("out", ["gpt2"], ["npu-micro"]) == ["does not fit"]
    assert os.listdir("out") == []


def test_the_commands_build_and_get(command, server):
    built = command("models build -o shelf --model colours --chip npu-edge --chip npu-multi --json")
    assert [x["status"] for x in built["programs"]] == ["kept", "built"]
    command(f"models get colours --chip npu-multi --from {server.url}")
    assert command("run colours.blp --input photos/blue.jpg --json")["labels"][0]["label"] == "blue"


def test_a_cut_download_leaves_nothing_half_written(command, server):
    server.fault = "cut"
    Path("old.blp").write_bytes(b"old")
    before = sorted(os.listdir())
    for output in "old.blp", "new.blp":
        line = f"models get colours --chip npu-edge --from {server.url} -o {output}"
        assert "cut short" in command(line, 2)
    assert sorted(os.listdir()) == before and Path("old.blp").read_bytes() == b"old"
