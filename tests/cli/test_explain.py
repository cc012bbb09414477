"""`bitline chips CHIP --explain`."""

from pathlib import Path

import pytest


def test_json_has_the_keys_and_the_peak(bitline):
    told = bitline("chips hermes --explain --json").json
    assert told["peak"]["tops"] == pytest.approx(63.1, abs=0.05)
    assert told["peak"]["tops_per_w_1b"] == pytest.approx(64 * told["peak"]["tops_per_w"])
    by_key = {figure["key"]: figure for figure in told["figures"]}
    assert by_key["matrix.adc.pj"]["value"] == told["matrix"]["adc"]["pj"]
    assert "area.mac_um2" not in by_key


def test_each_figure_says_where_it_is_from(bitline):
    flags = "--set matrix.adc.bits=4 --set matrix.write_pj=7"
    lines = bitline(f"chips isaac --explain {flags}").out.splitlines()
    said = {line.split()[0]: line for line in lines if line}
    assert "the preset's, scaled by" in said["matrix.adc.pj"]
    assert "given; the law gives 20" in said["matrix.write_pj"]
    assert "CACTI" in said["memory.shared.pj_per_byte"]
    assert "TOPS/W" in said["efficiency"]


def test_a_printed_chip_reads_all_its_rows_however_many_they_become(bitline):
    def rows_at_once(chip):
        Path("mine.toml").write_text(bitline(f"chips {chip}").out)
        taller = bitline("chips mine.toml --set matrix.rows=512 --json").json
        return taller["matrix"]["rows_at_once"]

    assert rows_at_once("npu-edge") == rows_at_once("rram-mesh") == 512
    assert rows_at_once("rram-mesh --set matrix.rows_at_once=16") == 16
