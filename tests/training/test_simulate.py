"""`simulate` against the binary whose errors it stands for."""

import copy

import numpy as np
import pytest
from networks import Network, small_cnn
from remembering import TIED, cell, normal, only, recurrent

import bitline
from bitline.demo import MODEL
from bitline.explore.verify import verify

torch = pytest.importorskip("torch")
PLAIN = {"disable": ["replicate", "digital"], "max_error": "inf"}


def rms(x):
    return float(np.sqrt(np.square(x).mean()))


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ({}, {}),
        ({"matrix.adc.bits": 4, "matrix.dac.bits": 4}, {"disable": ["digital"]}),
        ({"matrix.differential": False, "matrix.cell_bits": 4}, {}),
        ({}, {"disable": ["replicate", "digital", "trim"]}),
    ],
    ids=["pcm", "coarse converters", "offset slices", "no trim"],
)
def test_the_module_errs_as_far_as_the_binary(small_pcm, images, keys, options):
    calib, x = images[0][:64], images[1][:48]
    chip = bitline.load_chip(small_pcm, keys)
    module = bitline.training.simulate(MODEL, chip, calib=calib, **PLAIN | options).eval()
    ideal = only(module.program.run(x, ideal=True))
    true = [only(module.program.run(x, seed=seed, age="1d")) - ideal for seed in range(8)]
    torch.manual_seed(0)
    with torch.no_grad():
        ours = [module(x).numpy() - ideal for _ in range(16)]
    assert rms(true) > 0.05 * ideal.std()
    assert rms(ours) == pytest.approx(rms(true), rel=0.2)


def test_the_errors_of_a_chip_and_its_mirror_image_mostly_cancel(small_pcm):
    """Only lasting errors are mirrored, so these cells have no read noise."""
    cells = {"matrix.device.model": "generic", "matrix.device.programming_sigma": 0.05}
    torch.manual_seed(0)
    chip, dense, x = bitline.load_chip(small_pcm, cells), torch.nn.Linear(64, 16), normal(64, 64)
    module = bitline.training.simulate(dense, chip, calib=x, **PLAIN).eval()

    def outputs(seed, is_mirrored):
        torch.manual_seed(seed)
        with torch.no_grad(), module.mirrored(is_mirrored):
            return module(x).numpy()

    plain, mirrored = (np.array([outputs(seed, x) for seed in range(8)]) for x in (False, True))
    of_pairs, of_strangers = (
        (plain + x).var(0).mean() for x in (mirrored, np.roll(mirrored, 1, 0))
    )
    assert of_pairs < of_strangers / 2


@pytest.mark.parametrize("bits", [8, 3])
def test_on_a_digital_chip_what_was_trained_is_what_runs(bits, tmp_path):
    model, x = small_cnn()[0], normal(64, 3, 10, 10)
    given = {"weight_bits": bits, "max_error": "inf"}
    module = bitline.training.simulate(model, "npu-edge", calib=x, **given)
    first = only(module.program.run(x))
    assert rms(module(x).detach().numpy() - first) < 0.02 * first.std()

    torch.manual_seed(0)
    with torch.no_grad():  # far from what calibration would choose, so that all of it must carry
        for name, parameter in module.named_parameters():
            parameter -= torch.rand_like(parameter) * (0.1 if "weights.weights" in name else 0.9)
        wanted = module(x).numpy()
    program = bitline.compile(module, "npu-edge", max_error="inf")
    assert rms(wanted - first) > 0.3 * first.std()
    assert rms(only(program.run(x)) - wanted) < 0.01 * wanted.std()
    assert {node.weight_bits for node in program._debug.graph.nodes if node.macs} == {bits}

    module.save(path := tmp_path / "trained.blt")
    again = bitline.compile(path, "npu-edge", calib=x, max_error="inf")
    np.testing.assert_array_equal(only(again.run(x)), only(program.run(x)))
    with pytest.warns(bitline.BitlineWarning, match="no runtime of its own"):
        checks = verify(again._chip, again._debug, path, again._samples(x, 2)[0])
    assert all(check.ok for check in checks if "~" not in check.name)


def test_a_users_loop_trains_a_module_and_leaves_the_original(small_pcm):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(12, 24), torch.nn.ReLU(), torch.nn.Linear(24, 2))
    x, before = torch.randn(256, 12), net[0].weight.clone()
    labels = (x[:, 0] > x[:, 1]).long()
    noisy = bitline.training.simulate(net, small_pcm, calib=x, **PLAIN)
    assert not torch.equal(noisy(x), noisy(x))
    untrained = copy.deepcopy(noisy)
    optimizer = torch.optim.Adam(noisy.parameters(), 0.02)
    for _ in range(60):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(noisy(x), labels).backward()
        optimizer.step()
    assert all(parameter.grad.any() for parameter in noisy.parameters())
    assert torch.equal(net[0].weight, before)
    data = {"x": x.numpy(), "y": labels.numpy()}
    assert (untrained(x).argmax(1) == labels).float().mean() < 0.8
    assert noisy.program.evaluate(data).score < 0.8
    assert bitline.compile(noisy, small_pcm, **PLAIN).evaluate(data, age="1d").score > 0.93


@pytest.mark.parametrize(
    ("model", "shape", "options"),
    [(cell(), (1, 6), {"states": TIED}), (recurrent(5, "GRU"), (5, 1, 8), {})],
    ids=["state", "scan"],
)
def test_states_and_scans_follow_the_binary(model, shape, options):
    x = normal(24, *shape)
    module = bitline.training.simulate(model, "npu-edge", calib=x, **options)
    got, wanted = module(x), next(iter(module.program.run(x).values()))
    got = got[0] if isinstance(got, tuple) else got
    assert rms(got.detach().numpy() - wanted) < 0.03 * wanted.std()
    got[-1].sum().backward()
    assert all(layer.weights.weights.grad.any() for layer in module.layers)


@pytest.mark.parametrize("were_alike", [True, False])
def test_the_first_plan_fits_whatever_becomes_of_the_shifts(were_alike, tmp_path):
    """Channels of like scales share one shift, and others have a constant that the Plan names."""
    alike, unlike = np.float32([1, 1.01, 1.02]), np.float32([1, 40, 0.1])
    net, (first, last) = Network((1, 4)), (alike, unlike) if were_alike else (unlike, alike)
    weights = net.constant(np.ones((4, 3), np.float32) * first)
    model, x = net.model(net.op("MatMul", [net.input, weights], (1, 3))), normal(32, 4)
    module = bitline.training.simulate(model, "sram-cim", calib=x)
    with torch.no_grad():
        module.layers[0].weights.weights *= torch.tensor(last / first)[:, None]
        module.layers[0].weights.log_bound += 4
    (plan := tmp_path / "plan.json").write_text(str(module.program._debug.plan))
    assert ("/shift" in plan.read_text()) != were_alike
    got = only(bitline.compile(module, "sram-cim", plan=plan).run(x))
    wanted = x.sum(axis=1, keepdims=True) * last
    np.testing.assert_allclose(got, wanted, atol=0.02 * wanted.std(), rtol=0.02)


def test_what_cannot_train_is_refused():
    model, x = small_cnn()
    with pytest.raises(bitline.BitlineError, match="language model cannot be trained"):
        bitline.training.simulate("hf:owner/name", "npu-edge", calib=x)
    with pytest.raises(bitline.BitlineError, match="give calib"):
        bitline.training.simulate(model, "npu-edge", calib=None)
    with pytest.raises(bitline.BitlineError, match=r"takes shape \[N, 3, 10, 10\]"):
        bitline.training.simulate(model, "npu-edge", calib=x)(torch.zeros(2, 10, 10, 3))
