import pytest

from tests.support.jobs import Job


@pytest.fixture
def bare(tmp_path_factory, empty_store):
    """A second job, for the same command without `trackmerge run`."""
    job = Job(tmp_path_factory.mktemp("bare"), empty_store)
    yield job
    job.clean_up()
