"""Loader workers that each import torch anew, which is too long for plain `tox`."""

import pytest

from tests.probes.test_workers import assert_only_the_workers_count_and_their_shared_pages_once


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_are_not_forked_from_the_rank(job, method):
    assert_only_the_workers_count_and_their_shared_pages_once(job, method)
