"""A sentence for each caveat that the analysis can raise, and for each reason to leave a run out."""

from collections.abc import Callable, Iterable
from typing import Any

from normlab.analysis.rows import Caveat
from normlab.analysis.stress import DEGRADED, FAILED
from normlab.report.names import name_among, name_of, shape_name, with_warmup
from normlab.runs.results_file import spelled
from normlab.util.console import counted, listed

LEFT_OUT = {
    "unfinished": "did not finish",
    "recovered": "recovered from a failure, so the loss is not that of the settings alone",
    "repeat": "repeated another run's settings and seed",
    "other_ground": "had other data than the runs that are used, or another kind of model (proxy or not)",
    "behind_bigram": "had a size at which no model beat a bigram count table",
}


def _differences(differences: dict[str, tuple[Any, Any]]) -> str:
    return listed(
        "a plug-in's code" if key.endswith("_sha256") else f"{key} ({spelled(theirs)} against {spelled(ours)})"
        for key, (theirs, ours) in differences.items()
    )


def _baselines(run: Any) -> str:
    bigram = f" and a bigram loss of {run.bigram_loss:.3f}" if run.bigram_loss else ""
    return f"a unigram loss of {run.unigram_loss:.3f}{bigram}"


_SENTENCES: dict[str, Callable[..., str]] = {
    # On reading the runs
    "not_done": lambda count, status: (
        f"Every mean leaves out {counted(count, 'run')} with the status {status}. Start a run again to finish it."
    ),
    "not_started": lambda count: f"The sweep has yet to start {counted(count, 'run')}.",
    "only_in_table": lambda count: (
        f"Left out {counted(count, 'run')} that only the sweep's --table has, so a best learning rate or a limit here "
        "may be wrong. Run the sweep's command again to rank them too."
    ),
    "unreadable": lambda problem: f"A damaged run is left out: {problem}",
    "damaged": lambda run: f"{run.name} has no curves or layer measures: {run.damage}",
    "recovered": lambda run, steps: (
        f"{run.name} recovered, so its loss is not that of its settings alone. {' '.join(map(str, steps))}"
    ),
    "external": lambda count: (
        f"The ranking leaves out {counted(count, 'run')} of other trainers, whose settings are unknown."
    ),
    "renamed": lambda run, tagged: (
        f"Different placements are called {run.placement}. That of the run {run.name} is shown as {tagged}."
    ),
    "blank_losses": lambda count, first: (
        f"A row with no loss counts as diverged. The table has {count:,}, the first at {first}."
    ),
    "assumed_warmup": lambda: (
        "The table has no warmup_steps, so its runs are assumed to have the planned run's warmup."
    ),
    "ignored_columns": lambda columns: (
        f"Rows that differ only in {', '.join(columns)} count as further seeds of one run. If that is a setting, "
        "forecast each of its values by itself."
    ),
    # On a comparison
    "repeats": lambda runs: (
        f"Left out of the means, as repeats of a run's settings and seed: {listed(run.name for run in runs)}."
    ),
    "other_basis": lambda names: (
        f"The runs differ in {listed(name.replace('_', ' ') for name in names)}. Their losses cannot be compared, so "
        "they do not compete."
    ),
    "grid_end": lambda end, curves: (
        f"The best learning rate is the {end} one tried, at the grid's end, for "
        f"{listed(map(name_of, curves))}. Extend the grid."
    ),
    "one_lr": lambda curves, is_all: (
        f"Only one learning rate was tried for {'each configuration' if is_all else listed(map(name_of, curves))}, so "
        "the result may not hold at their best learning rates."
    ),
    "behind_bigram": lambda loss, bigram_loss: (
        f"The best result, {loss:.3f}, does not beat a bigram count table, which scores {bigram_loss:.3f}. Such runs "
        "show only how fast a model learns pairs of tokens. Train for longer."
    ),
    "overtaken": lambda ranking, rivals: (
        f"The ranking was still changing: {name_among(ranking.leader, ranking)} passed "
        f"{listed(name_among(rival, ranking) for rival in rivals)} only late in training. Longer runs may "
        "rank them otherwise."
    ),
    "closing": lambda ranking, rivals: (
        f"The ranking was still changing: {listed(name_among(rival, ranking) for rival in rivals)} had made "
        "up over half "
        f"of the gap to {name_among(ranking.leader, ranking)} late in training. Longer runs may rank them otherwise."
    ),
    # On a forecast
    "other_question": lambda differences: (
        f"The runs cannot speak for the planned run, since they differ from it in {_differences(differences)}."
    ),
    "nothing_learned": lambda curve: (
        f"At {shape_name(curve.example.settings)}, {with_warmup(curve.warmup)}, no learning rate that was tried "
        f"learned on every seed. The lowest was {min(curve.runs):g}."
    ),
    "only_with_warmup": lambda: "Every run that learned had a warmup, and the planned run has none.",
    "one_size": lambda: "The learning rates come from one model size.",
    "best_not_enclosed": lambda curve: (
        f"At {shape_name(curve.example.settings)}, the best learning rate, {curve.best_lr:g}, does not have a run on "
        "each side of it, so a better one may not have been tried."
    ),
    "failed_at_smaller_batch": lambda curve: (
        f"At {shape_name(curve.example.settings)}, {with_warmup(curve.warmup)}, it failed with a batch of "
        f"{curve.batch_size:,}. That is smaller than the planned one, and a small batch fails sooner."
    ),
    "shallower_cliff": lambda curve: (
        f"At {shape_name(curve.example.settings)}, runs fail just above the best learning rate. Such a cliff "
        "comes down with depth, and the planned run is deeper."
    ),
    "proxies": lambda: "The small models are proxies: narrow models that are scaled to act as the wide one.",
    "shorter_proxies": lambda of_proxy, of_planned: (
        f"The largest proxy trained on {of_proxy:,} tokens, and the planned run trains on {of_planned:,}. The "
        "learning rates are not corrected for that."
    ),
    "other_proportion": lambda name, of_proxy, of_planned: (
        f"The largest proxy's {name} is {of_proxy:.3g}, and the planned run's {of_planned:.3g}."
    ),
    "beyond_tested": lambda name, reach, tested: (
        f"The planned run has {reach:,.0f} times the largest model's {name.replace('params', 'parameters')}, and "
        f"forecasts have been tested up to {tested} times."
    ),
    "other_settings": lambda differences: (
        f"The largest model's runs differ from the planned run in {_differences(differences)}."
    ),
    "one_seed": lambda: (
        "The largest model's best learning rate has one seed, and another seed can move a limit twofold."
    ),
    "no_bigram_loss": lambda: "The runs have no bigram_loss, so they are not known to beat a bigram count table.",
    # On a run of a stress test
    "learned": lambda loss, run, spikes: (
        f"Its loss fell to {loss:.3f}, against {_baselines(run)}"
        + (f", after {counted(spikes, 'spike')}." if spikes else ".")
    ),
    "diverged": lambda step: f"It diverged from step {step:,} on.",
    "large_logits": lambda limit: (
        f"Its attention logits passed {limit:,.0f}, and stayed above that. A run is degraded above "
        f"{DEGRADED.attention_logit:,.0f}, and fails above {FAILED.attention_logit:,.0f}."
    ),
    "collapsed": lambda loss, unigram_loss: (
        f"It collapsed: its loss is {loss:.3f}, and the unigram loss {unigram_loss:.3f}."
    ),
    "far_behind": lambda loss, reference: (
        f"Its loss of {loss:.3f} is {loss / reference.loss - 1:.0%} above the {reference.loss:.3f} of the run at "
        f"{reference.row.lr:g}, after the same steps. A run is degraded if it is over {DEGRADED.loss_ratio - 1:.0%} "
        f"behind, and fails if over {FAILED.loss_ratio - 1:.0%}."
    ),
    "in_a_spike": lambda step: (
        f"Its loss rose at step {step:,}, too near the test's end to tell whether it comes back."
    ),
    "too_early": lambda steps: f"It has not failed, but a run can pass only after {steps:,} steps.",
    "slow_start": lambda loss, run: (
        f"Its loss is still {loss:.3f}, against {_baselines(run)}. Healthy runs can start as slowly."
    ),
    "no_metrics": lambda: "Its metrics cannot be read.",
}


def sentence(caveat: Caveat) -> str:
    return _SENTENCES[caveat.code](**caveat.values)


def sentences(caveats: Iterable[Caveat]) -> list[str]:
    return list(dict.fromkeys(map(sentence, caveats)))
