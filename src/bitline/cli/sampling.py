"""The flags and the figures that `generate` and `chat` share."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bitline.cli.terminal import figure

if TYPE_CHECKING:  # Numba is slow to import
    from bitline.runtime.generation.replies import Reply
    from bitline.runtime.generation.rules import Sampling
    from bitline.runtime.generation.speed import Speed

_PANEL = "Choosing tokens"
Temperature = Annotated[
    float | None,
    typer.Option(
        help="Draw tokens by chance. Default: 0, the likeliest, or 1 with --top-k or --top-p.",
        rich_help_panel=_PANEL,
    ),
]
TopK = Annotated[
    int | None, typer.Option(help="Draw from so many of the likeliest.", rich_help_panel=_PANEL)
]
TopP = Annotated[
    float | None,
    typer.Option(help="Draw from the likeliest whose chances reach this.", rich_help_panel=_PANEL),
]
Stops = Annotated[
    list[str] | None,
    typer.Option("--stop", help="End before this text. Repeatable.", rich_help_panel=_PANEL),
]
Seed = Annotated[
    int, typer.Option(min=0, help="Picks the draws, and the manufactured chip if it is analog.")
]


def sampling_of(
    temperature: float | None, top_k: int | None, top_p: float | None, seed: int
) -> Sampling:
    from bitline.runtime.generation.rules import Sampling

    if temperature is None:
        temperature = 0.0 if top_k is None and top_p is None else 1.0
    return Sampling(temperature, top_k or 0, 1.0 if top_p is None else top_p, seed)


def reply_fields(reply: Reply) -> dict[str, Any]:
    return asdict(reply) | {"prompt_tokens": len(reply.prompt_token_ids)}


def speed_text(speed: Speed, texts: int = 1) -> str:
    together = f" for {texts} texts together" if texts > 1 else ""
    return (
        f"Simulated: the first token after {figure(speed.first_token_ms)} ms, then "
        f"{figure(speed.tokens_per_s)} tokens a second{together} "
        f"at {figure(speed.energy_per_token_uj)} uJ each"
    )
