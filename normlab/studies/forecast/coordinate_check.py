"""A whole coordinate check: its runs, its slopes and its folder."""

from pathlib import Path

from normlab.common.errors import InputError
from normlab.common.ownership import Contents, OutputFolder
from normlab.configs.schema import RunConfig
from normlab.studies.forecast.coordinates import FLAT, coordinate_study, measure_changes
from normlab.studies.sweep.sweep_folder import run_sweep, unfinished

FORMAT_VERSION = 1
FIGURE_FILE = "coordcheck.svg"


def run_coordinate_check(config: RunConfig, axis: str, sizes: list[int], steps: int, out: Path) -> str:
    """`axis` is d_model or n_layer. Returns what the terminal shows."""
    output = OutputFolder(out, Contents("coordcheck.json", (FIGURE_FILE,)))
    output.check()
    configs = run_sweep(coordinate_study(config, axis, sizes, steps), out)
    if left := unfinished(configs):
        raise InputError(f"{left[0].out_dir} did not finish; its train.log says why. Run the same command to go on.")
    rows = [measure_changes(each) for each in configs]

    import numpy as np

    from normlab.common.plotting import as_svg
    from normlab.studies.probing import line_chart, power_law
    from normlab.studies.report.tables import Table, number

    changes = {name: [row[name] for row in rows] for name in rows[0]}
    slopes = {name: power_law(sizes, series) for name, series in changes.items()}
    is_flat = all(abs(slope) < FLAT for slope in slopes.values())
    result = {"axis": axis, "sizes": sizes, "changes": changes, "slopes": slopes, "flat": is_flat}
    output.write_record(result, FORMAT_VERSION)

    title = f"After {steps} steps, muP {'on' if config.model.mup else 'off'}"
    lines = {name: (sizes, np.array([series])) for name, series in changes.items()}
    output.write(FIGURE_FILE, as_svg(line_chart(title, axis, "RMS change", lines)))

    cells = [[name, *map(number, series), number(slopes[name], ".2f")] for name, series in changes.items()]
    table = Table([f"RMS change at {axis}", *map(str, sizes), "slope"], cells)
    verdict = "Flat: every" if is_flat else "Not flat: not every"
    return f"{table.as_text()}\n{verdict} slope, log against log, is within ±{FLAT}."
