"""The export's structure, checked against the binary's instructions and without pimsim-nn."""

import gzip
import json
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import product
from math import prod

import numpy as np
import pytest
from checks import assert_binary_equals_graph
from networks import Network, random_network

import bitline
from bitline.cli.main import main
from bitline.export.pimsim import write_pimsim
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.container import pack
from bitline.hardware.isa.operands import ITEM_BYTES

SMALL = {"mesh": [3, 3], "matrix.rows": 16, "matrix.cols": 8}
PIPELINED = {"single_issue": False}  # its rings go from core to core


def compiled(model, x, **keys):
    return bitline.compile(model, bitline.load_chip("pimsim-64", SMALL | keys), calib=x)


def exported(program, folder):
    write_pimsim(folder / "out.json", program._chip)
    return json.loads((folder / "out.json").read_text())


def executed(document):
    """For each core, its instructions that do work, with addresses in place of registers."""
    for core in range(document["config"]["core_cnt"]):
        registers, widths, own = {}, {}, []
        for line in document[f"core{core}"]:
            if line["op"] == "sldi":
                registers[line["rd"]] = line["imm"]
            elif line["op"] == "setbw":
                widths = {key: line[key] for key in ("ibiw", "obiw")}
            else:
                values = {key: registers[line[key]] for key in ("rd", "rs1", "rs2") if key in line}
                own.append(line | widths | values)
        assert document[f"core{core}"][-1]["op"] not in ("sldi", "setbw")
        yield own


def replay(cores):
    """With blocking sends. Each instruction, its core, and what that core knows to be done."""
    at, known = [0] * len(cores), np.zeros((len(cores), len(cores)), int)
    moved = True
    while moved:
        moved = False
        for core, lines in enumerate(cores):
            while at[core] < len(lines) and (line := lines[at[core]])["op"] != "recv":
                if line["op"] == "send":
                    other = line["core"]
                    answer = cores[other][at[other]]
                    if (answer["op"], answer.get("core")) != ("recv", core):
                        break
                    assert answer["size"] == line["size"]
                    at[other] += 1
                    known[[core, other]] = known[[core, other]].max(axis=0)
                at[core] += 1
                known[core, core], moved = at[core], True
                yield line, core, known[core]
    assert at == [len(lines) for lines in cores], "deadlock"


def rounds(program, *kinds):
    for queue in program._binary.code.queues:
        for step, counts in queue.nested():
            if isinstance(step, kinds):
                yield from ((queue.core, step, index) for index in product(*map(range, counts)))


def sizes(view, index):
    return [dim.size.at(index) for dim in view.dims]


def inside(view, index):
    """Whether each element of a view is in its buffer, and so is no padding."""
    places = np.indices(sizes(view, index))
    result = np.ones(places.shape[1:], bool)
    for axis, (start, length) in enumerate(zip(view.start, view.shape)):
        steps = (dim.step * place for dim, place in zip(view.dims, places) if dim.axis == axis)
        at = start.at(index) + sum(steps)
        result &= (at >= 0) & (at < length)
    return result


def assert_all_work_is_there(program, document):
    cores, groups = list(executed(document)), document["config"]["array_group_map"]
    lines = [(core, line) for core, own in enumerate(cores) for line in own]
    passes, moved, elements = Counter(), Counter(), Counter()
    for core, step, index in rounds(program, isa.Matmul):
        points = sizes(step.x, index)[: len(step.x.dims) - step.groups - step.depth]
        passes[core] += prod(points) * len(step.rects)
    for core, line in lines:
        if line["op"] == "mvmul":
            assert (line["ibiw"], line["obiw"], line["mbiw"]) == (8, 32, 8)
            passes[core] -= groups[f"core{core}"][line["group"]]
    assert not any(passes.values())

    for _, step, index in rounds(program, isa.Copy):
        written, item = inside(step.dst, index), ITEM_BYTES[step.dst.dtype]
        far = step.src.scope == "global", step.dst.scope == "global"
        moved["ld"] += far[0] * item * (written & inside(step.src, index)).sum()
        moved["st"] += far[1] * item * written.sum()
        moved["send"] += (not any(far) and step.src.core != step.dst.core) * item * written.sum()
    for _, step, index in rounds(program, isa.Write, isa.Read):
        view, op = (step.dst, "ld") if isinstance(step, isa.Write) else (step.src, "st")
        moved[op] += (view.scope != "global") * prod(sizes(view, index)) * ITEM_BYTES[view.dtype]
    found = {op: sum(line["size"] for _, line in lines if line["op"] == op) for op in moved}
    messages = sum(line["op"] == "send" and line["size"] == 1 for _, line in lines)
    assert found["ld"] == moved["ld"] or any(rounds(program, isa.Gather))
    assert found["st"] == moved["st"] or any(rounds(program, isa.Gather))
    assert moved["send"] <= found["send"] <= moved["send"] + messages

    for core, step, index in rounds(program, isa.Vec, isa.Lut, isa.Rescale):
        elements[core] += prod(sizes(step.dst, index)) * (5 if isinstance(step, isa.Rescale) else 1)
    for core, step, index in rounds(program, isa.Reduce):
        elements[core] += prod(sizes(step.src, index)) - prod(sizes(step.dst, index))
    for core, line in lines:
        elements[core] -= line["len"] if line["op"].startswith("v") else 0
    assert max(elements.values()) <= 0


def assert_it_finishes_with_each_load_after_its_store(program, document):
    """Two uses of a global byte, one of them a store, must be ordered by transfers between them."""
    stored, loaded = {}, defaultdict(dict)
    # The host's tensors have no global address of their own when they go straight to a core.
    hosts = [step.writes or step.src for _, step, _ in rounds(program, isa.Write, isa.Read)]
    placed = all(view.scope == "global" for view in hosts)
    for line, core, known in replay(list(executed(document))):
        if placed and line["op"] in ("ld", "st"):
            first = line["rs1" if line["op"] == "ld" else "rd"]
            for address in range(first, first + line["size"]):
                earlier = [stored[address]] if address in stored else []
                if line["op"] == "st":
                    earlier += loaded.pop(address, {}).items()
                    stored[address] = core, known[core]
                else:
                    loaded[address][core] = known[core]
                assert all(known[other] >= place for other, place in earlier)


def assert_within_capacity(program, document):
    chip = program._binary.chip
    assert max(map(sum, document["config"]["array_group_map"].values())) <= chip.matrix.arrays
    for line in (line for own in executed(document) for line in own):
        address = line["rs1"] if line["op"] == "st" else line["rd"]
        size = line.get("size") or line.get("len", 1) * line["obiw"] // 8
        assert 0 <= address <= chip.memory.shared.size + chip.memory["register"].size - size


def assert_sound(program, folder):
    document = exported(program, folder)
    assert_all_work_is_there(program, document)
    assert_it_finishes_with_each_load_after_its_store(program, document)
    assert_within_capacity(program, document)
    return document


@pytest.fixture(scope="module")
def program(cnn):
    return compiled(*cnn)


def test_layers_spread_over_the_cores_and_stay_exact(program, cnn):
    assert_binary_equals_graph(program, cnn[1])
    stages = [stage for group in program._debug.plan.groups for stage in group if stage.rects]
    assert len({stage.core for stage in stages}) == 9
    assert any(stage.next is not None for stage in stages)
    assert program.profile().cycles < compiled(*cnn, mesh=[2, 1]).profile().cycles / 3


def test_a_network_is_translated_in_full(program, tmp_path):
    ops = {line["op"] for own in executed(assert_sound(program, tmp_path)) for line in own}
    assert ops >= {"mvmul", "lmv", "lldi", "ld", "st", "send", "recv", "vvadd", "vvmul", "vvsra"}


def test_so_is_a_pipeline(cnn, tmp_path):
    assert_sound(compiled(*cnn, **PIPELINED), tmp_path)


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize("seed", range(8))
def test_random_networks_are_exact_and_translated_in_full(seed, tmp_path):
    model, x = random_network(seed)
    program = compiled(model, x, **{"matrix.arrays": 512} | PIPELINED if seed % 4 == 3 else {})
    assert_binary_equals_graph(program, x, orders=["random"])
    assert_sound(program, tmp_path)


def test_a_pass_reads_the_window_that_was_gathered_for_it(program, tmp_path):
    gathered = 0
    for lines in executed(exported(program, tmp_path)):
        last_writer = {}
        for line in lines:
            if line["op"] == "mvmul":
                gathered += last_writer[line["rs1"]] == "lmv"
            elif line["op"] in ("ld", "lldi", "lmv"):
                span = range(line["rd"], line["rd"] + line["size"])
                last_writer |= dict.fromkeys(span, line["op"])
    assert gathered > 100


def test_the_command_writes_the_same_bytes_plain_or_zipped(program, tmp_path):
    program.save(tmp_path / "p.blp")
    for name in "a.json", "a.json.gz":
        arguments = "export", tmp_path / "p.blp", "--to", "pimsim", "-o", tmp_path / name
        with pytest.raises(SystemExit) as exit:
            main([str(each) for each in arguments])
        assert exit.value.code == 0
    plain, zipped = ((tmp_path / name).read_bytes() for name in ("a.json", "a.json.gz"))
    assert gzip.decompress(zipped) == plain


def refusal(program, folder):
    with pytest.raises(bitline.BitlineError) as error:
        exported(program, folder)
    assert list(folder.iterdir()) == []
    return str(error.value)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"matrix.kind": "systolic"}, "is systolic"),
        ({"chips": 2}, "2 chips"),
        ({"matrix.rows_at_once": 4}, "reads all rows at once"),
        ({"matrix.arrays": 2, "matrix.write_cycles": 1}, "rewrites its arrays"),
    ],
)
def test_what_pimsim_lacks_is_refused(keys, reason, cnn, tmp_path):
    assert reason in refusal(compiled(*cnn, **PIPELINED | keys), tmp_path)


def test_host_segments_are_refused(tmp_path):
    net = Network((1, 4, 3, 3))
    model = net.model(net.op("Det", [net.conv(net.input, 4)], (1, 4)))
    assert "run on the host" in refusal(compiled(model, net.samples(2)), tmp_path)


def test_a_program_without_room_to_gather_is_refused(cnn, tmp_path):
    tight = compiled(*cnn, **{"memory.shared.size": 256, "memory.register.size": 128})
    assert "room to gather" in refusal(tight, tmp_path)


def test_layers_that_fit_only_by_sharing_arrays_are_refused(tmp_path):
    net = Network((1, 4))
    model = net.model(net.dense(net.dense(net.input, 4), 4))
    packed = compiled(model, net.samples(2), **{"mesh": [1, 1], "matrix.arrays": 1})
    assert "share arrays" in refusal(packed, tmp_path)


def test_a_faulty_program_is_refused(program, tmp_path):
    code = program._binary.code
    hasty = [replace(q, body=tuple(replace(s, waits=()) for s in q.body)) for q in code.queues]
    binary = replace(program._binary, code=replace(code, queues=tuple(hasty)))
    message = refusal(bitline.Program(pack(binary, [])), tmp_path)
    assert "race" in message or "unwritten" in message
