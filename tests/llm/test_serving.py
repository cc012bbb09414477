"""Batches, experts' costs, the bound, and how tokens are drawn."""

import json

import numpy as np
import pytest
import torch
import transformers
from decoders import continued, decoder, generator, new_tokens, tokens

import bitline
from bitline.runtime.generation.rules import Sampling, chances

SMOLLM2 = {
    "model_type": "llama",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "num_hidden_layers": 3,  # of 30, with a tenth of its vocabulary
    "vocab_size": 4915,
    "max_position_embeddings": 8192,
}
CHAIN = {"mesh": [2, 2], "matrix.arrays": 8, "matrix.rows": 32, "matrix.cols": 128, "chips": 8}
CHAIN["memory.global.bytes_per_cycle"] = 2


def timed(tmp_path, table, chip="npu-edge", **options):
    (tmp_path / "config.json").write_text(json.dumps(table))
    return bitline.compile(tmp_path, chip, timing_only=True, **options).profile()


@pytest.mark.long_cases(keep_every=5)
@pytest.mark.parametrize(
    ("family", "changes", "chip"),
    [
        ("gpt2", {}, ("npu-edge", {})),
        ("llama", {}, ("sram-cim", CHAIN)),
        ("llama", {}, ("sram-cim", {"memory.shared.size": 8192, "memory.register.size": 512})),
        ("mistral", {"sliding_window": 4}, ("npu-multi", {"memory.shared.size": 16384})),
        ("mixtral", {}, ("npu-multi", {})),
    ],
)
def test_each_text_of_a_batch_is_as_it_would_be_alone(tmp_path, family, changes, chip):
    """They start at different positions, and the longest reaches the context's end first."""
    model = decoder(tmp_path, family, **changes)
    alone, together = (model.compile(*chip, batch=batch) for batch in (1, 5))
    prompts = [tokens(length, seed=length) for length in (3, 36, 1, 20, 9)]
    wanted = [new_tokens(alone, prompt, None)[:8] for prompt in prompts]
    made = generator(together)
    with pytest.warns(bitline.BitlineWarning, match="room for 5 more"):
        assert continued(made, prompts, 8) == wanted
    assert continued(made, [prompts[3], prompts[0]], 8) == [wanted[3], wanted[0]]
    assert model.error(together, tokens(1, 30)) < 0.12


def test_a_batch_shares_the_weights_that_stream(tmp_path):
    one, eight = (timed(tmp_path, SMOLLM2, context=128, batch=batch) for batch in (1, 8))
    assert eight.bound_throughput_per_s >= eight.throughput_per_s >= 6 * one.throughput_per_s
    best = timed(tmp_path, SMOLLM2, context=128, goal="throughput")
    assert (best.batch, best.throughput_per_s) == (8, eight.throughput_per_s)


def test_the_bound_counts_the_cache(tmp_path):
    profile = timed(tmp_path, SMOLLM2, context=8192)
    weights, cache = 3 * 576 * (960 + 576 + 3 * 1536) + 4915 * 576, 3 * 3 * 8192 * 2 * 68
    assert profile.bound_cycles == pytest.approx((weights + cache) / 8, rel=0.001)
    assert profile.bound_cycles <= profile.cycles <= 1.1 * profile.bound_cycles


def test_a_batch_fills_a_chain_with_launches(models):
    program = models["llama"].compile("sram-cim", CHAIN, batch=8)
    profile, made = program.profile(), generator(program)
    alone = models["llama"].compile("sram-cim", CHAIN, timing_only=True).profile()
    assert program._binary.language.serving.in_flight > 1
    assert profile.bound_throughput_per_s >= profile.throughput_per_s > 2 * alone.throughput_per_s
    continued(made, [tokens(28, seed=n) for n in range(8)], 12)
    assert made.speed().tokens_per_s == pytest.approx(profile.throughput_per_s, rel=0.2)


@pytest.mark.parametrize("chip", ["npu-edge", "sram-cim"])
def test_an_expert_that_is_not_chosen_costs_next_to_nothing(tmp_path, chip):
    table = SMOLLM2 | {"model_type": "mixtral", "num_hidden_layers": 1, "vocab_size": 512}
    two, every, only_two = (
        timed(
            tmp_path,
            table | {"num_local_experts": count, "num_experts_per_tok": chosen},
            chip,
            context=64,
        )
        for count, chosen in ((8, 2), (8, 8), (2, 2))
    )
    moving = [x.energy_uj - x.energy_by_part_uj["static"] for x in (two, every, only_two)]
    assert moving[0] == pytest.approx(moving[2], rel=0.02) and moving[0] < 0.4 * moving[1]
    assert two.bound_cycles <= two.cycles < 1.1 * only_two.cycles
    assert chip != "npu-edge" or two.cycles <= 0.4 * every.cycles


def test_generation_is_timed_by_the_experts_that_it_chose(tmp_path):
    """Texts that are all alike choose alike, where a profile takes each to choose others."""
    program = decoder(tmp_path, "mixtral", eos_token_id=None).compile("npu-edge", batch=4)
    rates = []
    for prompts in [tokens(30)] * 4, [tokens(30, seed=n) for n in range(4)]:
        continued(made := generator(program), prompts, 6)
        rates.append(made.speed().tokens_per_s)
    assert rates[0] > 1.3 * rates[1] > 1.3 * program.profile().throughput_per_s


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (0.5, 7, 1), (2, 0, 0.6), (0.8, 20, 0.9)]
)
def test_chances_are_those_of_transformers(temperature, top_k, top_p):
    scores = torch.as_tensor(np.random.default_rng(0).normal(0, 2, (1, 100)))
    ours = chances(scores[0].numpy(), Sampling(temperature, top_k, top_p))
    for warper in (
        transformers.TemperatureLogitsWarper(float(temperature)),
        transformers.TopKLogitsWarper(top_k or 100),
        transformers.TopPLogitsWarper(top_p),
    ):
        scores = warper(None, scores)
    np.testing.assert_allclose(ours, scores.softmax(1)[0], atol=1e-9)


def test_draws_follow_the_seed(models):
    program, prompts = models["llama"].compile(batch=2), [tokens(4)] * 2
    first, again, other = (
        continued(generator(program, temperature=1, seed=n), prompts, 12) for n in (1, 1, 2)
    )
    assert first == again != other and first[0] != first[1]
    greedy = continued(generator(program), prompts, 12)
    assert continued(generator(program, temperature=3, top_k=1), prompts, 12) == greedy


@pytest.mark.parametrize("window", [None, 4])
def test_a_cache_is_kept_as_far_as_the_text_is_the_same(tmp_path, window):
    """A ring has lost its older keys, so a text that is taken far back is fed again."""
    model = decoder(tmp_path, "mistral", sliding_window=window, eos_token_id=None)
    program = model.compile("sram-cim", {"memory.register.size": 512})
    made, prompt = generator(program), tokens(20).tolist()
    longer = prompt + continued(made, [prompt], 4)[0] + [7, 8]
    for text, fed in (longer, 3), ([*prompt[:12], 9], 13 if window else 1):
        assert continued(made, [text], 5)[0] == new_tokens(program, text, 5)
        assert made.fed_tokens == fed


def test_a_ring_remembers_what_it_lost_to_an_earlier_text(tmp_path):
    """Each text takes back less than a launch of the one before, and together they take more."""
    model = decoder(tmp_path, "mistral", sliding_window=6, eos_token_id=None)
    program, whole = model.compile("npu-edge", context=100), tokens(96).tolist()
    made, fed = generator(program), []
    for length in 96, 76, 56, 50:
        assert continued(made, [whole[:length]], 3)[0] == new_tokens(program, whole[:length], 3)
        fed.append(made.fed_tokens)
    assert fed == [96, 1, 56, 1]
