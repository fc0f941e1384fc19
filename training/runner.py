"""From a config to an exit status: the checks first, then the slow imports, then the loop."""

import logging
from contextlib import nullcontext
from importlib import import_module

from normlab.common.errors import EXIT_DIVERGED, EXIT_RESUMABLE
from normlab.common.locking import sole_writer
from normlab.common.storage import Json
from normlab.configs.schema import RunConfig
from normlab.diagnostics.post_mortem import describe
from normlab.training.launch import Launch
from normlab.training.preflight import check_folder, preflight
from normlab.training.stopping import StopRequest, end_with_the_launcher

log = logging.getLogger(__name__)


def run(config: RunConfig, launch: Launch, stop: StopRequest | None = None) -> int:
    stop = stop or StopRequest(config.train.max_minutes)
    end_with_the_launcher(speaks=launch.local_rank == 0)
    if launch.local_rank:
        import_module("torch")  # a head start for the node's first rank, which prepares the data and reports mistakes
    job = preflight(config, launch.world_size)
    if job.is_done():
        log.info(f"{job.folder.path} is finished already. For another run, choose another out_dir.")
        summary = job.folder.summary()
    else:
        with sole_writer(job.folder.path) if launch.rank == 0 else nullcontext():
            check_folder(job.folder, job.config, job.corpus)  # another job may have had the folder meanwhile
            from normlab.common.memory import explaining_exhaustion
            from normlab.training.group import Group
            from normlab.training.loop import train

            is_recomputing = job.config.train.activation_checkpointing
            with Group.joined(launch) as group, explaining_exhaustion(job.micro_batch_size, is_recomputing):
                summary = train(job, group, stop)
    if summary["status"] == "interrupted":
        log.info(f"{config.out_dir}: saved and stopped after step {summary['steps']:,}. The same command resumes it.")
        return EXIT_RESUMABLE
    if launch.rank == 0:
        print(_outcome(config, summary), flush=True)
    return EXIT_DIVERGED if summary["verdict"] == "diverged" else 0


def _outcome(config: RunConfig, summary: Json) -> str:
    verdict, pruned = summary["verdict"] or "no verdict", " (pruned)" * (summary["status"] == "pruned")
    headline = f"{config.out_dir}: {verdict} after {summary['steps']:,} steps{pruned}: {summary['verdict_reason']}."
    return "\n  ".join([headline, *(describe(summary["post_mortem"]) if summary["post_mortem"] else ())])
