"""What can be wrapped, and what is stored of its address."""

import gzip
import io
import sys
import tempfile

import pytest

import trackmerge
from trackmerge.backends import registry
from trackmerge.model.manifest import Address


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("http://127.0.0.1:8000/user/a@example.org/proxy/5000", None),
        ("https://hub.example.org/user/a:b@example.org/proxy", None),
        ("http://[::1]:8000/user/a@example.org", None),
        ("sqlite:////data/a@b?.db", None),
        ("/data/a@b", None),
        ("https://me:p@ss@example.org:443/user/a@b.org?token=1", "https://example.org:443/user/a@b.org"),
        ("https://me:pa/ss@example.org/x", "https://example.org/x"),
        ("postgresql+psycopg://me:12/34@db:5432/runs", "postgresql+psycopg://db:5432/runs"),
        ("s3://key:sec/ret@bucket/logs", "s3://bucket/logs"),
    ],
)
@pytest.mark.parametrize(
    ("kind", "option"), [("mlflow", "uri"), ("wandb", "base_url"), ("tensorboard", "folder")]
)
def test_an_address_loses_its_password_and_nothing_else(kind, option, given, stored):
    address = Address(kind, kind, options={option: given})
    assert registry.backend_of(address).without_credentials(address).options == {option: stored or given}


def test_a_file_is_no_sink(tmp_path):
    with (
        open(tmp_path / "x", "w") as text,
        gzip.open(tmp_path / "y", "wb") as packed,
        tempfile.NamedTemporaryFile(dir=tmp_path) as temporary,
    ):
        for file in (text, packed, temporary, io.StringIO(), sys.stdout, [None, text]):
            with pytest.raises(TypeError, match="cannot wrap"):
                trackmerge.wrap(file)
