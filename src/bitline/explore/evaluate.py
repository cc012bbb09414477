"""`Program.evaluate`, and what it returns."""

from collections.abc import Mapping
from dataclasses import dataclass

from bitline.explore.explain import Cost, explain
from bitline.explore.jobs import Runnable
from bitline.explore.scoring import Scorer, trial_chips
from bitline.metrics.options import Scoring
from bitline.metrics.task import Against
from bitline.sim.analog import Conditions


@dataclass(frozen=True)
class Evaluation:
    """A program's score. The attributes have the names that `evaluate --json` uses."""

    metric: str
    score: float  # the mean over the chips
    score_std: float
    scores: tuple[float, ...]  # of each chip
    against: Against
    lower_is_better: bool
    samples: int
    trials: int
    details: Mapping[str, float]  # what else this metric finds, such as the threshold that it took
    float_score: float | None = None  # with a model, unless that is what the score is against
    # These three come with `explain`.
    ideal_score: float | None = None
    sources: tuple[Cost, ...] = ()
    layers: tuple[Cost, ...] = ()


def metric_name(options: Scoring, scorer: Scorer) -> str:
    """Return the metric's name as the user wrote it, or else that of the one which was chosen."""
    return options.metric if isinstance(options.metric, str) else scorer.judges[0].measure.key


def evaluation(
    program: Runnable,
    scorer: Scorer,
    options: Scoring,
    first: Conditions | None,
    trials: int,
    explains: bool,
) -> Evaluation:
    """Score `trials` chips from the `first` on."""
    chips = trial_chips(first, trials)
    found = None
    if explains:
        names = program._debug.optional_facts.layer_names
        found = explain(program._binary, names, [*filter(None, chips)], scorer)
    figure = scorer(chips)[0]
    return Evaluation(
        metric=metric_name(options, scorer),
        score=figure.mean,
        score_std=figure.spread,
        scores=figure.scores,
        against=figure.judge.against,
        lower_is_better=figure.judge.measure.is_lower_better,
        samples=scorer.count,
        trials=trials,
        details=figure.details,
        float_score=scorer.float_score(),
        ideal_score=found.ideal_score if found else None,
        sources=tuple(found.sources) if found else (),
        layers=tuple(found.layers) if found else (),
    )
