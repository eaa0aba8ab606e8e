import random

import pytest

from rollwatch.daemon.store import history
from rollwatch.daemon.store.chunks import pack
from rollwatch.processors.history.entries import Entry


@pytest.mark.parametrize(("keys", "steps", "batch"), [(12, 3000, 1), (100, 600, 1), (1000, 150, 1), (12, 3000, 3000)])
def test_a_value_of_full_precision_takes_at_most_twelve_bytes_on_disk(keys, steps, batch):
    rng, database = random.Random(0), history.temporary_database()
    names = [f"actor/some_statistic_{number}/mean" for number in range(keys)]
    entries = [Entry("records", n, 1, n, {name: rng.gauss() for name in names}, {}) for n in range(1, steps + 1)]
    for start in range(0, steps, batch):
        history.append(database, "run", pack(entries[start : start + batch]))
    pages, free, size = (
        database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
    )
    assert (pages - free) * size <= 12 * keys * steps
    assert list(history.StoredHistory(database, "run").rows("records")) == entries
