"""`bitline evaluate`: score a program on data, against labels or against its float model."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

import typer

import bitline
from bitline._program import MAX_THREADS
from bitline.cli import options, scoring, terminal
from bitline.explore.crews import crew_of
from bitline.explore.evaluate import metric_name
from bitline.explore.explain import Cost, Explanation, check_explainable, explain
from bitline.explore.scoring import Figure, Scorer, scorer, trial_chips
from bitline.metrics.measures import Measure, detail_texts
from bitline.metrics.options import Scoring
from bitline.metrics.task import Judge
from bitline.runtime.conditions import Service

_MODEL = "The float model, to score beside the program or, without labels, to agree with."
_AGES = "Time since programming, such as 1d. Repeat it, or write 1h,1d,1y, for several."
_THREADS = "Threads, each with its own samples. By default there is one for each core."
_SCHEDULER = "A Dask scheduler, over whose workers to spread the samples and trials."
_EXPLAIN = "Rank error sources and layers by the accuracy that each costs, at the first age."


def _own_key(judge: Judge) -> str | None:
    """Return the key under which JSON has a score even without --metric, if it has one."""
    is_usual = judge.measure.key in ("top1", "mse", "perplexity") and judge.against != "float model"
    return judge.measure.key if is_usual else None


def _age_json(figures: Sequence[Figure], count: int, metric: str | None) -> dict[str, Any]:
    """Return the figures of one age. `metric` is None unless --metric or --model is given."""
    main = figures[0]
    found: dict[str, Any] = {"samples": count, "trials": len(main.scores)}
    for figure in figures:
        if key := _own_key(figure.judge):
            found |= {key: figure.mean, f"{key}_std": figure.spread}
    if metric is None:
        return found
    found |= {"metric": metric, "score": main.mean, "score_std": main.spread, "scores": main.scores}
    is_lower_better = main.judge.measure.is_lower_better
    found |= {"against": main.judge.against, "lower_is_better": is_lower_better}
    return found | {"details": main.details}


def _explanation_json(explanation: Explanation, judge: Judge) -> dict[str, Any]:
    found = asdict(explanation)
    if _own_key(judge) == "top1":
        found["ideal_top1"] = explanation.ideal_score
        for cost in (*found["sources"], *found["layers"]):
            cost["top1_loss"] = cost["score_loss"]
    return found


def _say_figure(figure: Figure, scores: Scorer, age: str | None) -> None:
    measure, trials = figure.judge.measure, len(figure.scores)
    text = "{:.2f}".format if measure.key == "perplexity" else measure.text
    unit = "windows" if scores.samples is None else "samples"
    line = f"{figure.judge.title} {text(figure.mean)} on {scores.count} {unit}"
    if trials > 1:
        line += f", deviation {text(figure.spread)} over {trials} trials"
    terminal.say(f"at {age}: {line}" if age else line)
    if figure.details:
        terminal.say(f"  {', '.join(detail_texts(figure.details))}")


def _loss_text(measure: Measure, loss: float) -> str:
    if measure.unit == "amount":
        return terminal.figure(loss)
    return f"{100 * loss:.2f}" if measure.unit == "share" else f"{loss:.2f}"


def _say_costs(kind: str, costs: Sequence[Cost], measure: Measure) -> None:
    terminal.say()
    heading = {"share": "points lost", "decibels": "dB lost"}.get(measure.unit, "rise")
    rows = ([c.name, _loss_text(measure, c.score_loss), f"{c.output_error:.1%}"] for c in costs)
    terminal.table([f"{kind}, alone", heading, "output error"], rows)


def _say_explanation(explanation: Explanation, judge: Judge) -> None:
    terminal.say(f"{judge.title} {judge.measure.text(explanation.ideal_score)} on an ideal chip")
    _say_costs("source", explanation.sources, judge.measure)
    _say_costs("layer", explanation.layers, judge.measure)
    if explanation.layers:
        terminal.say(f"\nThe weakest layer is {explanation.layers[0].name}")


def command(
    program: options.ProgramFile,
    data: options.Data,
    model: Annotated[str | None, typer.Option(help=_MODEL)] = None,
    ideal: options.Ideal = False,
    trials: options.Trials = 1,
    seed: options.Seed = 0,
    age: Annotated[list[str] | None, typer.Option(help=_AGES)] = None,
    celsius: options.Celsius = None,
    trim_age: options.TrimAge = None,
    trim_celsius: options.TrimCelsius = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Use only the first samples, or windows of text.")
    ] = None,
    explains: Annotated[bool, typer.Option("--explain", help=_EXPLAIN)] = False,
    threads: Annotated[int | None, typer.Option(min=1, max=MAX_THREADS, help=_THREADS)] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help=_SCHEDULER)] = None,
    target: options.Target = "virtual",
    waves: options.Waves = None,
    metric: scoring.Metric = None,
    labels: scoring.Labels = None,
    output_name: scoring.OutputName = None,
    decoder: scoring.Decoder = None,
    threshold: scoring.Threshold = None,
    positive: scoring.Positive = None,
    at: scoring.At = None,
    frame_ms: scoring.FrameMs = None,
    cooldown_ms: scoring.CooldownMs = None,
    resize: options.Resize = None,
    mean: options.Mean = None,
    std: options.Std = None,
    hop: options.Hop = None,
    as_json: options.Json = False,
) -> None:
    asked = Scoring(
        metric, labels, output_name, decoder, threshold, positive, at, frame_ms, cooldown_ms
    )
    if waves:
        options.check_output(waves, program, data, labels, model=model)
    service = Service(celsius, trim_age, trim_celsius)
    options.check_target(
        target,
        waves,
        trials=trials > 1,
        age=age,
        explain=explains,
        scheduler=scheduler,
        **service.given(),
    )
    ages = options.ages(age)
    counts: dict[str, int] = {}
    with terminal.progress(), ExitStack() as stack:
        loaded = bitline.load(program)
        binary = loaded._binary
        if explains:
            check_explainable(binary, ideal)
        inputs = (
            data if binary.language else options.data(data, resize, mean, std, hop, defers=True)
        )
        crew = stack.enter_context(crew_of(loaded, threads, scheduler))
        runs = trials * len(ages) + explains
        virtual = partial(scorer, loaded, inputs, limit, asked, model, crew, runs)
        if target == "virtual":
            scores = virtual()
        else:
            from bitline.rtl.targets import scorer_on

            scores, counts = scorer_on(target, loaded, virtual, ideal, waves)
        explanation = None
        chips = [
            trial_chips(loaded._conditions(scores.samples, ideal, seed, one_age, service), trials)
            for one_age in ages
        ]
        if explains:
            names = loaded._debug.optional_facts.layer_names
            explanation = explain(binary, names, [*filter(None, chips[0])], scores)
        results, float_score = scores.figures(chips), scores.float_score()
    judge = scores.judges[0]
    if as_json:
        name = metric_name(asked, scores) if metric or model else None
        by_age = [_age_json(figures, scores.count, name) for figures in results]
        found = by_age[0] | {"ages": [{"age": x or "0s"} | each for x, each in zip(ages, by_age)]}
        if float_score is not None:
            found["float_score"] = float_score
        explained = _explanation_json(explanation, judge) if explanation else {}
        terminal.say_json(found | explained | counts)
        return
    for one_age, figures in zip(ages, results):
        for figure in figures:
            _say_figure(figure, scores, one_age)
    if float_score is not None:
        terminal.say(f"{judge.title} {judge.measure.text(float_score)} for the float model")
    terminal.say_counts(counts)
    if explanation:
        _say_explanation(explanation, judge)
