"""Mappers and device models from packages outside Bitline, as docs/extending.md describes them."""

import csv
import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from networks import random_network

import bitline
from bitline import plugins
from bitline._base.version import exact_version
from bitline.cli.main import main
from bitline.compiler.mappers import STRATEGIES
from bitline.hardware.analog.models import MODELS
from bitline.hardware.chip.load import json_schema
from bitline.plugins import Cut, DeviceKeys, DeviceModel, LayerPlacement, Mapper, Placement

GUIDE = (Path(__file__).parents[1] / "docs/extending.md").read_text("utf-8")
SMALL_ARRAYS = {"matrix.rows": 32, "matrix.cols": 64}


def guide_block(text):
    return next(x for x in re.findall(r"^```\w*\n(.*?)^```", GUIDE, re.S | re.M) if text in x)


def forget_plugins():
    STRATEGIES._found.clear()
    MODELS._found.clear()
    exact_version.cache_clear()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    forget_plugins()
    yield
    forget_plugins()


@pytest.fixture
def shell(capsys):
    def run(line):
        with pytest.raises(SystemExit) as exit:
            main(shlex.split(line)[1:])
        return exit.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def guide(shell, monkeypatch):
    """Make the guide's two packages and its chip file. Each is installed by its metadata alone."""
    for kind, name in ("mapper", "spare-cores"), ("device", "leaky"):
        shell(f"bitline new {kind} {name}")
        (source,) = Path(name).glob("src/*/__init__.py")
        source.write_text(guide_block(f"class My{kind.title()}"))
        project = tomllib.loads(Path(name, "pyproject.toml").read_text())["project"]
        ((group, entries),) = project["entry-points"].items()
        info = Path(name, "src", f"{source.parent.name}-1.dist-info")
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {entries[name]}\n")
        monkeypatch.syspath_prepend(info.parent.resolve())
    Path("leaky.toml").write_text(guide_block('extends = "pcm-64"'))


@pytest.mark.long
def test_new_packages_install_and_pass_their_tests(shell):
    for kind in "mapper", "device":
        assert shell(f"bitline new {kind} {kind}s/2-Step")[0] == 0
    folders = ["./mappers/2-Step", "./devices/2-Step"]
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check"]
    paths = [os.path.abspath("site"), str(Path(bitline.__file__).parents[1])]
    for arguments in ["pip", "install", *offline, "--target", "site"], ["pytest"]:
        done = subprocess.run(
            [sys.executable, "-m", *arguments, *folders],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
    assert "5 passed" in done.stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("mapper puma", "is built in"),
        ("device pcm", "is built in"),
        ("device 'my cell'", "cannot name a plug-in"),
        ("mapper taken", "is there already"),
    ],
)
def test_a_bad_name_writes_nothing(shell, line, message):
    Path("taken").write_text("mine")
    status, printed = shell(f"bitline new {line}")
    assert (status, os.listdir()) == (2, ["taken"]) and message in printed


def test_the_guide_prints_what_it_says(guide, shell, capsys):
    shell("bitline demo --save .")
    sessions = guide_block("--strategy spare-cores") + guide_block("--chip leaky.toml")
    sessions = re.sub(r"[\d.]+%", "...", sessions)  # another processor may move a few samples
    for session in sessions.split("$ ")[1:]:
        command, *lines = session.splitlines()
        status, printed = shell(command)
        assert status == 2 * ("error: " in session), printed
        for line in lines:
            assert re.search(".*".join(map(re.escape, line.split("..."))), printed), printed
    names = {}
    for text in "import problem_for", "Placement, complete", "import sample_cells":
        exec(guide_block(text), names)
    wanted = guide_block("node_max_pool2d ()") + guide_block("has 2 blocks") + "0.50 0.10\n"
    assert capsys.readouterr().out == wanted


@pytest.mark.long
def test_both_work_in_the_workers_of_a_sweep(guide, shell):
    shell("bitline demo --save .")
    Path("study.toml").write_text("limit = 64\n" + guide_block("[grid]").replace("10,", "1,"))
    status, printed = shell("bitline sweep study.toml -o out --workers 1")
    assert status == 0, printed
    with open("out/results.csv", encoding="utf-8-sig") as file:
        rows = {(x["strategy"], x["matrix.device.half_life_days"]): x for x in csv.DictReader(file)}
    assert rows["search", "100"]["latency_us"] != rows["spare-cores", "100"]["latency_us"]
    for strategy in "search", "spare-cores":  # after 30 half-lives, no weight is left
        assert float(rows[strategy, "1"]["top1"]) < 0.5 < float(rows[strategy, "100"]["top1"])


def test_a_program_stores_the_keys_and_says_which_plugin_it_lacks(guide, cnn, monkeypatch):
    model, x = cnn
    bitline.compile(model, "leaky.toml", calib=x, strategy="spare-cores").save("p.blp")
    program = bitline.load("p.blp")
    assert program._binary.chip.matrix.device.model_extra == {"scatter": 0.1, "half_life_days": 30}
    ideal, cycles = program.run(x, ideal=True), program.profile().cycles

    monkeypatch.setattr(sys, "path", [path for path in sys.path if os.getcwd() not in path])
    forget_plugins()
    program = bitline.load("p.blp")
    np.testing.assert_equal(program.run(x, ideal=True), ideal)
    assert program.profile().cycles == cycles
    with pytest.raises(bitline.BitlineError, match=r"device model 'leaky'.*bitline\.devices"):
        program.run(x)
    with pytest.raises(bitline.BitlineError, match=r"leaky\.toml: unknown device model 'leaky'"):
        bitline.load_chip("leaky.toml")
    with pytest.raises(bitline.BitlineError, match=r"strategy 'spare-cores'.*bitline\.mappers"):
        bitline.compile(model, "rram-mesh", strategy="spare-cores")


def test_keys_are_checked_and_go_with_their_model(guide):
    for key, value, message in (
        ("scater", 0.1, "did you mean 'matrix.device.scatter'"),
        ("scatter", "0.1", "scatter = '0.1': should be a valid number"),
        ("scatter", np.nan, "should be a finite number"),
    ):
        with pytest.raises(bitline.BitlineError, match=message):
            bitline.load_chip("leaky.toml", {f"matrix.device.{key}": value})
    with pytest.raises(bitline.BitlineError, match=r"unknown key 'matrix\.device\.scatter'"):
        bitline.load_chip("pcm-64", {"matrix.device.scatter": 0.1})
    chip = bitline.load_chip("leaky.toml")
    assert chip != bitline.load_chip(chip, {"matrix.device.scatter": 0.2})
    as_pcm = bitline.load_chip(chip, {"matrix.device.model": "pcm", "name": "pcm-64"})
    assert as_pcm == bitline.load_chip("pcm-64")
    assert "half of the conductance" in json.dumps(json_schema())


def chip_with_model(**members):
    MODELS._found["odd"] = type("Odd", (DeviceModel,), members)
    return bitline.load_chip("pcm-64", {"matrix.device.model": "odd"})


class ClashingKeys(DeviceKeys):
    read_sigma: float = 0


class RequiredKeys(DeviceKeys):
    rate: float


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"mean": lambda *_: 1 / 0}, r"failed at .*test_plugins.py, line \d+: ZeroDivisionError"),
        ({"sigma": lambda *_: np.zeros(3)}, r"shape \(3,\) from `sigma`"),
        ({"sigma": lambda *_: -0.1}, "negative deviation"),
        ({"read_sigma": lambda *_: None}, "None from `read_sigma`"),
        ({"mean": lambda *_: np.nan}, "NaN or infinity from `mean`"),
        ({"drift": lambda _, cells, age_s: cells.conductances[1:]}, "shape .* from `drift`"),
        ({"oldest_s": "1y"}, "must be a number of seconds"),
        ({"oldest_s": 60}, "up to an age of 1min"),
        ({"Keys": dict}, "must be a subclass"),
        ({"Keys": ClashingKeys}, "'read_sigma', which every model has"),
        ({"Keys": RequiredKeys}, "rate has no default"),
    ],
)
def test_a_faulty_model_is_named(members, message):
    with pytest.raises(bitline.BitlineError, match=f"device model 'odd'.*{message}"):
        plugins.sample_cells(chip_with_model(**members), 1.0, age="1d")


def test_a_cell_keeps_its_draws_as_it_ages():
    def drift(_, cells, age_s):
        return cells.conductances + age_s * (cells.normal() + cells.normal())

    chip = chip_with_model(drift=drift)
    early, late = (plugins.sample_cells(chip, 1.0, age=age_s) - 1 for age_s in (1, 2))
    np.testing.assert_allclose(late, 2 * early, atol=1e-6)
    assert early.std() == pytest.approx(2**0.5 / 255, rel=0.03)


def test_a_model_states_its_own_dependence_on_temperature():
    def at_temperature(_, cells, celsius):
        return cells.conductances * (1 - 0.002 * (celsius - 25)) + cells.normal()

    chip = chip_with_model(at_temperature=at_temperature)
    room, warm = (plugins.sample_cells(chip, 1.0, celsius=celsius) for celsius in (None, 75))
    assert (room == 1).all()
    assert (warm.mean(), warm.std()) == pytest.approx((0.9, 1 / 255), rel=0.03)
    faulty = chip_with_model(at_temperature=lambda _, cells, celsius: cells.conductances * np.nan)
    with pytest.raises(bitline.BitlineError, match="infinity from `at_temperature` at 75 °C"):
        plugins.sample_cells(faulty, 1.0, celsius=75)


def strategy_of(placements):
    members = {"placements": lambda _, problem: placements(problem)}
    STRATEGIES._found["odd"] = type("Odd", (Mapper,), members)
    return "odd"


def random_placements(problem):
    """Yield placements that use every field but `corners`, on a few cores."""
    for seed in range(8):
        random, placed, group = np.random.default_rng(seed), {}, 0
        cut = Cut(most_arrays=min(problem.arrays_per_core, 2) or None)
        cores = range(min(problem.chip.cores, 16))
        free = [list(random.permutation(problem.arrays_per_core)) for _ in cores]
        for layer in plugins.recut(problem, cut).layers:
            group += int(random.integers(2))
            copies, chosen, arrays = min(layer.most_copies, 2), [], []
            for count in layer.blocks * copies:
                chosen.append(max(random.permutation(cores), key=lambda core: len(free[core])))
                arrays.append([free[chosen[-1]].pop() for _ in range(count)])
            chosen = chosen or random.choice(cores, 2)
            placed[layer.name] = LayerPlacement(chosen, copies, group, arrays or None)
        yield Placement(placed, cut, waits_for_whole_inputs=problem.goal == "memory")


@pytest.mark.parametrize(
    ("chip", "keys", "goal"),
    [
        ("rram-mesh", SMALL_ARRAYS, "memory"),
        ("sram-cim", SMALL_ARRAYS | {"mesh": [4, 2], "contexts": 2}, "latency"),
        ("puma", {}, "latency"),
        ("pimsim-64", {}, "latency"),
        ("npu-multi", {}, "throughput"),
    ],
)
def test_any_placement_gives_the_same_outputs(chip, keys, goal):
    (model, x), chip = random_network(1), bitline.load_chip(chip, keys)
    ours, searched = (
        bitline.compile(model, chip, calib=x, goal=goal, strategy=strategy, max_error="inf")
        for strategy in (strategy_of(random_placements), "search")
    )
    np.testing.assert_equal(ours.run(x, ideal=True), searched.run(x, ideal=True))
    assert ours.profile().cycles != searched.profile().cycles


def test_layers_can_share_an_array(cnn, programs):
    def stacked(problem):
        placed, row = {}, 0
        for layer in (layer for layer in problem.layers if layer.blocks):
            (((rows, _),),) = layer.shapes
            placed[layer.name] = LayerPlacement([5], arrays=[[3]], corners=[[(row, 0)]])
            row += rows
        yield Placement(placed)

    model, x = cnn
    chip = bitline.load_chip("sram-cim", {"matrix.rows": 512})
    program = bitline.compile(model, chip, calib=x, strategy=strategy_of(stacked))
    assert list(program._binary.images) == [(5, 3)]
    np.testing.assert_equal(program.run(x), programs["rram-mesh"].run(x, ideal=True))


@pytest.mark.parametrize("chip", ["npu-multi", "rram-mesh"])
def test_the_estimate_tells_a_mapper_what_its_placement_will_take(cnn, chip):
    def on_core_after_core(problem):
        layers = enumerate(problem.layers)
        yield Placement({x.name: LayerPlacement([n] * max(len(x.blocks), 1)) for n, x in layers})

    model, x = cnn
    problem = plugins.problem_for(model, chip, calib=x)
    (placement,) = on_core_after_core(problem)
    figures = plugins.estimate(problem, placement)
    assert figures == plugins.estimate(problem, plugins.complete(problem, placement))
    strategy = strategy_of(on_core_after_core)
    measured = bitline.compile(model, chip, calib=x, strategy=strategy).profile()
    assert figures.cycles == pytest.approx(measured.cycles, rel=0.1)
    assert figures.energy_pj == pytest.approx(1e6 * measured.energy_uj, rel=0.1)
    with pytest.raises(bitline.BitlineError, match="or a problem and its Placement"):
        plugins.estimate(problem, "plan.json")


@pytest.fixture(scope="module")
def problem(cnn):
    chip = bitline.load_chip("sram-cim", {"matrix.arrays": 4, "contexts": 4})
    return plugins.problem_for(cnn[0], chip, calib=cnn[1])


@pytest.mark.parametrize(
    ("first_layer", "message"),
    [
        (None, "has weights for arrays, and is not placed"),
        ([0], "needs a LayerPlacement"),
        (LayerPlacement(0), "`cores` .* must be a list of whole numbers"),
        (LayerPlacement([64]), "the chip has the cores 0 to 63"),
        (LayerPlacement([0], copies=2), "needs one for each block"),
        (LayerPlacement([0], copies=11), "can have from 1 to 10"),
        (LayerPlacement([9] * 5, copies=5), "5 blocks in core 9"),
        (LayerPlacement([1] * 4, copies=4), "core 1 has 0 left"),
        (LayerPlacement([0], group=9), "groups must rise"),
        (LayerPlacement([0], arrays=[0]), "`arrays` .* for each block"),
        (LayerPlacement([0], arrays=[[4]]), "a core has the arrays 0 to 3"),
        (LayerPlacement([0], arrays=[[0, 1]]), "`arrays` gives it 2"),
        (LayerPlacement([0], corners=[[(250, 0)]]), "outside the 4 arrays"),
        (LayerPlacement([2], arrays=[[0]]), "take the same cells"),
    ],
)
def test_a_wrong_placement_is_refused_with_its_cause(problem, first_layer, message):
    first, *others = (layer.name for layer in problem.layers if layer.blocks)
    placed = {name: LayerPlacement([n + 1], group=0) for n, name in enumerate(others)}
    placed[others[1]] = replace(placed[others[1]], arrays=[[0]])
    plugins.complete(problem, Placement(placed | {first: LayerPlacement([0])}))
    with pytest.raises(bitline.BitlineError, match=message):
        plugins.complete(problem, Placement(placed | ({first: first_layer} if first_layer else {})))


@pytest.mark.parametrize(
    ("placements", "keys", "message"),
    [
        (lambda _: [Placement({})], {}, "placed wrongly: layer .* is not placed"),
        (lambda _: [{}], {}, "must yield Placements"),
        (lambda _: Placement({}), {}, "must yield its Placement, not return it"),
        (lambda _: [Placement({}, Cut(-1))], {}, "most_arrays = -1"),
        (lambda _: [], {}, "found no placement"),
        (lambda problem: problem.missing, {}, r"failed at .*test_plugins.py, .*AttributeError"),
        (lambda _: 1 / 0, {"mesh": [1, 1], "matrix.arrays": 1, "matrix.rows": 8}, "stay in arrays"),
    ],
)
def test_a_faulty_mapper_is_named(cnn, placements, keys, message):
    chip = bitline.load_chip("sram-cim", keys)
    with pytest.raises(bitline.BitlineError, match=f"strategy 'odd'.*{message}"):
        bitline.compile(cnn[0], chip, strategy=strategy_of(placements))
