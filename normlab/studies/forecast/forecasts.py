"""From a ladder's sweeps to a forecast for each of its placements."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from normlab.common.errors import InputError
from normlab.configs.loading import with_changes
from normlab.configs.schema import RunConfig
from normlab.studies.forecast.outlook import outcome_of, outlook
from normlab.studies.forecast.rungs import rungs_of
from normlab.studies.forecast.writing import forecast_output, write_forecast
from normlab.studies.report import runs
from normlab.studies.report.arms import grouped
from normlab.studies.report.naming import renaming_notes, with_distinct_placements

log = logging.getLogger(__name__)


def run_forecast(sweeps: Sequence[str], target: RunConfig, out: Path, outcome: str | None = None) -> str:
    """Writes the forecast's folder, and returns what the terminal shows. `outcome` is a sweep of the target."""
    forecast_output(out).check()
    ladder = runs.find_runs(sweeps)
    trained = runs.find_runs([outcome]) if outcome else runs.RunSet([], [], 0)

    # Named together, so that a name means one placement in the ladder, the outcome and the target.
    every_run = ladder.runs + trained.runs
    named = with_distinct_placements(every_run, target.model)
    warnings = [*ladder.warnings(), *trained.warnings(), *renaming_notes(every_run, named)]
    for warning in warnings:
        log.warning(warning)
    rungs = rungs_of(replace(ladder, runs=named[: len(ladder.runs)]))
    outcomes = rungs_of(replace(trained, runs=named[len(ladder.runs) :]))
    if not rungs:
        raise InputError(f"No run in {', '.join(sweeps)} has finished. Run the sweep first.")

    forecasts = {}
    targets = {}
    for own_rungs in grouped(rungs, lambda rung: rung.config.model.placement):
        model = own_rungs[0].config.model
        name = model.placement
        targets[name] = with_changes(target, {"model": model.model_dump(include={"placement", "custom_placements"})})
        forecasts[name] = outlook(own_rungs, targets[name])
        forecasts[name].outcome = outcome_of(forecasts[name], outcomes, targets[name])
    if outcome and not any(forecast.outcome for forecast in forecasts.values()):
        raise InputError(f"{outcome} has no finished run with the target's size and settings. Check --outcome.")
    return write_forecast(dict(sorted(forecasts.items())), targets, target, rungs + outcomes, out, warnings)
