import pytest

from tests.integrations.starting import quick
from tests.support.jobs import Job


@pytest.fixture
def bare(tmp_path_factory, empty_store):
    """A second job, for the same command without `trackmerge run`."""
    job = Job(tmp_path_factory.mktemp("bare"), empty_store)
    yield quick(job)
    job.clean_up()
