"""Check the install, the attention kernel and an exchange between two ranks, and name the cure for what fails."""

import sys
from collections.abc import Sequence

from normlab.common.command import Parser, run_command
from normlab.common.errors import EXIT_BAD_INPUT
from normlab.perf import install_checks


def main(argv: Sequence[str] | None = None) -> int:
    Parser("doctor", __doc__).parse_args(argv)
    status = 0
    for name in install_checks.CHECKS:
        passed, line = install_checks.run_check(name)
        print(line, flush=True)
        if not passed:
            status = EXIT_BAD_INPUT
    return status


if __name__ == "__main__":
    sys.exit(run_command(main))
