"""Each kind is a function of a seed, which raises if it finds a fault."""

from tests.fuzz import engines, pipelines, readers

KINDS = {
    "graph": pipelines.converts_rightly,
    "no-gpu": pipelines.runs_without_the_gpu,
    "engine": engines.builds_or_says_why_not,
    "log": readers.log,
    "cache": readers.cache,
    "manifest": readers.manifest,
    "model": readers.model,
    "pipeline-file": readers.pipeline_file,
}
