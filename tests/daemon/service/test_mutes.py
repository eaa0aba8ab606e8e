import asyncio
import time
from fnmatch import fnmatchcase

from hypothesis import given, settings
from hypothesis import strategies as st

from rollwatch.daemon.service.changes import MuteRequest
from rollwatch.daemon.service.mutes import _lies_within
from tests.support.in_process import driven
from tests.support.logs import append, trl

GLOBS = st.lists(st.sampled_from(["a", "b", "*", "?", "[ab]", "[!a]", "[*]", "[[]"]), min_size=1, max_size=3).map(
    "".join
)


@settings(max_examples=1000)
@given(GLOBS, GLOBS)
def test_a_glob_lies_within_another_only_if_all_its_names_do(inner, outer):
    names = [a + b + c for a in "ab*[" for b in ("", *"ab*[") for c in ("", *"ab")]
    assert not _lies_within(inner, outer) or all(fnmatchcase(one, outer) for one in names if fnmatchcase(one, inner))


def test_lifting_ends_narrower_mutes_spares_runs_from_wider_ones_and_follows_a_renaming(tmp_path):
    async def scenario():
        async with driven(tmp_path / "state", tmp_path / "logs") as daemon:
            await daemon.settle()
            mutes, now = daemon.parts.mutes, time.time()

            def ask(runs, seconds):
                return mutes.set(MuteRequest(runs, seconds), daemon.registry, now)

            def muted(*names):
                return [name for name in names if mutes.of(name, now)]

            ask("a[1]", 60), ask("b-1*", 60), ask("*-x", 60)
            assert muted("a[1]", "a1") == ["a[1]"]
            assert (ask("b-*", 0).lifted, ask("later-x", 0).lifted, ask("c", 0).lifted) == (2, 1, 0)
            assert [(one.runs, one.spared) for one in mutes.views(now)][1:] == [("*-x", ["b-*", "later-x"])]
            mutes.follow("b-x", "joined-x"), mutes.follow("c-x", "joined")
            assert muted("b-x", "later-x", "joined-x", "c-x", "joined") == ["c-x", "joined"]
            ask("*", 0)
            assert mutes.views(now) == []

    (tmp_path / "logs").mkdir()
    append(tmp_path / "logs/a[1].log", trl(1, 5)), append(tmp_path / "logs/b-x.log", trl(6, 9))
    asyncio.run(scenario())
