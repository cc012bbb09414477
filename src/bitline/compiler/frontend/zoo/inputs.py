"""What the compiler is given in the place of `zoo:NAME`. Any other model passes unchanged."""

import hashlib
import json
import wave
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from bitline._base.files import read_bytes
from bitline._base.progress import report
from bitline.compiler.frontend.hub import download
from bitline.compiler.frontend.zoo.recipes import FOLDER, PREFIX, Recipe, recipe_of
from bitline.data.card import Card
from bitline.data.images import Preparation
from bitline.data.loading import Folder, opened
from bitline.errors import BitlineError

if TYPE_CHECKING:
    from onnx import ModelProto

_ADVICE = "The library's models are fetched once, which needs the network"
_PICTURES = 24
_BABBLE_S = 14  # under half of Whisper's clip, so that the silence which pads one is there too
_MAX_CONFIG_BYTES = 1 << 24


def _fetched(name: str, file: str) -> Path:
    if not (path := download(name, [file], _ADVICE) / file).is_file():
        raise BitlineError(f"cannot get {file} of hf:{name}. {_ADVICE}")
    return path


def network_of(recipe: Recipe) -> "ModelProto":
    """Fetch a network's weights, and return it as ONNX."""
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    from bitline.compiler.frontend.zoo.networks import classifier

    if recipe.network is None or recipe.images is None:
        raise BitlineError(f"{PREFIX}{recipe.name} is a language model, and this takes a network")
    path = _fetched(recipe.weights, "model.safetensors")
    try:
        weights = load_file(path)
    except (SafetensorError, OSError) as error:
        raise BitlineError(f"cannot read {path}: {error}. Delete it to fetch it again") from None
    return classifier(weights, recipe.images["side"], **recipe.network)


def digest_of_network(recipe: Recipe) -> str:
    return hashlib.sha256(network_of(recipe).SerializeToString()).hexdigest()


def _class_names(name: str) -> tuple[str, ...]:
    path = _fetched(name, "config.json")
    try:
        names = json.loads(read_bytes(path, _MAX_CONFIG_BYTES))["id2label"]
        return tuple(str(names[str(number)]) for number in range(len(names)))
    except (ValueError, LookupError, TypeError):
        raise BitlineError(f"{path} has no id2label that names each class") from None


def card_for(model: Any) -> Card | None:
    """Return what a program keeps of its recipe."""
    if (recipe := recipe_of(model)) is None:
        return None
    labels = _class_names(recipe.labels) if recipe.labels else ()
    return Card(recipe.name, recipe.weights, recipe.licence, labels)


def resolved(model: Any) -> Any:
    """Name a language model as the hub does. A network keeps its name, which the reader knows."""
    recipe = recipe_of(model)
    return f"hf:{recipe.weights}" if recipe and recipe.network is None else model


def context_for(model: Any, given: int | None) -> int | None:
    recipe = recipe_of(model)
    return recipe.context if recipe and given is None else given


def max_error_for(model: Any, given: float | str | None) -> float | str | None:
    recipe = recipe_of(model)
    return recipe.max_error if recipe and given is None else given


def preparation_for(model: Any) -> Preparation:
    recipe = recipe_of(model)
    if recipe is None or (images := recipe.images) is None:
        return Preparation()
    return Preparation((images["resize"],), tuple(images["mean"]), tuple(images["std"]))


def data_for(model: Any, data: Any) -> Any:
    """Have images prepared as the recipe says, but for what the user has said."""
    if (usual := preparation_for(model)) == Preparation():
        return data
    data = opened(data)
    return Folder(data.path, data.preparation.over(usual)) if isinstance(data, Folder) else data


@cache
def _scratch() -> TemporaryDirectory[str]:
    """Return a folder that lasts as long as the process."""
    return TemporaryDirectory(prefix="bitline-zoo-")


@cache
def _pictures(side: int) -> Path:
    from PIL import Image

    from bitline.compiler.frontend.zoo.photos import collages

    report("Making pictures to calibrate on")
    folder = Path(_scratch().name, f"pictures-{side}")
    folder.mkdir(exist_ok=True)
    for number, pixels in enumerate(collages(_PICTURES, side)):
        Image.fromarray(pixels).save(folder / f"{number:02}.bmp")
    return folder


@cache
def _speech() -> Path:
    from bitline.compiler.frontend.zoo.babble import RATE_HZ, babble

    path = Path(_scratch().name, "babble.wav")
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE_HZ, 0, "NONE", ""))
        file.writeframes((babble(_BABBLE_S, seed=0) * 32767).astype("<i2").tobytes())
    return path


def own_data(recipe: Recipe) -> Path:
    """Return a file or folder of samples that are made here, and need nothing from the user."""
    if recipe.calibration == "photos":
        assert recipe.images
        return _pictures(recipe.images["resize"])
    return _speech() if recipe.calibration == "babble" else FOLDER / "prose.txt"


def pictures_for(model: Any) -> Path | None:
    """Return the folder of pictures that calibrates a model of the library, if it takes images."""
    recipe = recipe_of(model)
    return own_data(recipe) if recipe and recipe.images else None


def calibration_for(model: Any, calib: Any) -> Any:
    """Return the user's samples, or else the recipe's own."""
    if (recipe := recipe_of(model)) is None or (isinstance(calib, str) and calib == "random"):
        return calib
    return data_for(model, own_data(recipe) if calib is None else calib)
