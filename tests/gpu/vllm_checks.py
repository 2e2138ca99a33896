#!/usr/bin/env python3
"""Tests the library in BUILD_DIR under unmodified vLLM, on a GPU, over the lab's emulated RDMA.

It starts MPS itself. docs/development.md says what each check proves.
"""

import argparse
import math
import statistics
import sys
import time
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "bench"))

import serving
from serving import ROUNDING_AT_MOST, root_mean_square
from serving_client import Text, prompts
from serving_lab import Fault
from serving_models import EXPERTS, SMALL
from serving_server import Shape, on_braid, on_nccl, say, started

SHAPES = {
    shape.name: shape
    for shape in (
        Shape(SMALL, tensor=2),
        Shape(SMALL, pipeline=2),
        Shape(EXPERTS, tensor=2),
        Shape(SMALL, tensor=4),
        Shape(SMALL, tensor=2, pipeline=2),
    )
}
PULLED = ("tp2", "tp4")

PROMPT_LENGTHS = (7, 100, 1000, 3000)  # vLLM takes the last in two steps.
SCORED = {8: 16, 64: 8, 200: 4, 512: 6}  # How many prompts, by their length.
SAMPLED = {1: 384, 4: 128, 12: 96}  # The tokens that each sequence generates, by batch size.
STANDARD_ERRORS = 4

CABLE = "0.0"
LAYER_STEPS = 12288  # A request of this many layers x tokens lasts a few seconds.
TOKENS_BEFORE_PULL = 16
MENDING_SECONDS = 30


def expect_same(found, wanted, whose):
    pairs = zip(found.tokens, found.logprobs, strict=True)
    others = zip(wanted.tokens, wanted.logprobs, strict=True)
    for place, (own, other) in enumerate(zip(pairs, others, strict=True)):
        if own != other:
            raise Fault(f"at place {place}, token and logprob are {own}, and {whose} {other}")


def expect_no_further(errors, nccl_errors):
    """Two libraries that round equally well come out ahead by turns, so chance is allowed for.

    The allowance comes from NCCL's errors alone, so that wild ones of Braid's cannot widen it.
    """
    own, nccl = root_mean_square(errors), root_mean_square(nccl_errors)
    variance = statistics.variance(error**2 for error in nccl_errors)
    chance = math.sqrt(variance / len(errors) + variance / len(nccl_errors))
    limit = math.sqrt(nccl**2 + STANDARD_ERRORS * chance)
    seen = f"{own:.5f} from one rank's, NCCL {nccl:.5f}, limit {limit:.5f}, in {len(errors)} places"
    if not nccl <= ROUNDING_AT_MOST:
        raise Fault(f"NCCL is itself too far off to judge by: {seen}")
    if not own <= limit:
        raise Fault(seen)
    return seen


class Trial:
    """One shape's servers. A check raises Fault, or returns what it saw."""

    def __init__(self, shape, servers, options):
        self.shape, self.model, self.options = shape, shape.model, options
        self.servers = [servers[recipe] for recipe in self.recipes(shape, options)]
        self.braid, self.nccl = self.servers[:2]
        self.serves, self.verdicts = False, []

    @staticmethod
    def recipes(shape, options):
        recipes = [on_braid(shape), on_nccl(shape, options.tunings[0])]
        return recipes + [on_nccl(Shape(shape.model), "plain")] * (shape.tensor > 2)

    def passes(self, check):
        name = f"{self.shape.name}: {check.__name__}"
        try:
            say(f"ok      {name}: {check()}")
        except Exception as error:
            why = str(error) if isinstance(error, Fault) else traceback.format_exc()
            shown = [line for server in self.servers for line in server.explain()]
            say("\n".join([f"FAILED  {name}: {why}", *shown]))
            self.verdicts.append((name, False))
            return False
        self.verdicts.append((name, True))
        return True

    def on_both(self, ask):
        return [ask(server.client) for server in (self.braid, self.nccl)]

    def braid_serves_over_rdma(self):
        self.braid.await_start(self.options.start_seconds)
        before = self.braid.lab.traffic()
        self.braid.client.generate(prompts(self.model, 1, 2000), 8)
        traffic = self.braid.lab.traffic() - before
        self.braid.expect_rdma(traffic, 2000)
        return f"{self.braid.library()} sent {traffic}"

    def nccl_serves(self):
        for server in self.servers[1:]:
            server.await_start(self.options.start_seconds)
        self.nccl.client.generate(prompts(self.model, 1, 2000), 8)
        return self.nccl.library()

    def tokens_and_logprobs_are_nccls(self):
        """A sum of two has one order. Requests go singly, since batches form by chance."""

        def answers(client):
            batches = [prompts(self.model, 1, length) for length in PROMPT_LENGTHS]
            texts = [client.generate(batch, 48, logprobs=1)[0] for batch in batches]
            (forced,) = prompts(self.model, 1, 300)
            return [*texts, Text(forced[1:], client.score(forced))]

        own, nccl = self.on_both(answers)
        for found, wanted in zip(own, nccl, strict=True):
            expect_same(found, wanted, "NCCL's")
        return f"in all {sum(len(text.tokens) for text in own)} places"

    def prefill_is_as_near_one_rank_as_nccls(self):
        texts = [text for length, n in SCORED.items() for text in prompts(self.model, n, length)]

        def scores(client):
            return [logprob for text in texts for logprob in client.score(text)]

        single = scores(self.servers[2].client)
        errors = [
            [found - wanted for found, wanted in zip(each, single, strict=True)]
            for each in self.on_both(scores)
        ]
        return expect_no_further(*errors)

    def decoding_is_as_near_one_rank_as_nccls(self):
        def errors(client):
            judge, found = self.servers[2].client, []
            for batch, count in SAMPLED.items():
                found += client.decoding_errors(judge, prompts(self.model, batch, 8), count)
            return found

        return expect_no_further(*self.on_both(errors))

    def a_request_outlives_a_pulled_cable(self):
        lab, client = self.braid.lab, self.braid.client
        (prompt,), count = prompts(self.model, 1, 50), LAYER_STEPS // self.model.layers
        before = lab.traffic(CABLE)
        (wanted,) = client.generate([prompt], count, logprobs=1)
        if (lab.traffic(CABLE) - before).rdma < self.braid.least_bytes(count) / 16:
            raise Fault("the cable that is to be pulled carries too little to matter")
        found, at_pull = Text([], []), None
        for piece in client.stream(prompt, count):
            found.tokens += piece.tokens
            found.logprobs += piece.logprobs
            if at_pull is None and len(found.tokens) >= TOKENS_BEFORE_PULL:
                lab.control("cut", CABLE)
                at_pull = lab.traffic()
        if len(found.tokens) != count:
            raise Fault(f"the request ended after {len(found.tokens)} tokens of {count}")
        expect_same(found, wanted, "with no pull")
        # Tokens can wait in a buffer, so only the wires show that the request was still running.
        detour = lab.traffic() - at_pull
        if self.shape.nodes > 2:
            self.braid.expect_rdma(detour, count // 2)
        elif detour.ip < self.braid.least_bytes(count // 2):
            raise Fault(f"after the pull, the management network carried only {detour}")
        return f"the same {count} tokens and logprobs; after the pull, {detour}"

    def the_mended_cable_is_used_again(self):
        lab, began = self.braid.lab, time.monotonic()
        lab.control("mend", CABLE)
        while time.monotonic() < began + MENDING_SECONDS:
            before = lab.traffic(CABLE)
            self.braid.client.generate(prompts(self.model, 1, 512), 1)
            if (lab.traffic(CABLE) - before).rdma >= self.braid.least_bytes(512) / 16:
                return f"by RDMA, after {time.monotonic() - began:.1f} s"
        raise Fault(f"it carries no RDMA after {MENDING_SECONDS} s")

    def compare(self):
        self.serves = self.passes(self.braid_serves_over_rdma)
        if not (self.serves and self.passes(self.nccl_serves)):
            return
        if self.shape.tensor <= 2:
            self.passes(self.tokens_and_logprobs_are_nccls)
        else:
            self.passes(self.prefill_is_as_near_one_rank_as_nccls)
            self.passes(self.decoding_is_as_near_one_rank_as_nccls)

    def time(self, servers, parts):
        def both_libraries_are_timed():
            measured = serving.measure(self.shape, servers, self.options)
            parts.update(measured)
            serving.save(self.options.figures, parts)
            serving.require_comparison(measured)
            return f"in {self.options.figures}"

        if self.serves and is_timed(self.shape, self.options):
            self.passes(both_libraries_are_timed)

    def pull(self, servers):
        if not (self.serves and self.shape.name in PULLED):
            return
        with serving.cores_for(self.braid, list(servers.values())):
            if self.passes(self.a_request_outlives_a_pulled_cable):
                self.passes(self.the_mended_cable_is_used_again)


def is_timed(shape, options):
    return options.figures and shape.name in serving.SHAPES


def recipes_for(shapes, options):
    recipes = []
    for shape in shapes:
        recipes += Trial.recipes(shape, options)
        recipes += serving.recipes_for(shape, options.tunings) if is_timed(shape, options) else []
    return list(dict.fromkeys(recipes))


def in_waves(options):
    """Groups the shapes whose servers run at once. One that alone has too many ranks runs alone."""
    waves = []
    for shape in options.shapes:
        for wave in waves:
            recipes = recipes_for([*wave, shape], options)
            if sum(recipe.shape.nodes for recipe in recipes) <= options.ranks:
                wave.append(shape)
                break
        else:
            waves.append([shape])
    return waves


def run_wave(shapes, options, parts):
    # One server works at a time. Two would take turns on the GPU, and a rank that waits for its
    # peers would keep its turn meanwhile.
    with started(recipes_for(shapes, options), options) as servers:
        trials = [Trial(shape, servers, options) for shape in shapes]
        for trial in trials:
            trial.compare()
            trial.time(servers, parts)
            trial.pull(servers)
    return [verdict for trial in trials for verdict in trial.verdicts]


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--figures", type=Path, metavar="FILE", help="also time tp2 and tp4, as bench/serving.py")
    add("--ranks", type=serving.positive, default=17, metavar="N", help="at once (%(default)s)")
    options = serving.parse(parser, SHAPES)
    options.shapes = [
        serving.SHAPES[shape.name] if is_timed(shape, options) else shape
        for shape in options.shapes
    ]
    verdicts, parts = [], {}
    try:
        serving.prepare(options.shapes, options)
        if options.figures:
            serving.save(options.figures, parts)
        for shapes in in_waves(options):
            verdicts += run_wave(shapes, options, parts)
    except (Fault, OSError) as fault:
        sys.exit(f"{parser.prog}: {fault}")
    failed = [f"FAILED {name}" for name, passed in verdicts if not passed]
    say("\n".join([f"{len(verdicts) - len(failed)} passed, {len(failed)} failed", *failed]))
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
