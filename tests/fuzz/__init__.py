"""Each kind is a function of a seed, which raises if it finds a fault."""

from tests.fuzz import pipelines, readers

KINDS = {
    "graph": pipelines.converts_rightly,
    "log": readers.log,
    "cache": readers.cache,
    "manifest": readers.manifest,
    "model": readers.model,
    "pipeline-file": readers.pipeline_file,
}
