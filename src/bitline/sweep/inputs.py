"""A study's files: what workers get of them, and the key by which a result is found again."""

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from bitline._base.stored import stored_fields
from bitline.compiler.codegen.host import signature
from bitline.compiler.driver.request import Prepared, Request, prepare
from bitline.compiler.frontend.files import model_files
from bitline.compiler.frontend.zoo.inputs import digest_of_network, preparation_for
from bitline.compiler.frontend.zoo.recipes import recipe_of
from bitline.compiler.llm import files_beside, is_language_model
from bitline.compiler.llm.decoder import Decoder
from bitline.compiler.llm.source import open_source
from bitline.compiler.plan.options import CompileOptions
from bitline.data.companions import twin_folder
from bitline.data.frames import Sound
from bitline.data.images import Preparation
from bitline.data.loading import load_samples, opened
from bitline.data.pixels import is_image
from bitline.data.text import Tokenizer, read_tokens
from bitline.data.truth import Truth
from bitline.errors import BitlineError
from bitline.explore.scoring import check_for_text, float_outputs
from bitline.hardware.chip.complete import defaults
from bitline.hardware.chip.keys import describe, flatten
from bitline.hardware.isa.binary import Binary
from bitline.hardware.isa.instructions import Code
from bitline.metrics.choice import judges_of
from bitline.metrics.options import Scoring
from bitline.metrics.task import Task
from bitline.sweep.study import GridPoint, Study
from bitline.sweep.work import Exam, Shipment


def _digest(paths: Iterable[Path], root: Path) -> list[tuple[str, str]]:
    """Return the name and the SHA-256 of each file.

    Names within a folder count, since they order and label its images. The root's name does not.
    """
    digests = []
    folder = root if root.is_dir() else root.parent
    for path in paths:
        try:
            with open(path, "rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise BitlineError(f"cannot read {path}: {error.strerror}") from None
        digests.append(
            ("" if path == root else Path(os.path.relpath(path, folder)).as_posix(), digest)
        )
    return digests


def _of_data(path: Path | None) -> list[tuple[str, str]]:
    if path is None:
        return []
    inside = (file for file in path.rglob("*") if file.is_file() and not file.name.startswith("."))
    return _digest(sorted(inside) if path.is_dir() else [path], path)


def _of_model(study: Study) -> list[tuple[str, str]]:
    if recipe := recipe_of(study.model):
        return [(study.model, digest_of_network(recipe))]
    if not is_language_model(study.model):
        return _digest(model_files(Path(study.model)), Path(study.model))
    folder = open_source(study.model, study.needs_weights).folder
    if study.model.startswith("hf:"):  # the hub's cache names a folder by its revision
        return [(study.model, folder.name)]
    files = set(files_beside(str(folder)))
    if Path(study.model).is_file():
        files.add(Path(study.model))
    return _digest(sorted(files), folder)


def _label_paths(study: Study) -> list[Path]:
    """Return the files and folders outside the data from which labels may come."""
    if isinstance(study.scoring.labels, Path):
        return [study.scoring.labels]
    if study.scoring.metric is None or study.data is None or not study.data.is_dir():
        return []
    return [*filter(None, (twin_folder(study.data, name) for name in ("labels", "masks")))]


def check_apart(study: Study, folder: Path) -> None:
    """Refuse to put results in a folder that is read whole, where they would pass for data."""
    model = None if is_language_model(study.model) else Path(study.model)
    for path in filter(None, (model, study.calib, study.data, *_label_paths(study))):
        if path.is_dir() and Path(os.path.realpath(folder)).is_relative_to(path.resolve()):
            raise BitlineError(f"{folder} lies in {path}, which the study reads: choose another -o")


def fingerprint(study: Study) -> str:
    """Return a digest of all that the points share: the model, the data and their preparation."""
    calib = "random" if study.random_calib else _of_data(study.calib)
    files = _of_model(study), calib, _of_data(study.data)
    images = {key: value for key, value in stored_fields(study.images).items() if value}
    shared: list[Any] = [files, images, study.limit]
    if study.scoring != Scoring():
        labels = [*map(_of_data, _label_paths(study))] or study.scoring.labels
        shared.append(vars(study.scoring) | {"labels": labels})
    return hashlib.sha256(json.dumps(shared, default=str).encode()).hexdigest()


def point_key(shared: str, point: GridPoint) -> str:
    """Return the key by which a point's result is found again.

    The chip counts by its figures, derived ones included, and not by how its file gives them.
    """
    request = point.request
    assert request is not None
    keys = {k: x for k, x in flatten(describe(request.chip)) if defaults().get(k) != x}
    del keys["name"]
    # Of files, what they say counts, and not where they are.
    options = point.options.model_dump(exclude_defaults=True, exclude={"chip", "layers", "plan"})
    files = request.precisions, request.options.switches.by_layer, str(request.options.plan or "")
    if request.weight_bits.by_layer:
        options["layer_bits"] = request.weight_bits.by_layer
    if request.reading.states:
        options["states"] = sorted(request.reading.states)
    text = json.dumps([shared, keys, options, files, request.shapes], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _may_hold_images(path: Path | None) -> bool:
    return path is not None and (path.is_dir() or is_image(path))


def _opened(study: Study, path: Path | None) -> Any:
    if is_language_model(study.model):
        return path
    return opened(path, study.images if _may_hold_images(path) else Preparation())


def _test_data(study: Study, prepared: Prepared, request: Request) -> Any:
    """Return the study's test data, read. It is checked here once, and not by each worker."""
    if study.data is None:
        return None
    if isinstance(prepared, Decoder):
        check_for_text(study.scoring, None)
        if prepared.config.encoder_layers:
            raise BitlineError(
                "a model with an encoder has no perplexity, so its study takes no `data`"
            )
        assert prepared.contents is not None
        tokens = read_tokens(
            study.data, Tokenizer(prepared.contents.tokenizer, prepared.config.vocabulary)
        )
        return tokens[..., : study.limit * prepared.context if study.limit else None]
    if prepared.timing_only:
        raise BitlineError(
            "without `calib` a float model is for timing alone, and cannot be scored on `data`: "
            'give the study sample inputs as `calib`, or calib = "random" for synthetic ranges'
        )
    graph = prepared.graph
    inputs, outputs = (tuple(map(signature, ports)) for ports in (graph.inputs, graph.outputs))
    if isinstance(data := _opened(study, study.data), Sound):
        data = data.framed(prepared.sound)
    samples, y = load_samples(inputs, data, study.limit)
    outline = Binary(request.chip, Code((), ()), inputs, outputs)
    truth = Truth(data, inputs, samples, study.limit, y, study.scoring.labels)
    floats = float_outputs(graph, samples)
    task = Task(outline, samples, truth, study.scoring, floats, floats)
    return Exam(samples, tuple(judges_of(task)))


def shipment(study: Study, request: Request) -> Shipment:
    """Prepare the model and the data for all points that have this request's `preparation`."""
    paths = study.calib, study.data
    is_given = study.images != preparation_for(study.model)
    if is_given and not any(map(_may_hold_images, paths)):
        raise BitlineError("resize, mean and std are for a folder of images")
    # What the options rule out is one point's reason, and not that of all.
    plain = replace(request, options=CompileOptions())
    calib = "random" if study.random_calib else _opened(study, study.calib)
    prepared = prepare(study.model, calib, plain)
    if isinstance(prepared, Decoder):
        prepared.contents  # noqa: B018  # which are otherwise read when they are first needed
    return Shipment(prepared, _test_data(study, prepared, request))
