import pytest

from tests.integrations.starting import quick


@pytest.fixture
def job(job):
    return quick(job)


@pytest.fixture(scope="module")
def shared_job(shared_job):
    return quick(shared_job)
