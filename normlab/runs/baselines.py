"""The bigram loss of a stored run, whose summary may be older than that number."""

import logging
from functools import lru_cache

from normlab.common.errors import InputError
from normlab.configs.schema import DataConfig, RunConfig
from normlab.runs.folder import RunFolder
from normlab.runs.records import Summary

log = logging.getLogger(__name__)


def stored_bigram_loss(folder: RunFolder, summary: Summary, config: RunConfig | None = None) -> float | None:
    """The summary's own, or else counted from the run's tokens if they are at hand. The folder is only read."""
    if summary.bigram_loss is not None or not summary.data_sha256:
        return summary.bigram_loss
    try:
        config = config or folder.config()
    except (InputError, OSError):
        return None
    data = config.data.model_dump_json()
    return _counted(data, summary.data_sha256, config.model.seq_len, config.train.eval_tokens)


@lru_cache(maxsize=256)  # the runs of a sweep share their tokens
def _counted(data: str, sha256: str, seq_len: int, eval_tokens: int) -> float | None:
    # Slow imports, which only such a run needs.
    from normlab.data.at_hand import corpus_at_hand
    from normlab.data.batches import validation_rows
    from normlab.data.bigrams import bigram_loss

    corpus = corpus_at_hand(DataConfig.model_validate_json(data), sha256)
    if corpus is None:
        log.info("A run has no bigram loss and its tokens are not at hand, so it is judged by its unigram loss.")
        return None
    return bigram_loss(corpus, validation_rows(corpus, seq_len, eval_tokens))
