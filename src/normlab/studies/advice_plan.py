"""The study that `advise` makes for a planned run and a budget: its model sizes, configurations and cost."""

import functools
import itertools
import json
import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from normlab.configs.loading import with_changes
from normlab.configs.model_schema import ModelConfig
from normlab.configs.parsing import parse_value
from normlab.configs.schema import RunConfig
from normlab.data.corpus import is_tokenized
from normlab.studies.evidence import LEAST_RUNGS, RUNGS, TESTED_SEEDS, cheapest_ladder
from normlab.studies.ladder import (
    TOKENS_PER_PARAM,
    Choice,
    Size,
    Variant,
    as_variant,
    is_comparable,
    proxy_sizes,
    rate_settings,
    run_settings,
    smaller_sizes,
    without_batch_keys,
)
from normlab.studies.pool import visible_gpus
from normlab.training.compiling import pays_on_a_cpu
from normlab.training.costs import DEFAULT_GPU, GPUS, Speed, block_params, flops_per_token, gpu_named, spelled_as_listed
from normlab.util.console import counted
from normlab.util.cores import usable_cores
from normlab.util.errors import InputError
from normlab.util.files import Settings

log = logging.getLogger(__name__)

MAX_SECONDS = 1e12
_SECONDS = {"s": 1, "sec": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hr": 3600, "hour": 3600, "d": 86400}
_SECONDS |= {"day": 86400, "second": 1}
_AMOUNT = re.compile(r"(\d+\.?\d*(?:e\d{1,2})?|\.\d+) ?(gpu[- ]?)?([a-z]+?)s?")

UNKNOWN_GPU = "A100"
GPU_MFU = 0.3  # small models reach less than large ones

PLACEMENTS = ("peri", "pre", "sandwich", "post")  # a budget that ends on the first rung tries them in this order
RATES = [float(f"{1e-3 * 2.0**power:.3g}") for power in range(-10, 14)]
USEFUL_WIDTH = 16  # a narrower rung is hardly cheaper, and does not beat the bigram table
RUNGS_BEFORE_DROPPING = 2
RUNS_PER_SEARCH = 4.5
RUNS_PER_SEED = 2.5  # a later seed runs at the best rate and at the edge
ROUNDS_PER_SEARCH = 3  # a window of learning rates, and then about two more, one after the other
DEADLINE_SHARE = 1 / 20  # the longest that a run should take: at each of four sizes, three rounds and two for a seed
STATE_BYTES = 16  # for each parameter: the weight, its gradient and two moments
STATE_SHARE = 0.6  # of a GPU's memory. The rest is for activations
MOST_CONFIGURATIONS = 64  # placements, times the values of each compared setting
TOKEN_CAPS = (TOKENS_PER_PARAM, 10, 5, 2)  # a proxy is no narrower than its heads, so a small budget shortens it
MOST_SEEDS = 3
WARMUP_SHARE = 0.02  # of the target's steps
LEAST_EVAL_TOKENS = 32_768
LARGE_CORPUS = 10**8  # tokens, from which the ladder prepares only what it will read


@dataclass(frozen=True)
class Budget:
    seconds: float
    counts_gpus: bool  # whether a second on each GPU counts, or a second on the clock

    @classmethod
    def parse(cls, text: str) -> "Budget":
        match = _AMOUNT.fullmatch(text.strip().lower())
        if not match or match[3] not in _SECONDS:
            raise InputError(f"The budget cannot be {text[:40]!r}. Write a time or GPU-hours: 30min, 12h or 200gpuh.")
        seconds = float(match[1]) * _SECONDS[match[3]]
        if not 0 < seconds <= MAX_SECONDS:
            raise InputError(f"A budget of {text[:40]} is out of range. Give one above 0, and under 30,000 years.")
        return cls(seconds, bool(match[2]))

    def spell(self, seconds: float) -> str:
        """An amount of this budget's kind, as `--budget` takes it."""
        if self.counts_gpus:
            return f"{_three_digits(seconds / 3600)}gpuh"
        if seconds < 120:
            return f"{_three_digits(seconds)}s"
        return f"{_three_digits(seconds / 60)}min" if seconds < 7200 else f"{_three_digits(seconds / 3600)}h"

    def __str__(self) -> str:
        return self.spell(self.seconds)


def deadline_seconds(text: str | None) -> float:
    if text is None:
        return math.inf
    match = _AMOUNT.fullmatch(text.strip().lower())
    if not match or match[2] or match[3] not in _SECONDS or not float(match[1]):
        raise InputError(f"The deadline cannot be {text[:40]!r}. Write a time above 0, such as 12h or 5d.")
    return float(match[1]) * _SECONDS[match[3]]


def _three_digits(value: float) -> str:
    decimals = 2 - math.floor(math.log10(value)) if value > 0 else 0
    text = f"{value:.{min(max(decimals, 0), 4)}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


CPU_CORE = Speed(flops=30e9, block_s=4e-3, start_s=3, compiling_s=45, compiled_share=0.7)


@dataclass(frozen=True)
class Hardware:
    name: str
    speed: Speed
    vocab_size: int
    ranks: int  # of a run
    lanes: int  # runs that make full speed side by side
    charge: float  # the budget's seconds for each second on the clock
    gpus: int | None = None  # that may work at once. With it, a large model's run gets several
    memory_gb: float = math.inf  # of each
    deadline_s: float = math.inf
    is_cluster: bool = False  # only the GPUs that a run holds are paid for

    def sized_for(self, config: RunConfig) -> "Hardware":
        """With the fewest GPUs for each run with which it fits, and is quick enough for the deadline."""
        sized = self
        while (
            self.gpus
            and 2 * sized.ranks <= self.gpus
            and math.gcd(*(each.batch_size for each in config.phases)) % (2 * sized.ranks) == 0
        ):
            state_gb = STATE_BYTES * block_params(config.model.without_plugins()) / sized.ranks / 1e9
            is_quick = sized.run_seconds(config) <= DEADLINE_SHARE * self.deadline_s
            if is_quick and state_gb <= STATE_SHARE * self.memory_gb:
                break
            sized = sized.with_ranks(2 * sized.ranks)
        return sized

    def with_ranks(self, ranks: int) -> "Hardware":
        if self.is_cluster:
            return replace(self, ranks=ranks, charge=ranks)
        return replace(self, ranks=ranks, lanes=max(self.lanes * self.ranks // ranks, 1))

    def clock_seconds(self, run_s: float, runs: float, rounds: int) -> float:
        """For that many runs, where each round waits for the one before."""
        at_once = self.lanes if not self.is_cluster else self.gpus // self.ranks if self.gpus else math.inf
        return run_s * max(rounds, runs / at_once)

    def run_seconds(self, config: RunConfig) -> float:
        """On the clock, without compiling."""
        token_flops = _flops_per_token(config.model.model_dump_json(), self.vocab_size)
        return self.speed.run_seconds(config, token_flops, self.ranks, self._compiles(config))

    def compiling_seconds(self, config: RunConfig) -> float:
        return self.speed.compiling_s if self._compiles(config) else 0

    def cost(self, seconds: Sequence[float]) -> float:
        """Of runs that take so long, and are started in this order."""
        lanes = [0.0] * self.lanes
        for each in seconds:
            lanes[lanes.index(min(lanes))] += each
        return self.charge * max(lanes)

    def share(self, seconds: float) -> float:
        """The cost of that much running, where there is enough to keep every lane busy."""
        return self.charge * seconds / self.lanes

    def _compiles(self, config: RunConfig) -> bool:
        return pays_on_a_cpu(config) if config.train.compile == "auto" else bool(config.train.compile)


def find_hardware(
    budget: Budget,
    vocab_size: int,
    gpu: str | None,
    ranks: int,
    jobs: int | None,
    is_elsewhere: bool,
    gpus: int | None = None,
    deadline_s: float = math.inf,
) -> Hardware:
    """`is_elsewhere` says that the runs will not be made by this process, so it needs no GPU of its own."""
    cards = len(visible_gpus())
    if gpus and ranks > gpus:
        raise InputError(f"A run of {ranks} ranks does not fit in {gpus} GPU(s). Lower --ranks, or raise --gpus.")
    if gpus and gpus > cards and not is_elsewhere:
        raise InputError(f"--gpus is {gpus}, and this machine has {cards}. For a cluster, add --slurm or --dry-run.")
    if (budget.counts_gpus and is_elsewhere) or gpus or cards:
        name = _gpu_name(gpu, cards)
        speed = _gpu_speed(name)
        limits: Settings = {"memory_gb": GPUS[name].memory_gb, "deadline_s": deadline_s}
        if budget.counts_gpus and is_elsewhere:
            return Hardware(
                f"{gpus or ''} {name} GPUs".strip(), speed, vocab_size, ranks, 1, ranks, gpus, is_cluster=True, **limits
            )
        cards = gpus or cards
        lanes = max(min(cards // ranks, jobs or cards), 1)
        charge = cards if budget.counts_gpus else 1
        return Hardware(f"{cards} {name} GPU(s)", speed, vocab_size, ranks, lanes, charge, cards, **limits)
    if budget.counts_gpus or gpu:
        raise InputError("This machine has no GPU. Give GPU-hours with --slurm or --dry-run, or a time without --gpu.")
    lanes = max(min(usable_cores() // ranks, jobs or usable_cores()), 1)
    return Hardware(
        counted(lanes * ranks, "CPU core"), CPU_CORE, vocab_size, ranks, lanes, charge=1, deadline_s=deadline_s
    )


def _gpu_name(given: str | None, cards: int) -> str:
    if given or not cards:
        return spelled_as_listed(given or DEFAULT_GPU)
    import torch

    card = torch.cuda.get_device_name()
    if name := gpu_named(card):
        return name
    log.warning(f"There is no data sheet for {card}, so the plan starts from an {UNKNOWN_GPU}'s. --gpu names another.")
    return UNKNOWN_GPU


def _gpu_speed(name: str) -> Speed:
    """A GPU run nearly always compiles, so that is part of its start and its speed."""
    return Speed(flops=GPU_MFU * GPUS[name].tflops * 1e12, block_s=5e-4, start_s=40)


class Stage(NamedTuple):
    """A line of the plan."""

    size: Size
    arms: int
    seeds: int
    runs: float
    run_s: float  # on the clock
    cost: float
    ranks: int  # of each run
    clock_s: float  # for all of them


@dataclass(frozen=True)
class Design:
    target: RunConfig
    sizes: list[Size]  # smallest first. The ladder climbs as far as the budget lets it
    placements: list[str]
    warmup: int
    max_tokens: int | None = None  # of the corpus, where it is less than the target's
    variants: Sequence[Variant] = ((),)  # of the settings that are compared
    tokens_per_param: int = TOKENS_PER_PARAM

    @property
    def choices(self) -> list[Choice]:
        warmups = self.warmup, 0
        return [Choice(name, steps, each) for steps in warmups for name in self.placements for each in self.variants]

    @cached_property
    def first_place(self) -> int:
        """In RATES, where the first search starts. The Adam family's best rate falls about as the width's root."""
        target = self.target
        lowest = self.sizes[0].settings
        rate = 0.05 / math.sqrt(lowest.get("model.proxy_width") or lowest["model.d_model"])
        if target.model.mup or target.optim.name == "sgd" or target.optim.plugin_sha256:
            rate = target.optim.lr
        return min(range(1, len(RATES) - 1), key=lambda place: abs(math.log(RATES[place] / rate)))

    def config(self, size: Size, choice: Choice, rate: float, seed: int = 0) -> RunConfig:
        target = self.target
        eval_tokens = min(target.train.eval_tokens, max(self.sizes[0].tokens // 50, LEAST_EVAL_TOKENS))
        changes: Settings = {
            **run_settings(),
            **size.settings,
            **rate_settings(target, rate),
            **choice.settings,
            "data.max_tokens": self.max_tokens or target.data.max_tokens,
            "train.seed": seed,
            "train.prune": True,
            "train.eval_tokens": eval_tokens,
            "checkpoint.every": 0,
            "checkpoint.every_minutes": 15,
        }
        data = target.data.model_copy(update={"validation": {}})
        base = target.model_copy(update={"deepspeed": without_batch_keys(target.deepspeed), "data": data})
        return with_changes(base, changes)

    def example(self, size: Size) -> RunConfig:
        return self.config(size, self.choices[0], RATES[self.first_place])

    def plan(
        self, hardware: Hardware, budget_s: float = math.inf, rungs: int | None = None, seeds: int = MOST_SEEDS
    ) -> list[Stage]:
        """What that budget is expected to buy by the deadline. Half of the placements are expected to be dropped."""
        stages = []
        sized = [hardware.sized_for(self.example(size)) for size in self.sizes[:rungs]]
        left_s = hardware.deadline_s if budget_s < math.inf else math.inf
        for number, (size, own) in enumerate(zip(self.sizes, sized, strict=False)):
            count = len(self.placements) * len(self.variants)
            if number >= RUNGS_BEFORE_DROPPING:
                count = max(math.ceil(count / 2), min(count, 2))
            config = self.example(size)
            run_s = own.run_seconds(config)
            each = own.share(RUNS_PER_SEARCH * run_s + own.compiling_seconds(config) / 2)
            arms = int(min(2 * count, budget_s / each))
            while arms and (clock_s := own.clock_seconds(run_s, arms * RUNS_PER_SEARCH, ROUNDS_PER_SEARCH)) > left_s:
                arms -= 1
            if arms < fewest_configurations(number):
                break
            stages.append(Stage(size, arms, 1, arms * RUNS_PER_SEARCH, run_s, arms * each, own.ranks, clock_s))
            budget_s -= arms * each
            left_s -= clock_s
        for _ in range(1, seeds):
            for number, (stage, own) in enumerate(zip(stages, sized, strict=False)):
                runs = stages[-1].arms * RUNS_PER_SEED
                cost = own.share(runs * stage.run_s)
                clock_s = own.clock_seconds(stage.run_s, runs, rounds=2)
                if cost <= budget_s and clock_s <= left_s:
                    stages[number] = stage._replace(
                        seeds=stage.seeds + 1,
                        runs=stage.runs + runs,
                        cost=stage.cost + cost,
                        clock_s=stage.clock_s + clock_s,
                    )
                    budget_s -= cost
                    left_s -= clock_s
        return stages


def fewest_configurations(level: int) -> int:
    """Above the sizes that a forecast needs, a lone configuration is worth less than more seeds below."""
    return 1 if level < RUNGS else 2


def design_for(
    target: RunConfig,
    placements: Sequence[str] | None,
    hardware: Hardware,
    budget_s: float,
    compared: Sequence[str] = (),
) -> Design:
    """It starts at the highest size from which the budget and the deadline allow four whole ones."""
    names = usable_placements(target, placements)
    variants = compared_variants(target, names, compared)

    def is_affordable(design: Design, rungs: int) -> bool:
        stages = design.plan(hardware, rungs=rungs, seeds=1)
        is_in_time = sum(stage.clock_s for stage in stages) <= hardware.deadline_s
        return is_in_time and sum(stage.cost for stage in stages) <= budget_s

    for tokens_per_param in TOKEN_CAPS:
        sizes = ladder_sizes(target, hardware.ranks, variants, tokens_per_param)
        for bottom in range(max(len(sizes) - RUNGS, 0), -1, -1):
            design = Design(
                target, sizes[bottom:], names, _warmup(target, sizes[bottom]), None, variants, tokens_per_param
            )
            if is_affordable(design, RUNGS):
                break
        if is_affordable(design, 2):
            break
    needed = design.sizes[: RUNGS + 2][-1].tokens  # room for a machine that is faster than assumed
    max_tokens = max(round(1.05 * needed / (1 - target.data.val_fraction)), LARGE_CORPUS)
    is_prepared = any(is_tokenized(name, target.data) for name in target.data.sources)
    if is_prepared or max_tokens >= min(target.data.max_tokens or math.inf, target.tokens):
        return design
    return replace(design, sizes=[size for size in design.sizes if size.tokens < max_tokens], max_tokens=max_tokens)


def settling_cost(design: Design, hardware: Hardware) -> float:
    """Of the cheapest ladder that comes as near the target, with as many seeds, as forecasts have been tested."""
    target = design.target
    sizes = cheapest_ladder(ladder_sizes(target, hardware.ranks, design.variants), target)
    design = replace(design, sizes=sizes, warmup=_warmup(target, sizes[0]))
    return sum(stage.cost for stage in design.plan(hardware, seeds=TESTED_SEEDS))


def compared_variants(target: RunConfig, placements: list[str], compared: Sequence[str]) -> list[Variant]:
    """Every combination of the values in `compared`, each of which reads KEY=A,B."""
    values: dict[str, list[Any]] = {}
    for text in compared:
        key, _, listed = text.partition("=")
        parsed = parse_value(f"[{listed}]", f"--compare {key[:40]}")
        if key in values or len({json.dumps(each) for each in parsed}) < max(len(parsed), 2):
            raise InputError(
                f"--compare {text[:60]} needs a key of its own and different values: model.qk_norm=none,head."
            )
        with_changes(target, {key: parsed[0]})  # names a key that does not exist
        if not is_comparable(key):
            raise InputError(
                f"--compare cannot take {key}. normlab chooses the size, the placement, the learning rate and the "
                "warmup, and its runs share their data. Use --placements, or `normlab sweep`."
            )
        values[key] = parsed
    if len(placements) * math.prod(map(len, values.values())) > MOST_CONFIGURATIONS:
        raise InputError(
            f"That makes over {MOST_CONFIGURATIONS} configurations. Give fewer to --compare or --placements."
        )
    combinations = [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]
    for settings, name in itertools.product(combinations, placements):
        with_changes(target, settings | {"model.placement": name})
    return list(map(as_variant, combinations))


def ladder_sizes(
    target: RunConfig, ranks: int, variants: Sequence[Variant] = ((),), tokens_per_param: int = TOKENS_PER_PARAM
) -> list[Size]:
    """Smallest first: proxies, or else models that are both shallower and narrower."""
    for key in ("start_from", "weights_from"):
        if getattr(target.train, key):
            raise InputError(f"The small runs train from scratch, and the planned run has train.{key}. Set it to null.")
    configs = [with_changes(target, {key: json.loads(value) for key, value in each}) for each in variants]
    # muP needs no proxy, and there is no rule for SGD or for what a plug-in computes.
    if not any(
        each.model.mup or each.optim.name == "sgd" or each.optim.plugin_sha256 or each.model.plugin_digests
        for each in configs
    ):
        proxies = [
            size
            for size in proxy_sizes(target, ranks, tokens_per_param)
            if size.settings["model.d_model"] >= USEFUL_WIDTH
        ]
        if len(proxies) >= 2:
            return proxies[::-1]
    if not (sizes := smaller_sizes(target, ranks)):
        raise InputError("The planned run is too small to have smaller models below it. Use `normlab sweep` on it.")
    wide = [size for size in sizes if size.settings["model.d_model"] >= USEFUL_WIDTH]
    return (wide if len(wide) >= LEAST_RUNGS else sizes)[::-1]


def usable_placements(target: RunConfig, asked: Sequence[str] | None) -> list[str]:
    """By default the four main ones and the target's own, less those that its other settings rule out."""
    names = []
    for name in asked or dict.fromkeys([*PLACEMENTS, target.model.placement]):
        try:
            with_changes(target, {"model.placement": name})
            names.append(name)
        except InputError as error:
            if asked:
                raise
            log.warning(f"{name} is left out: {error}")
    return names


def _warmup(target: RunConfig, smallest: Size) -> int:
    """The same steps on every rung: the target's own, or 2% of its steps, and at most a quarter of the shortest run."""
    most = max(smallest.settings["train.steps"] // 4, 1)
    if 0 < target.schedule.warmup_steps <= most:
        return target.schedule.warmup_steps
    wanted = min(max(target.schedule.warmup_steps, WARMUP_SHARE * target.train.steps, 100), most)
    unit = 10 ** math.floor(math.log10(wanted))
    return max(factor * unit for factor in (1, 2, 5) if factor * unit <= wanted)


@functools.cache
def _flops_per_token(model_json: str, vocab_size: int) -> int:
    return flops_per_token(ModelConfig.model_validate_json(model_json).without_plugins(), vocab_size)
