from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import bitline
from bitline.data.images import Preparation, read_folder
from bitline.data.loading import opened
from bitline.hardware.isa.binary import Port

LAST, FIRST = Port("in", (1, 4, 6, 3), "float32", 0), Port("in", (1, 3, 4, 6), "float32", 0)
NAMES = ["b, 1.png", "a.PNG", "c.JPG", "d.png"]


@pytest.fixture
def folder(tmp_path):
    Image.new("RGB", (12, 8), (255, 0, 51)).save(tmp_path / NAMES[0])
    Image.new("RGBA", (6, 4), (0, 255, 0, 128)).save(tmp_path / NAMES[1])
    Image.new("L", (9, 30), 102).save(tmp_path / NAMES[2], "JPEG")
    Image.fromarray(np.full((4, 6), 51 * 257, np.uint16)).save(tmp_path / NAMES[3])
    for stray in "notes.txt", "._c.JPG", ".DS_Store", "Thumbs.db":
        (tmp_path / stray).write_text("not an image")
    (tmp_path / "more.png").mkdir()
    return tmp_path


def read(folder, port=LAST, **how):
    return read_folder(folder, [port], Preparation(**how), None)


def test_images_of_any_mode_are_read_in_the_order_of_their_names(folder):
    x = read(folder)["in"]
    assert x.shape == (4, 4, 6, 3)
    assert np.allclose(x[:, 2, 3], [[0, 1, 0], [1, 0, 0.2], [0.4] * 3, [0.2] * 3])
    assert np.array_equal(read(folder, FIRST)["in"], x.transpose(0, 3, 1, 2))


def test_mean_and_std_may_be_in_either_unit(folder):
    wanted = (read(folder)["in"] - 0.4) / 0.2
    assert np.allclose(read(folder, mean=(0.4,), std=(0.2,) * 3)["in"], wanted, atol=1e-6)
    assert np.allclose(read(folder, mean=(102,) * 3, std=(51,))["in"], wanted, atol=1e-6)


def test_a_model_that_takes_bytes_gets_the_pixels(folder):
    assert read(folder, replace(LAST, dtype="uint8"))["in"][1, 0, 0].tolist() == [255, 0, 51]
    assert read(folder, replace(LAST, dtype="int8"))["in"][1, 0, 0].tolist() == [127, -128, -77]


def test_the_short_side_is_resized_and_the_centre_cropped(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(8, 12, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    assert np.allclose(read(tmp_path, resize=(8,))["in"][0] * 255, pixels[2:6, 3:9])
    with pytest.raises(bitline.BitlineError, match="the model takes 4 x 6"):
        read(tmp_path, resize=(2,))


@pytest.mark.parametrize(
    "text",
    [
        'file,label\n"b, 1.png",3\na.PNG,0\nc.JPG,12\nd.png,1\n',
        "\ufefffile;label\r\nb, 1.png;3\r\n\r\na.PNG;0\r\nc.JPG;12\r\nd.png;1\r\n;\r\n",
        ',file,label\n0,"b, 1.png",3\n1,./a.PNG,0\n2,.\\c.JPG,12\n3,d.png,1\n',
        "label;file\n3;b, 1.png\n0;a.PNG\n12;c.JPG\n1;d.png\n",
        "b, 1.png\t3\ra.PNG\t0\rc.JPG\t12.0\rd.png\t1",
        '\n"file", "label"\n"b, 1.png", "3"\na.PNG , 0,\nc.JPG,12\nd.png,1\n\n',
        "file;fold;label\nb, 1.png;1;3\na.PNG;2;0\nc.JPG;1;12\nd.png;2;1\n",
        "Class ID;fold;Image\n3;1;b, 1.png\n0;2;a.PNG\n12;1;c.JPG\n1;2;d.png\n",
        "file;width;digit\nb, 1.png;12;3\na.PNG;6;0\nc.JPG;9;12\nd.png;6;1\n",
        "file;class;class_id\nb, 1.png;cat;3\na.PNG;dog;0\nc.JPG;ant;12\nd.png;bee;1\n",
        "B, 1.png;3.0e+00\na.png;0.0e+00\nc.jpg;1.2e+01\nd.png;1.0e+00\n",
        "b, 1.png;cat;3\na.PNG;dog;0\nc.JPG;ant;12\nd.png;bee;1\n",
        "sep=;\r\nfile;label\r\nb, 1.png;3\r\na.PNG;0\r\nc.JPG;12\r\nd.png;1\r\n",
        "Test set, 2024\n\nfile;fold;label\nb, 1.png;1;3\na.PNG;2;0\nc.JPG;1;12\nd.png;2;1\n",
        "# by hand\nfile|label\nb, 1.png|3\na.PNG|0\nfile|label\nc.JPG|12,0\nd.png|1\n",
    ],
)
def test_labels_as_people_save_them(folder, text):
    (folder / "labels.csv").write_bytes(text.encode())
    data = read(folder)
    assert data["y"].tolist() == [3, 0, 12, 1]
    assert np.allclose(data["in"][0, 0, 0], [1, 0, 0.2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\na.PNG\n", "line 2: expected an image's name and its label"),
        ("a.PNG,1\na.PNG,2\n", "already has another label"),
        ("a.PNG,1\ngone.png,2\n", "gone.png: No such file"),
        ("a.PNG,1\n._c.JPG,2\n", "cannot read the image"),
    ],
)
@pytest.mark.filterwarnings("ignore::bitline.BitlineWarning")
def test_bad_labels_are_explained(folder, text, message):
    (folder / "labels.csv").write_text(text)
    with pytest.raises(bitline.BitlineError, match=message):
        read(folder)


def test_a_name_is_found_however_its_accents_are_encoded(tmp_path):
    Image.new("RGB", (6, 4)).save(tmp_path / "cafe\u0301.png")
    (tmp_path / "labels.csv").write_text("caf\u00e9.png,7\n", "utf-8")
    assert read(tmp_path)["y"].tolist() == [7]


def test_images_without_a_label_are_left_out_with_a_warning(folder):
    (folder / "labels.csv").write_text("a.PNG,1\n")
    with pytest.warns(bitline.BitlineWarning, match="does not list 3 of the images"):
        assert len(read(folder)["in"]) == 1


def test_a_mean_above_one_is_said_to_be_for_pixels_up_to_255(folder):
    with pytest.warns(bitline.BitlineWarning, match=r"pixels of 0\.\.255"):
        opened(folder, Preparation(mean=(1.5,)))


def test_a_flag_leaves_the_rest_of_the_stored_preparation():
    stored = Preparation((32,), (0.5,), (0.25,))
    assert Preparation(resize=(40,)).over(stored) == Preparation((40,), (0.5,), (0.25,))
    assert Preparation(mean=(128,)).over(stored) == Preparation((32,), (128,), ())


RAMP = np.arange(24).reshape(4, 6) * 11


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("a.tif", RAMP.astype(np.int32)),
        ("a.tif", RAMP.astype(np.int32) * 257),
        ("a.tif", RAMP.astype(np.uint16)),
        ("a.tif", RAMP.astype(np.float32)),
        ("a.tif", RAMP.astype(np.float32) / 255),
        ("a.tif", (RAMP * 257).astype(">u2")),
        ("a.png", RAMP.astype(np.uint16)),
        ("a.png", RAMP.astype(np.uint16) * 257),
    ],
)
def test_wide_pixels_give_the_picture_that_8_bits_do(tmp_path, name, pixels):
    Image.fromarray(pixels).save(tmp_path / name)
    assert np.allclose(read(tmp_path)["in"][0, :, :, 1] * 255, RAMP)


def test_a_dark_image_among_bright_ones_stays_dark(tmp_path):
    Image.fromarray(np.full((4, 6), 200, np.uint16)).save(tmp_path / "a.png")
    Image.fromarray(np.full((4, 6), 65535, np.uint16)).save(tmp_path / "b.png")
    assert np.allclose(read(tmp_path)["in"][:, 0, 0, 0] * 255, [1, 255])


@pytest.mark.parametrize("pixels", [RAMP.astype(np.uint16) * 16, RAMP.astype(np.float32) - 100])
def test_pixels_whose_white_is_unknown_are_refused(tmp_path, pixels):
    Image.fromarray(pixels).save(tmp_path / "a.tif")
    with pytest.raises(bitline.BitlineError, match=r"white (is|are) unknown"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("name", "kind"), [("b.jfif", "JPEG"), ("b.avif", "AVIF"), ("b.tga", "TGA"), ("b", "PNG")]
)
def test_no_image_is_passed_over_for_its_name(tmp_path, name, kind):
    Image.new("RGB", (6, 4)).save(tmp_path / "a.png")
    Image.new("RGB", (6, 4), (102, 102, 102)).save(tmp_path / name, kind)
    assert np.allclose(read(tmp_path)["in"][:, 0, 0, 0], [0, 0.4], atol=0.01)


def test_an_image_that_pillow_cannot_read_is_refused_by_name(folder):
    (folder / "phone.heic").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(bitline.BitlineError, match=r"phone\.heic"):
        read(folder)


def test_images_in_subfolders_are_not_passed_over_in_silence(folder):
    Image.new("RGB", (6, 4)).save(folder / "more.png" / "e.png")
    with pytest.warns(bitline.BitlineWarning, match="subfolders"):
        read(folder)


def test_a_picture_that_is_all_in_its_transparency_is_refused(tmp_path):
    pixels = np.zeros((4, 6, 4), np.uint8)
    pixels[..., 3] = RAMP
    Image.fromarray(pixels).save(tmp_path / "a.png")
    with pytest.raises(bitline.BitlineError, match="save it on a background"):
        read(tmp_path)
