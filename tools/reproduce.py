"""Check published results on norm placement, and put what was measured beside them."""

import sys
import textwrap
from collections.abc import Sequence

from normlab.configs.command import Parser, run_command
from normlab.configs.errors import InputError, suggest
from normlab.configs.storage import Json, read_json, write_json

FORMAT_VERSION = 1


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("reproduce", __doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="claims from docs/reproduce.md; default: all")
    parser.add_argument("--data", default="builtin", metavar="SOURCE", help="the corpus; default: %(default)s")
    parser.add_out()
    args = parser.parse_intermixed_args(argv)

    from normlab.configs.schema import DataConfig
    from normlab.data.corpus import open_corpus
    from normlab.tools.reporting.plotting import as_svg
    from normlab.tools.reproducing import counterparts, theory, toys
    from normlab.tools.reproducing.claims import Lab

    claims = {claim.name: claim for module in (theory, toys, counterparts) for claim in module.CLAIMS}
    if unknown := next((name for name in args.names if name not in claims), None):
        raise InputError(f"There is no claim {unknown!r}. {suggest(unknown, claims)}")
    if args.data != "builtin":  # a mistake in it must not wait for the claims that train
        open_corpus(DataConfig(source=args.data, **counterparts.BASE["data"]))
    args.out.mkdir(parents=True, exist_ok=True)
    results = args.out / "results.json"
    rows = {row["name"]: row for row in read_json(results, FORMAT_VERSION)["rows"]} if results.is_file() else {}
    names = list(dict.fromkeys(args.names or claims))
    for name in names:
        claim = claims[name]
        outcome = claim.check(Lab(args.out, args.data))
        (args.out / f"{name}.svg").write_bytes(as_svg(outcome.figure))
        about = {key: value for key, value in vars(claim).items() if key != "check"}
        rows[name] = about | {"measured": outcome.measured, "holds": outcome.holds, "values": outcome.values}
        write_json(results, {"rows": list(rows.values())}, FORMAT_VERSION)
        print(_as_text(rows[name]), flush=True)
    print(f"{sum(rows[name]['holds'] for name in names)} of {len(names)} hold. Rows and plots: {args.out}")
    return 0


def _as_text(row: Json) -> str:
    lines = [f"{row['name']}: {'holds' if row['holds'] else 'DOES NOT HOLD'}. {row['statement']} ({row['source']})."]
    for key in ("published", "measured", "criterion", "setting"):
        lines.append(textwrap.fill(row[key], 110, initial_indent=f"  {key:<11}", subsequent_indent=" " * 13))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    sys.exit(run_command(main))
