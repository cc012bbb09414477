"""Energies, areas and conversion times follow from a design, and a figure that is given wins."""

import pickle
import random
from itertools import pairwise

import pytest

import bitline
from bitline.hardware.chip.complete import built_in_names
from bitline.hardware.chip.keys import describe, flatten
from bitline.hardware.chip.load import from_description, stated_keys
from bitline.hardware.cost.area import area_by_part_mm2, area_mm2
from bitline.hardware.cost.peak import mac_energy_pj, peak
from bitline.hardware.laws import ranges
from bitline.hardware.laws.derive import AREA_KEYS, ENERGY_KEYS
from bitline.hardware.laws.explain import explain

CELLS = "sram-digital", "sram-charge", "sram-current", "rram", "pcm", "mram", "flash"
BARE = '[memory.shared]\nsize = "64 KiB"\n[matrix]\nrows = 128\ncols = 128\n'


def keys_of(chip):
    return dict(flatten(describe(chip)))


@pytest.fixture
def chip_file(tmp_path):
    def write(text):
        (tmp_path / "chip.toml").write_text(text)
        return tmp_path / "chip.toml"

    return write


def random_designs(path, count):
    """Yield every built-in chip, and then files that state only a design."""
    yield from map(bitline.load_chip, built_in_names())
    draw = random.Random(0)
    for _ in range(count):
        keys = {
            "technology.node_nm": draw.choice([5, 16, 28, 65, 130]),
            "matrix.cell": draw.choice(CELLS),
            "matrix.cell_bits": draw.randint(1, 8),
            "matrix.input_bits": draw.randint(1, 8),
            "matrix.rows_at_once": draw.choice([8, 64, 128]),
            "matrix.differential": draw.random() < 0.5,
            "matrix.adc.kind": draw.choice(["sar", "flash", "ramp"]),
        }
        keys |= {"technology.volts": draw.uniform(0.5, 1.5)} if draw.random() < 0.5 else {}
        keys |= {"matrix.adc.cycles": draw.randint(1, 9)} if draw.random() < 0.3 else {}
        yield bitline.load_chip(path, keys)


def costs(chip):
    keys = keys_of(chip)
    figures = {key: keys[key] for key in (*ENERGY_KEYS, *AREA_KEYS, "matrix.adc.cycles")}
    return figures | {"area": area_mm2(chip), "mac": sum(mac_energy_pj(chip).values())}


@pytest.mark.parametrize(
    ("key", "values", "grows"),
    [
        ("matrix.adc.bits", range(1, 15), "matrix.adc.pj"),
        ("memory.shared.size", [1 << n for n in range(10, 27, 2)], "memory.shared.pj_per_byte"),
        ("memory.register.size", [1 << n for n in range(8, 22, 3)], "memory.register.pj_per_byte"),
        ("technology.volts", [0.4, 0.6, 0.9, 1.2, 1.8, 3.3], "mac"),
        ("technology.node_nm", [3, 7, 12, 22, 28, 32, 40, 65, 90, 130, 180, 350], "area"),
    ],
)
def test_more_never_costs_less(chip_file, key, values, grows):
    for design in random_designs(chip_file(BARE), 25):
        series = [costs(bitline.load_chip(design, {key: value})) for value in values]
        for before, after in pairwise(series):
            assert [name for name in before if after[name] < before[name]] == [], design
            assert after[grows] > before[grows], design


def test_laws_give_their_sources_figures(chip_file):
    keys = {"matrix.cell": "rram", "technology.volts": 0.9, "matrix.adc.bits": 6}
    chip = bitline.load_chip(chip_file(BARE), keys)
    assert chip.matrix.adc.pj == pytest.approx((600 + 0.001 * 4**6) * 0.81 / 1000, rel=1e-4)
    assert chip.matrix.adc.cycles == 9  # 6 * (0.64 + 0.00653 * 128) is 8.9 ns
    adc_um2 = 1e6 * area_by_part_mm2(chip)["adc"] / chip.matrix.adc.count
    assert adc_um2 == pytest.approx(10 ** (1.206 - 0.0369 * 6) * 2**6, rel=1e-4)
    keys = {"technology.node_nm": 32, "memory.shared.size": "32 KiB"}
    sram = bitline.load_chip("npu-edge", keys).memory.shared
    assert sram.pj_per_byte == pytest.approx((0.74 + 0.95) / 2)
    lanes = bitline.load_chip("npu-edge", {"technology": {"node_nm": 45, "volts": 0.9}}).vector
    assert (lanes.multiply_pj, lanes.float_add_pj, lanes.float_multiply_pj) == (3.1, 0.9, 3.7)


def test_functions_cost_what_they_compute():
    energy = bitline.load_chip("npu-edge").vector.cost.energy
    prices = [energy(1.0, name, floats=True) for name in ("add", "mul", "div", "exp", "erf")]
    assert prices == sorted(set(prices))
    assert energy(1.0, "add") < energy(1.0, "mul") and energy(1.0, "add") < prices[0]


def test_a_presets_figure_follows_its_law_and_a_users_stays(chip_file):
    isaac, narrow = bitline.load_chip("isaac"), bitline.load_chip("isaac", {"matrix.adc.bits": 4})
    assert isaac.matrix.adc.pj == 1.67
    assert narrow.matrix.adc.pj == pytest.approx(1.67 * 400.256 / 865.536, rel=1e-4)
    assert bitline.load_chip("rram-mesh", {"matrix.adc.bits": 4}).matrix.adc.cycles == 10
    assert bitline.load_chip("rram-mesh", {"clock_mhz": 2000}).matrix.adc.cycles == 20
    measured = chip_file('extends = "rram-mesh"\n[matrix.adc]\npj = 3.5\ncycles = 11\n')
    adc = bitline.load_chip(measured, {"matrix.adc.bits": 4}).matrix.adc
    assert (adc.pj, adc.cycles) == (3.5, 11)


def test_an_override_is_the_same_by_every_way(chip_file):
    change = {"matrix.adc.bits": 5, "technology.node_nm": 65, "matrix.rows": 256}
    expected = bitline.load_chip("rram-mesh", change)
    sent = pickle.loads(pickle.dumps(bitline.load_chip("rram-mesh", {"matrix.adc.bits": 3})))
    assert bitline.load_chip(sent, change) == expected
    file = chip_file('extends = "rram-mesh"\nname = "rram-mesh"\n')
    assert bitline.load_chip(file, change) == expected
    assert stated_keys(expected) == {"extends": "rram-mesh", "name": "rram-mesh", **change}
    assert expected.matrix.rows_at_once == 256


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("contexts", (1, 8, 32)),
        ("control.counters", (8, 64, 512)),
        ("control.view_axes", (2, 6, 8)),
        ("control.loop_depth", (1, 4, 8)),
    ],
)
def test_the_area_of_control_grows_with_its_limits(key, values):
    for preset in "npu-micro", "flash-tiny":
        areas = [area_by_part_mm2(bitline.load_chip(preset, {key: x})) for x in values]
        assert all(a["control"] < b["control"] for a, b in pairwise(areas))


def test_instruction_memory_is_sram():
    plain = bitline.load_chip("npu-micro", {"control.code_size": 0})
    chip = bitline.load_chip(plain, {"control.code_size": "64 KiB"})
    parts = area_by_part_mm2(chip)
    assert parts["code"] == pytest.approx(parts["shared"] / 4)
    assert "code" not in area_by_part_mm2(plain)
    low, high = ranges.area_range(chip)
    assert low < area_mm2(chip) < high


def test_a_chip_without_limits_keeps_the_flat_areas():
    limits = "code_size", "counters", "waits", "view_axes", "loop_depth"
    keys = {f"control.{name}": 0 for name in limits} | {"technology.node_nm": 28}
    area = bitline.load_chip("npu-micro", keys).area
    assert (area.core_um2, area.lane_um2) == (80_000 * 0.614, 6677.89)


def test_a_stored_chip_holds_plain_numbers():
    chip = bitline.load_chip("rram-mesh")
    stored = from_description(describe(chip))
    assert stored == chip
    assert bitline.load_chip(stored, {"matrix.adc.bits": 4}).matrix.adc.pj == chip.matrix.adc.pj


def test_a_file_that_gives_its_figures_means_them(chip_file):
    text = "mesh = [4, 4]\ncore_static_mw = 2.0\nvector.pj_per_op = 0.5\narea.adc_um2 = 1200.0\n"
    matrix = 'kind = "analog"\ncell_pj = 0.25\nadc = { pj = 2.0, bits = 6, count = 1 }\n'
    chip = bitline.load_chip(chip_file(text + BARE + matrix))
    assert [*chip.matrix.cost.pass_energy(10, 20)] == [50, 0, 40]
    assert chip.vector.cost.energy(4.0, "erf", floats=True) == 2
    assert chip.cost.static_energy(3, 1000) == 6000
    assert area_by_part_mm2(chip)["adc"] == pytest.approx(16 * 300e-6)


def test_idle_cores_leak_unless_they_are_gated():
    chip = bitline.load_chip("npu-multi", {"core_static_mw": 2.0})
    assert chip.cost.static_energy(1, 1000) == 8 * 2000
    assert bitline.load_chip(chip, {"power_gating": True}).cost.static_energy(1, 1000) == 2000


def test_fewer_rows_at_once_take_more_conversions():
    whole, quarter = (bitline.load_chip("pcm-64", {"matrix.rows_at_once": n}) for n in (256, 64))
    quarter = bitline.load_chip(quarter, {"matrix.adc.pj": whole.matrix.adc.pj})
    assert mac_energy_pj(quarter)["adc"] == pytest.approx(4 * mac_energy_pj(whole)["adc"])


@pytest.mark.parametrize("name", ["flash-tiny", "pcm-64", "sram-cim", "neurram"])
def test_another_cell_is_not_read_as_the_presets_is(name):
    preset = bitline.load_chip(name)
    assert bitline.load_chip(name, {"matrix.cell": preset.matrix.cell}) == preset
    mram = bitline.load_chip(name, {"matrix.cell": "mram"}).matrix
    assert (mram.pulse_ns, mram.read_volts) == (10, 0.1)
    timed = bitline.load_chip(name, {"matrix.cell": "mram", "matrix.read_cycles": 3})
    assert timed.matrix.read_cycles == 3


def test_the_cell_and_the_kind_imply_each_other(chip_file):
    assert bitline.load_chip("rram-mesh", {"matrix.cell": "sram-digital"}).matrix.kind == "digital"
    assert bitline.load_chip("rram-mesh", {"matrix.kind": "digital"}).matrix.cell == "sram-digital"
    assert bitline.load_chip("pcm-64", {"matrix.kind": "analog"}).matrix.cell == "pcm"
    file = chip_file(BARE + 'kind = "analog"\ndevice.model = "flash"\n')
    assert bitline.load_chip(file).matrix.cell == "flash"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"matrix.kind": "digital", "matrix.cell": "rram"}, 'needs kind = "analog"'),
        ({"matrix.cell": "dram"}, "should be 'sram-digital'"),
        ({"matrix.cell": ["rram"]}, "matrix.cell"),
        ({"matrix.cell_bits": 1.5}, "ternary"),
        ({"technology.volts": 0}, "technology.volts = 0"),
        ({"technology.node_nm": "7 nm"}, "technology.node_nm"),
        ({"matrix.rows_at_once": 0}, "matrix.rows_at_once = 0"),
        ({"uncertainty.known": ["adc.pj"]}, "known has the unknown key 'adc.pj'.*matrix.adc.pj"),
    ],
)
def test_bad_designs_are_named(keys, message):
    with pytest.raises(bitline.BitlineError, match=message):
        bitline.load_chip("rram-mesh", keys)


def test_the_peak_counts_every_core():
    assert peak(bitline.load_chip("pcm-64")).tops == pytest.approx(63.1, abs=0.05)
    assert peak(bitline.load_chip("tpu-v1")).tops == pytest.approx(2 * 65536 * 0.7e-3)
    chip = bitline.load_chip("rram-mesh", {"matrix.cell_pj": 0.01, "matrix.adc.pj": 1.44})
    column_fj = 1000 * (128 * 2 * 0.01 + 1.44)
    assert peak(chip).tops_per_w_1b == pytest.approx(2000 * 128 * 1 * 2 / column_fj)
    assert peak(chip).tops_per_w == pytest.approx(peak(chip).tops_per_w_1b / 64)
    free = bitline.load_chip("npu-edge", {"matrix.cell_pj": 0, "area.mac_um2": 0})
    assert (peak(free).tops_per_w, peak(free).tops_per_mm2) == (None, None)


@pytest.mark.parametrize("name", built_in_names())
def test_parts_add_up_within_their_ranges(name):
    told = explain(bitline.load_chip(name))
    mac_pj = sum(told.mac_energy_by_part_pj.values())
    assert 2 / mac_pj == pytest.approx(told.peak.tops_per_w)
    assert told.mac_energy_range_pj[0] < mac_pj < told.mac_energy_range_pj[1]
    assert told.area_range_mm2[0] < sum(told.area_by_part_mm2.values()) < told.area_range_mm2[1]
    assert all(figure.law and figure.source for figure in told.figures)


def test_a_given_figure_has_no_range():
    chip = bitline.load_chip("rram-mesh", {"matrix.adc.pj": 1.0, "uncertainty.energy": 2.0})
    assert ranges.energy_range(chip, {"adc": 10.0, "shared": 4.0}) == (12, 18)


def test_a_link_that_a_chip_lacks_gives_it_no_range():
    chip = bitline.load_chip("npu-edge", {"host_link.pj_per_byte": 1.0, "uncertainty.energy": 2.0})
    assert ranges.energy_range(chip, {"links": 4.0}) == (4, 4)
    for more in {"mesh": [2, 1]}, {"chips": 2}:
        assert ranges.energy_range(bitline.load_chip(chip, more), {"links": 4.0}) == (2, 8)


TIMES = {"matrix.read_cycles": 7, "matrix.adc.cycles": 20}
AREAS = {"area.cell_um2": 0.1, "area.dac_um2": 5.0, "area.adc_um2": 900.0}


@pytest.mark.parametrize(
    ("name", "keys", "factor"),
    [
        ("rram-mesh", {}, 21),
        ("rram-mesh", TIMES, 9),
        ("rram-mesh", TIMES | {"uncertainty.array_area": 3.0}, 3),
        ("rram-mesh", TIMES | AREAS, 1),
        ("npu-edge", {}, 2),
        ("npu-edge", {"area.mac_um2": 500.0}, 1),
    ],
)
def test_the_range_of_the_density_narrows_with_what_is_given(name, keys, factor):
    told = explain(bitline.load_chip(name, keys))
    density = told.peak.tops_per_mm2
    assert told.tops_per_mm2_range == pytest.approx((density / factor, density * factor))


def test_a_design_outside_a_laws_range_is_named():
    assert explain(bitline.load_chip("rram-mesh")).outside == []
    keys = {"matrix.adc.bits": 14, "memory.shared.size": "16 MiB"}
    remarks = explain(bitline.load_chip("rram-mesh", keys)).outside
    assert [remark.split(":")[0].split(",")[0] for remark in remarks] == [
        "memory.shared.pj_per_byte",
        "matrix.adc.cycles",
    ]


@pytest.mark.parametrize(
    ("volts", "is_named"), [(0.3, True), (0.7, False), (1.2, False), (5, True)]
)
def test_a_supply_far_from_the_nodes_usual_one_is_named(volts, is_named):
    remarks = explain(bitline.load_chip("npu-edge", {"technology.volts": volts})).outside
    assert [remark.split()[0] for remark in remarks] == (["technology.volts"] if is_named else [])
