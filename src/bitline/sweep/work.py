"""One point's work, which a worker does with nothing but what it is sent."""

import pickle
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from bitline._base.version import exact_version
from bitline._program import Program, execute
from bitline.compiler.driver.finishing import finish
from bitline.compiler.driver.network import Network
from bitline.compiler.driver.remedy_search import missed_bound
from bitline.compiler.driver.request import Prepared, Request
from bitline.compiler.graph.nodes import Graph
from bitline.data.samples import Samples
from bitline.errors import BitlineError, DoesNotFit
from bitline.explore.scoring import (
    Chips,
    Scorer,
    figure_of,
    network_scorer,
    text_scorer,
    trial_chips,
)
from bitline.hardware.isa.container import pack
from bitline.metrics.task import Judge, Verdict, is_stream
from bitline.runtime.caveats import caveats
from bitline.runtime.conditions import conditions_of
from bitline.runtime.generation.speed import stated_speed
from bitline.sim.analog import Conditions
from bitline.sweep.accuracy import Scatter, interval, scatter_of, unit_scores
from bitline.sweep.results import DETAIL, DOES_NOT_FIT, INVALID, OK, SAMPLES, PointResult
from bitline.sweep.study import PointOptions


@dataclass(frozen=True)
class Exam:
    """An exam is test data, with the judges that hold its right answers."""

    samples: Samples
    judges: tuple[Judge, ...]


@dataclass(frozen=True)
class Shipment:
    """A shipment is what workers are sent once for many points: the model and the test data."""

    prepared: Prepared
    data: Any  # an Exam, tokens, or None


def packed(shipment: Shipment) -> bytes:
    """Pickle a shipment. Nodes go first and in order, so pickle follows no deep chain of inputs."""
    graphs: tuple[Graph, ...] = ()
    if isinstance(network := shipment.prepared, Network):
        graphs = network.graph, network.quantized.calibration.graph, network.quantized.graph
        graphs += (network.window,) if network.window else ()
    return pickle.dumps(([graph.nodes for graph in graphs], shipment))


@lru_cache(maxsize=2)
def _unpacked(blob: bytes) -> Shipment:
    shipment: Shipment = pickle.loads(blob)[1]
    return shipment


def _accuracy(
    scorer: Scorer, chips: Chips, by_blocks: bool
) -> tuple[dict[str, float], dict[str, Scatter]]:
    """Return each score with its deviation and its interval, and how each scatters."""
    verdicts = defaultdict[str, list[Verdict]](list)
    units = defaultdict[str, list[Any]](list)
    for chip in dict.fromkeys(chips):  # an ideal chip's trials are all alike
        outputs = scorer.output(chip)
        for judge in scorer.judges:
            verdict = judge.verdict(outputs)
            units[judge.measure.key].append(unit_scores(verdict, scorer.count, by_blocks))
            verdicts[judge.measure.key].append(Verdict(verdict.score, details=verdict.details))
    figures, scatter = dict[str, float](), dict[str, Scatter]()
    for judge in scorer.judges:
        key = judge.measure.key
        figure = figure_of(judge, verdicts[key])
        figures |= {key: figure.mean, f"{key}_std": figure.spread}
        figures |= {DETAIL + name: value for name, value in figure.details.items()}
        if scorer.count == 1 or any(row is None for row in units[key]):
            continue
        scores = np.array(units[key])
        scatter[key] = scatter_of(scores, scorer.count)
        if ends := interval(key, figure.mean, scores, scorer.count):
            figures[f"{key}_low"], figures[f"{key}_high"] = ends
    return figures, scatter


def _figures(shipment: Shipment, request: Request, options: PointOptions) -> PointResult:
    compiled = finish(shipment.prepared, request, partial(execute, threads=1))
    program, missed = Program(pack(*compiled)), missed_bound(compiled)
    profile = program.profile()
    keys = "latency_us", "energy_uj", "area_mm2", "throughput_per_s", "cycles"
    figures = {key: profile[key] for key in (*keys, "cores_used", "arrays_used")}
    figures["energy_low_uj"], figures["energy_high_uj"] = profile.energy_range_uj
    on_host = tuple(f"{op.op} {op.node}" for op in profile.host_ops)
    figures |= {"host_ops": len(on_host), "host_macs": profile.macs - profile.macs_on_chip}
    if program._binary.language:
        figures |= asdict(stated_speed(program._chip))
    if shipment.data is None:
        return PointResult(OK, figures=figures, warnings=tuple(missed), on_host=on_host)
    first = conditions_of(request.chip, options.ideal, options.seed, options.age, options.service)
    if isinstance(exam := shipment.data, Exam):
        scorer = network_scorer(program, exam.samples, exam.judges)
        by_blocks = is_stream(program._binary, exam.samples)
    else:
        scorer, by_blocks = text_scorer(program, shipment.data, None), False
    scores, scatter = _accuracy(scorer, trial_chips(first, options.trials), by_blocks)
    figures |= scores | {SAMPLES: scorer.count}
    doubts = [*caveats(program._binary, scorer.samples, options.ideal, first or Conditions())]
    doubts += missed
    if (main := scorer.judges[0]).against == "float model":
        doubts.append(
            f"without labels for it, {main.measure.title} is agreement with the float model"
        )
    return PointResult(
        OK, figures=figures, warnings=tuple(doubts), on_host=on_host, scatter=scatter
    )


def run_point(job: tuple[Request, PointOptions], blob: bytes, release: str) -> PointResult:
    """Compile, time and score one point on a worker, which must have the sweep's version."""
    if exact_version() != release:
        raise RuntimeError(f"a worker has Bitline {exact_version()}, and the sweep {release}")
    try:
        # A worker has one core to itself, and more threads could change the order of a sum.
        with threadpool_limits(1):
            result = _figures(_unpacked(blob), *job)
    except BitlineError as error:
        result = PointResult(DOES_NOT_FIT if isinstance(error, DoesNotFit) else INVALID, str(error))
    return replace(result, bitline=release)
