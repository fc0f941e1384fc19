"""Clearing what DeepSpeed keeps of a process group that is gone, so that the process can train again."""

import sys


def forget_process_group() -> None:
    if "deepspeed" not in sys.modules:
        return
    import deepspeed

    deepspeed.comm.comm.cdb = None
    deepspeed.utils.groups._WORLD_GROUP = None
    deepspeed.utils.groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = None
