"""Check the install, the attention kernel and an exchange between two ranks, and name the cure for what fails."""

import sys
from collections.abc import Sequence

from normlab.configs.command import Parser, run_command
from normlab.configs.errors import EXIT_BAD_INPUT
from normlab.tools import install_checks


def main(argv: Sequence[str] | None = None) -> int:
    Parser("doctor", __doc__).parse_args(argv)
    status = 0
    for name in install_checks.CHECKS:
        passed, line = install_checks.run_check(name)
        print(line, flush=True)
        if not passed:
            status = EXIT_BAD_INPUT
    return status


# Released names
LAUNCH_TIMEOUT_S = install_checks.LAUNCH_TIMEOUT_S
CHECKS = install_checks.CHECKS
check_packages = install_checks.check_packages
check_cache = install_checks.check_cache
check_device = install_checks.check_device
check_compiler = install_checks.check_compiler
check_kernel = install_checks.check_kernel
check_two_ranks = install_checks.check_two_ranks

if __name__ == "__main__":
    sys.exit(run_command(main))
