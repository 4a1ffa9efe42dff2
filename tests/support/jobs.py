"""Runs jobs in the test's own process, which is quicker than the command line."""

from pathlib import Path

from shardwalk.cli.infer import InferRunner, infer
from shardwalk.formats.embeddings import write_embeddings
from shardwalk.formats.manifest import EmbeddingsManifest
from shardwalk.formats.publishing import Output
from shardwalk.parallel import Pool
from shardwalk.pipeline import Runner, check_job, run_job


def run_alone(config):
    check_job(config)
    return run_job(Runner(config))


def infer_here(config, **options):
    infer(InferRunner(config, **options))


def store(folder, pieces, form="tsv", keep=0, job_id=""):
    """Publishes some vectors that no job trained."""
    described = {"model": "deepwalk", "similarity": "dot", "fingerprint": "", "edges": {}}
    dim = pieces[0].values.shape[1]
    manifest = EmbeddingsManifest(format=form, dim=dim, job_id=job_id, **described)
    output = Output(Path(folder) if isinstance(folder, str) else folder)
    with Pool(1) as pool, output.drafting() as draft:
        write_embeddings(draft, manifest, pieces, pool)
        output.publish(draft, keep) if job_id else output.save(draft)
