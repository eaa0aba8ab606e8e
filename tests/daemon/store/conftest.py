import gzip

import pytest

from rollwatch.daemon.store.database import FILE_NAME
from tests.support.comparing import FIXTURES


@pytest.fixture
def version_1(tmp_path):
    """A state file that version 1 wrote: a collapsed run, a journal, an unsent notification and a finished job."""
    (folder := tmp_path / "state").mkdir()
    (folder / FILE_NAME).write_bytes(gzip.decompress((FIXTURES / "state-v1.sqlite3.gz").read_bytes()))
    return folder / FILE_NAME
