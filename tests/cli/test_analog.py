import numpy as np
import pytest

COMPILE = "compile m.onnx --chip pcm-64 --calib data.npz -o pcm.blp"


def test_the_accuracy_goal_says_what_it_chose_and_why(bitline):
    text = bitline(f"{COMPILE} --set mesh=3,2 --goal accuracy").out
    assert (
        "with analog errors at an age of 1d" in text
        and "error before" in text
        and "\nconv0 " in text
    )
    layers = bitline(f"{COMPILE} --set mesh=3,2 --goal accuracy --json").json["analog"]
    assert len(layers) == 4 and all(layer["copies"] > 1 for layer in layers)


@pytest.mark.long
def test_evaluate_gives_the_mean_and_spread_of_chips_at_each_age(bitline):
    bitline(f"{COMPILE} --disable trim --disable replicate --set matrix.device.stuck_on=0.05")
    figures = bitline(
        "evaluate pcm.blp --data data.npz --trials 4 --seed 2 --age 0,1d --age 1y --json"
    ).json
    assert [own["age"] for own in figures["ages"]] == ["0", "1d", "1y"]
    hits = []
    for seed in range(2, 6):
        bitline(f"run pcm.blp --input data.npz -o out.npz --seed {seed} --age 1d")
        (y,) = np.load("out.npz").values()
        hits.append((y.argmax(axis=1) == np.load("data.npz")["y"]).mean())
    day = figures["ages"][1]
    assert (day["top1"], day["top1_std"]) == pytest.approx((np.mean(hits), np.std(hits)))
    assert day["top1_std"] > 0 and figures["top1"] == figures["ages"][0]["top1"]


def test_explain_finds_the_source_and_the_layer_that_cost_most(bitline, tmp_path):
    (tmp_path / "layers.toml").write_text("[conv0]\nreplicate = false\nmulti-point = true\n")
    noisy = "--set matrix.device.read_sigma=0.3 --max-error inf"
    bitline(f"{COMPILE} --goal accuracy --layers layers.toml {noisy}")
    found = bitline("evaluate pcm.blp --data data.npz --trials 2 --age 1d --explain --json").json
    assert found["ideal_top1"] == 0.75
    assert {x["name"] for x in found["sources"]} == {
        "programming",
        "drift",
        "read noise",
        "converters",
    }
    for ranked, dearest in (found["sources"], "read noise"), (found["layers"], "conv0"):
        assert ranked[0]["name"] == dearest
        assert ranked[0]["output_error"] > 2 * max(x["output_error"] for x in ranked[1:]) > 0
    assert "points lost" in bitline("evaluate pcm.blp --data data.npz --explain").out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("npu-edge.blp --explain", "npu-edge has none"),
        ("rram-mesh.blp --explain --ideal", "--ideal bypasses"),
        ("rram-mesh.blp --age 1,5d", "write 1.5d"),
        ("rram-mesh.blp --age 1d,soon", "'soon' is no time"),
    ],
)
def test_evaluate_refuses_what_would_mean_nothing(bitline, line, message):
    assert message in bitline(f"evaluate {line} --data data.npz", status=2).err
