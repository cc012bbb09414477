"""Tiny random transformers against PyTorch, on both kinds of chip."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from checks import assert_binary_equals_graph

import bitline
from bitline.compiler.frontend.pytorch import from_module, to_onnx
from bitline.compiler.graph.evaluate import trace
from bitline.compiler.graph.nest import box_shape
from bitline.errors import Fault
from bitline.export.pimsim import write_pimsim
from bitline.hardware.isa.instructions import Matmul
from bitline.hardware.isa.validate import validate

WIDTH, VOCABULARY = 64, 200
SIZES = {
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 96,
    "initializer_range": 0.1,
}


def texts(count, length, seed=0):
    random = np.random.default_rng(seed)
    mask = np.arange(length) < random.integers(3, length + 1, (count, 1))
    tokens = random.integers(1, VOCABULARY, (count, length))
    return {"input_ids": tokens * mask, "attention_mask": mask.astype(np.int64)}


def bert(**changes):
    config = transformers.BertConfig(vocab_size=VOCABULARY, **SIZES | changes)
    model = transformers.BertModel(config, add_pooling_layer=False)
    with torch.no_grad():  # as in trained models, a few channels are far larger than the rest
        for layer in model.encoder.layer[:-1]:
            layer.output.LayerNorm.bias[:2] = 20
        for layer in model.encoder.layer[1:]:
            for name in "query", "key", "value":
                getattr(layer.attention.self, name).weight[:, :2] /= 20
    return model


def llama():
    """RMSNorm, SwiGLU, rotary positions, grouped queries and a causal mask."""
    options = {"vocab_size": VOCABULARY, "num_key_value_heads": 2, "use_cache": False}
    return transformers.LlamaModel(transformers.LlamaConfig(**SIZES, **options))


def t5():
    """Its scores get a bias by relative position, together with the mask."""
    sizes = {"d_model": WIDTH, "d_kv": 16, "d_ff": 96, "num_layers": 1, "num_heads": 4}
    return transformers.T5EncoderModel(transformers.T5Config(vocab_size=VOCABULARY, **sizes))


def vit():
    config = transformers.ViTConfig(image_size=32, patch_size=8, **SIZES)
    return transformers.ViTModel(config, add_pooling_layer=False)


def plain():
    return torch.nn.TransformerEncoderLayer(WIDTH, 1, 96, batch_first=True)


def noise(name, *shape):
    return lambda count, seed: {
        name: np.random.default_rng(seed).standard_normal((count, *shape), np.float32)
    }


MODELS = {
    "bert": (bert, lambda count, seed: texts(count, 24, seed)),
    "eager": (lambda: bert(attn_implementation="eager"), lambda count, seed: texts(count, 9, seed)),
    "long": (lambda: bert(num_hidden_layers=1), lambda count, seed: texts(count, 150, seed)),
    "llama": (llama, lambda count, seed: texts(count, 24, seed)),
    "t5": (t5, lambda count, seed: texts(count, 12, seed)),
    "vit": (vit, noise("pixel_values", 3, 32, 32)),
    "one head": (plain, noise("src", 20, WIDTH)),
}


@pytest.fixture(scope="module")
def exported():
    """The ONNX model, calibration and test data, and PyTorch's outputs for the latter."""
    known = {}

    def get(name):
        if name not in known:
            torch.manual_seed(0)
            module, data = MODELS[name][0]().eval(), MODELS[name][1]
            calib, test = data(16, 0), data(4, 1)
            with torch.no_grad():
                y = module(**{key: torch.tensor(x) for key, x in test.items()})
            wanted = getattr(y, "last_hidden_state", y).numpy()
            known[name] = from_module(module, {}, calib).model, calib, test, wanted
        return known[name]

    return get


def result(program, test):
    return next(iter(program.run(test, ideal=True).values()))


def error(program, test, wanted):
    return np.linalg.norm(result(program, test) - wanted) / np.linalg.norm(wanted)


def written(program):
    queues = program._binary.code.queues
    return [s for queue in queues for s in queue.body if isinstance(s, Matmul) and s.w]


@pytest.mark.long
@pytest.mark.parametrize("name", ["bert", "eager", "llama", "t5", "vit", "one head"])
def test_an_encoder_runs_in_bytes_with_no_host(exported, name):
    model, calib, test, wanted = exported(name)
    results = []
    for chip in "npu-multi", "sram-cim", "rram-mesh":
        program = bitline.compile(model, chip, calib=calib)
        figures = program.profile()
        assert not figures.host_ops and figures.macs_on_chip == figures.macs
        assert not [x.name for x in program._debug.graph.nodes if "/pass" in x.name]
        assert error(program, test, wanted) < 0.05
        assert_binary_equals_graph(program, test, limit=2)
        results.append(result(program, test))
    np.testing.assert_allclose(results[1:], [results[0]] * 2, atol=0.1)


@pytest.mark.long
def test_masks_work_though_calibration_saw_none(exported):
    model, calib, test, wanted = exported("bert")
    unmasked = calib | {"attention_mask": np.ones_like(calib["attention_mask"])}
    assert error(bitline.compile(model, "npu-edge", calib=unmasked), test, wanted) < 0.05


def test_a_text_that_is_masked_whole_gives_numbers(exported):
    model, calib, test, _ = exported("bert")
    blank = test | {"attention_mask": 0 * test["attention_mask"]}
    assert np.isfinite(result(bitline.compile(model, "npu-edge", calib=calib), blank)).all()


def test_an_encoder_is_timed_without_calibration(exported):
    model, calib, *_ = exported("bert")
    uncalibrated, real = (
        bitline.compile(model, "npu-edge", calib=x).profile() for x in (None, calib)
    )
    assert uncalibrated.cycles == pytest.approx(real.cycles, rel=0.05)


def test_an_encoder_runs_on_a_chip_without_floats(exported):
    model, calib, test, wanted = exported("vit")
    assert error(bitline.compile(model, "npu-micro", calib=calib), test, wanted) < 0.1


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize("precision", ["int16", "float"])
def test_layers_of_an_encoder_take_a_precision(exported, precision):
    model, calib, test, wanted = exported("bert")
    usual = bitline.compile(model, "npu-edge", calib=calib)
    names = [node.name for node in usual._debug.graph.nodes if node.macs]
    layers = {name: {"precision": precision} for name in names}
    program = bitline.compile(model, "npu-edge", calib=calib, layers=layers)
    assert error(program, test, wanted) < error(usual, test, wanted)
    assert_binary_equals_graph(program, test, limit=1)


@pytest.mark.long
@pytest.mark.parametrize("chip", ["npu-edge", "npu-multi", "sram-cim"])
@pytest.mark.parametrize("wide", [False, True])
def test_scores_need_not_fit_in_shared(exported, chip, wide):
    model, calib, test, _ = exported("long")
    roomy = bitline.compile(model, "npu-edge", calib=calib)
    products = [x.name for x in roomy._debug.graph.nodes if x.macs and len(x.shape) == 4]
    layers = {name: {"precision": "int16"} for name in products * wide}
    small = bitline.load_chip(chip, {"memory.shared.size": "64 KiB"})
    roomy, program = (
        bitline.compile(model, c, calib=calib, layers=layers) for c in ("npu-edge", small)
    )
    scores = 4 * 150 * 150
    assert max(node.size for node in roomy._debug.graph.nodes) == scores
    kept_whole = (x for x in program._debug.plan.buffers if not (x.ring or x.block))
    if not (wide and chip == "npu-edge"):  # one small core has no room for eight passes at once
        assert max(np.prod(box_shape(x.box)) for x in kept_whole) <= scores / 4
    np.testing.assert_allclose(result(program, test), result(roomy, test), atol=0.05)
    assert_binary_equals_graph(program, test, ["random"], limit=1)


@pytest.mark.long
@pytest.mark.parametrize("keys", [{}, {"mesh": [1, 2], "matrix.arrays": 4}])
def test_products_of_activations_take_the_cheaper_unit(exported, keys, tmp_path):
    """The smaller chip streams its weights."""
    model, calib, test, _ = exported("long")

    def compiled(more):
        return bitline.compile(model, bitline.load_chip("sram-cim", keys | more), calib=calib)

    narrow, wide = (compiled({"vector.lanes": lanes}) for lanes in (16, 4096))
    assert written(narrow) and not written(wide)
    assert not written(compiled({"vector.lanes": 16, "matrix.write_cycles": 5000}))
    assert_binary_equals_graph(narrow, test, ["random"], limit=1)
    with pytest.raises(bitline.BitlineError, match="rewrites its arrays"):
        write_pimsim(tmp_path / "out.json.gz", narrow._chip)


def test_work_arrays_are_written_in_turn_and_read_at_once():
    matrix = bitline.load_chip("sram-cim").matrix
    # 3 heads of 100 columns make 12 arrays of 64 rows, which take the 4 work arrays 3 times.
    assert matrix.cost.streamed_cycles(3, 50, 64, 100) == 12 * 64 + 3 * 50 * 8


def test_weights_cannot_lie_in_work_arrays(exported):
    model, calib, *_ = exported("long")
    binary = bitline.compile(
        model, bitline.load_chip("sram-cim", {"mesh": [1, 1]}), calib=calib
    )._binary
    fewer = bitline.load_chip(
        "sram-cim", {"mesh": [1, 1], "matrix.arrays": 1 + max(a for _, a in binary.images)}
    )
    with pytest.raises(Fault, match="has rects there"):
        validate(replace(binary, chip=fewer))


class Attention(torch.nn.Module):
    """One layer, whose `weigh` goes from queries, keys, values and a mask to results."""

    def __init__(self, weigh):
        super().__init__()
        self.weigh, self.into = weigh, torch.nn.Linear(32, 96)
        self.norms = torch.nn.Sequential(torch.nn.LayerNorm(32), torch.nn.LayerNorm(32))

    def forward(self, x, mask):
        q, k, v = self.into(self.norms(x)).view(1, 12, 3, 2, 16).permute(2, 0, 3, 1, 4)
        return self.weigh(q, k, v, mask[:, None])


def attention(weigh, **options):
    """The ONNX model, data whose masks hide one query's keys whole, and PyTorch's outputs."""
    torch.manual_seed(0)
    module = Attention(weigh).eval()
    x, mask = torch.randn(8, 1, 12, 32), torch.rand(8, 1, 12, 12) < 0.6
    mask[:, :, 3] = False
    with torch.no_grad():
        wanted = torch.stack([module(*sample) for sample in zip(x, mask)]).numpy()
    model = to_onnx("the module", module, (x[0], mask[0]), **options)
    return model, {"x": x.numpy(), "mask": mask.numpy()}, wanted


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize(
    "weigh",
    [
        torch.nn.functional.scaled_dot_product_attention,  # becomes ONNX's own Attention
        lambda q, k, v, mask: (q @ k.mT).softmax(-1).masked_fill(~mask, 0) @ v,
        lambda q, k, v, mask: torch.where(mask, (q @ k.mT).softmax(-1), 0) @ v,
    ],
)
def test_attention_may_zero_weights_after_its_softmax(weigh):
    model, data, wanted = attention(weigh, opset_version=23)
    program = bitline.compile(model, "npu-edge", calib=data)
    assert any(node.name.endswith("/scaled") for node in program._debug.graph.nodes)
    assert error(program, data, wanted) < 0.03
    assert not result(program, data)[..., 3, :].any()
    assert_binary_equals_graph(program, data, limit=1)


def test_a_mean_that_cancels_is_no_fault_of_the_binary():
    """The second of two norms finds means of all but 0, which the order of the sum decides."""
    model, data, _ = attention(lambda q, k, v, _: (q @ k.mT).softmax(-1) @ v)
    assert_binary_equals_graph(bitline.compile(model, "npu-edge", calib=data), data, limit=1)


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize("hidden", [-1e4, -1e12, torch.finfo().min, -torch.inf])
def test_a_mask_of_any_size_works_without_floats(hidden):
    def weigh(q, k, v, mask):
        mask = mask | torch.eye(12, dtype=torch.bool)
        return (q @ k.mT / 2 + torch.where(mask, 0.0, hidden)).softmax(-1) @ v

    model, data, wanted = attention(weigh)
    assert error(bitline.compile(model, "npu-micro", calib=data), data, wanted) < 0.05


class Sparse(torch.nn.Module):
    """As in T5, few hidden values of a token are not 0, and some are far larger than the rest."""

    def __init__(self, activation):
        super().__init__()
        self.activation, self.norm = activation, torch.nn.LayerNorm(32)
        self.up, self.down = torch.nn.Linear(32, 1024), torch.nn.Linear(1024, 32)
        self.up.bias.data -= 1

    def forward(self, x):
        return self.down(self.activation(self.up(self.norm(x)))), (x @ x.mT).softmax(-1) @ x


@pytest.mark.parametrize(
    ("activation", "zero"), [(torch.relu, -128), (lambda x: torch.relu(x) ** 2, 0)]
)
def test_the_zeros_of_sparse_inputs_stay_exact(activation, zero):
    torch.manual_seed(0)
    module, calib = Sparse(activation), noise("x", 16, 32)(8, 0)
    program = bitline.compile(module, "npu-edge", calib=calib)
    graph = program._debug.graph
    (hidden,) = (x.inputs[0] for x in graph.nodes if x.macs and x.inputs[0].shape[-1] == 1024)
    steps = dict(trace(graph, {"x": calib["x"][:, None]}))[hidden]
    with torch.no_grad():
        x = torch.tensor(calib["x"])
        idle, wanted = module.up(module.norm(x)).numpy() < -0.1, module(x)[0].numpy()
    assert hidden.grid.zero == (zero,) and (steps[:, 0][idle] == zero).all()
    assert error(program, calib, wanted) < 0.03
