import io
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import bitline
from bitline import _torch_backend


def small_cnn(seed=0):
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(), nn.MaxPool2d(2)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8 * 3 * 3, 5))
    model(torch.randn(32, 3, 8, 8) * 3 + 1)  # gives the batch norm statistics of its own
    return model


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(10, 6), nn.Linear(4, 6)

    def forward(self, features, gain=1.0, ids=None):
        return self.mix(features) * gain + self.table(ids).sum(1), self.mix(features).relu()


def assert_close(got, wanted):
    got, wanted = np.asarray(got), wanted.detach().numpy()
    assert got.shape == wanted.shape
    assert np.linalg.norm(got - wanted) < 0.04 * np.linalg.norm(wanted)


IMAGES = torch.randn(16, 3, 8, 8, generator=torch.Generator().manual_seed(1))


def test_a_module_compiles_in_evaluation_mode_and_is_left_training():
    model = small_cnn()
    program = bitline.compile(model, "npu-edge", calib=IMAGES)
    assert all(part.training for part in model.modules())
    (y,) = program.run(IMAGES).values()
    assert_close(y, model.eval()(IMAGES))


def test_inputs_are_named_after_the_arguments_of_forward():
    model, data = TwoInputs(), {"ids": torch.randint(10, (20, 3)), "features": torch.randn(20, 4)}
    outputs = bitline.compile(model, "rram-mesh", calib=data).run(data, ideal=True)
    for got, wanted in zip(outputs.values(), model(**data), strict=True):
        assert_close(got, wanted)


def test_calibration_may_be_a_list_of_batches_in_any_float_type():
    batches = [x[None].to(torch.bfloat16).requires_grad_() for x in IMAGES]
    model = small_cnn().eval()
    (y,) = bitline.compile(model, "npu-edge", calib=batches).run(IMAGES).values()
    assert_close(y, model(IMAGES))


def test_a_module_without_an_example_says_what_to_give():
    with pytest.raises(bitline.BitlineError, match="give `calib` arrays or `shapes`"):
        bitline.compile(small_cnn(), "npu-edge")


def test_an_example_that_the_module_rejects_gives_its_reason():
    with pytest.raises(bitline.BitlineError, match="cannot export the module"):
        bitline.compile(small_cnn(), "npu-edge", calib=np.zeros((2, 5, 8, 8)))


@pytest.fixture(scope="module")
def archive():
    model, saved = small_cnn().eval(), io.BytesIO()
    free_batch = ({0: torch.export.Dim("batch")},)
    torch.export.save(torch.export.export(model, (IMAGES,), dynamic_shapes=free_batch), saved)
    return model, saved.getvalue()


def test_a_pt2_file_is_read_without_unpickling(archive, tmp_path, monkeypatch):
    model, data = archive
    (tmp_path / "m.pt2").write_bytes(data)
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("it unpickled"))
    (y,) = bitline.compile(tmp_path / "m.pt2", "npu-edge", calib=IMAGES).run(IMAGES).values()
    assert_close(y, model(IMAGES))


def test_a_pt2_file_with_pickled_weights_or_a_cut_is_refused(archive, tmp_path):
    with (
        zipfile.ZipFile(io.BytesIO(archive[1])) as old,
        zipfile.ZipFile(tmp_path / "pickled.pt2", "w") as new,
    ):
        for name in old.namelist():
            new.writestr(
                name, old.read(name).replace(b'"use_pickle": false', b'"use_pickle": true')
            )
    (tmp_path / "cut.pt2").write_bytes(archive[1][:1000])
    for name, reason in ("pickled.pt2", "pickled"), ("cut.pt2", "cut short"), ("m.pth", "pickle"):
        with pytest.raises(bitline.BitlineError, match=reason):
            bitline.compile(tmp_path / name, "npu-edge")


@pytest.mark.long
def test_torch_compile_compiles_once_for_each_shape_chip_and_set_of_weights():
    _torch_backend._compiled.clear()
    model, other = small_cnn().eval(), small_cnn(seed=5).eval()

    def programs_after(module, x, chip):
        options = {"chip": chip, "ideal": True}
        assert_close(torch.compile(module, backend="bitline", options=options)(x), module(x))
        return len(_torch_backend._compiled)

    assert programs_after(model, IMAGES[:8], "npu-edge") == 1
    assert programs_after(model, IMAGES[:8].flip(0), "npu-edge") == 1
    assert programs_after(other, IMAGES[:8], "npu-edge") == 2
    assert programs_after(model, IMAGES[:8], "rram-mesh") == 3
    assert programs_after(model, IMAGES[:3], "npu-edge") == 4


def test_torch_compile_takes_its_ranges_from_calib():
    model = small_cnn().eval()
    options = {"chip": "npu-edge", "calib": IMAGES[:15]}
    compiled = torch.compile(model, backend="bitline", options=options, dynamic=False)
    compiled(torch.zeros(2, 3, 8, 8))
    assert_close(compiled(IMAGES[:2]), model(IMAGES[:2]))


def on_the_chip(module, **options):
    torch._dynamo.reset()
    return torch.compile(module.eval(), backend="bitline", options={"chip": "npu-edge", **options})


@pytest.mark.parametrize("warm_up", [torch.zeros(4, 3, 8, 8), IMAGES[:4] / 50, IMAGES[:4] * 300])
def test_torch_compile_does_not_keep_the_ranges_of_a_warm_up(warm_up):
    _torch_backend._compiled.clear()
    model = small_cnn()
    compiled = on_the_chip(model, max_error=np.inf)
    compiled(warm_up)
    assert_close(compiled(IMAGES[4:8]), model(IMAGES[4:8]))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRU(4, 6, batch_first=True), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.cell(x)[0])


@pytest.mark.filterwarnings("error::bitline.BitlineWarning")
def test_torch_compile_runs_a_recurrent_layer_on_the_chip():
    _torch_backend._compiled.clear()
    torch.manual_seed(0)
    model, x = Recurrent(), torch.randn(2, 5, 4)
    assert_close(on_the_chip(model)(x), model(x))
    (compiled,) = _torch_backend._compiled.values()
    assert compiled.program.profile().macs_on_chip >= 2 * 5 * (3 * 6 * 4 + 6 * 3)


class PartlyCaptured(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.layers, self.hidden = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)]), hidden

    @torch.compiler.disable
    def on_the_cpu(self, x):
        return self.layers[self.hidden](x)

    def forward(self, x):
        if self.hidden == 0:
            return self.layers[1](self.on_the_cpu(x))
        return self.on_the_cpu(self.layers[0](x))


@pytest.mark.parametrize("hidden", [0, 1])
def test_torch_compile_says_when_a_layer_runs_on_the_cpu(hidden):
    with pytest.warns(bitline.BitlineWarning, match="runs on the CPU"):
        on_the_chip(PartlyCaptured(hidden))(IMAGES.reshape(-1, 4)[:8])


def test_torch_compile_says_when_an_operator_runs_on_the_host():
    class Sorted(nn.Linear):
        def forward(self, x):
            return super().forward(x).sort().values

    with pytest.warns(bitline.BitlineWarning, match="run on the CPU.*TopK"):
        on_the_chip(Sorted(4, 6))(IMAGES.reshape(-1, 4)[:8])
