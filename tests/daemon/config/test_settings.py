import pytest

from rollwatch.daemon.config.settings import load_config
from rollwatch.daemon.errors import UserError

CHECK = "[[check]]\nname = 'tools'\nkey = 'k'\n"


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("source = ['a']", "unknown key `source`; did you mean `sources`?"),
        ("[http]\nport = 1", "unknown key `http.port`; use one of listen, "),
        ("[webhook]\nurl = 'x'", "`webhook`: write each one under [[webhook]]"),
        ("sources = 'a.log'", "`sources`: expected `array`, got `str`"),
        ("windows.rewards = 0", "`windows.rewards`: expected `int` >= 1"),
        ("rules.stall.secs = 1", "unknown key `rules.stall.secs`; did you mean `seconds`?"),
        ("rules.stall.severity = 'loud'", "`rules.stall.severity`: use one of critical, info, warning"),
        ("rules.truncation.share = 80", "`rules.truncation.share`: expected `float` <= 1.0"),
        ("[[override]]\nruns = '*'\nrules.nope.enabled = false", "unknown rule `override[0].rules.nope`"),
        ("[[webhook]]\nformat = 'slack'", "`webhook[0]`: give exactly one of `url`, `url_env` and `url_file`"),
        ("[[job]]\nname = 'a'\ncommand = 'cp a b'", "`job[0].command`: expected `array`, got `str`"),
        ("[[job]]\nname = 'a'\non = 'end'\ncommand = ['x']", "`job[0].on`: use one of alert, interval, "),
        ("[[job]]\nname = 'a'\ncommand = ['x', '{file}']", "unknown placeholder {file}; use run, source"),
        (
            "[[job]]\nname = 'a'\nbundle = {out = 'o', specs = 's'}",
            "unknown key `job[0].bundle.specs`; did you mean `spec`?",
        ),
        ("[[job]]\nname = 'a'\ncommand = ['x']\n" * 2, "two jobs are named `a`"),
        ("[[format]]\npattern = '('", "`pattern` is not a regular expression"),
        ("[[format]]\nkeys.score = 'x'", "`score` is not a signal; use one of step, reward"),
        (CHECK, "`check[0]`: give exactly one of a bound"),
        (CHECK + "below = 1\nfalls = true", "`check[0]`: give exactly one of a bound"),
        (CHECK + "belwo = 1", "unknown key `check[0].belwo`; did you mean `below`?"),
        (CHECK + "below = nan", "`check[0].below`: expected `float`"),
        (CHECK + "below = 2\nabove = 1", "`check[0]` would always fire"),
        (CHECK + "below = 1\nrecords = 101", "a bound takes at most 100 `records`"),
        (CHECK + "keeps_arriving = true", "`keeps_arriving` needs `records`"),
        (CHECK + "falls = true\nfinal = true", "`final` needs `below` or `above`"),
        (f"{CHECK}below = 1\n" * 2, "two checks are named `tools`"),
        (CHECK.replace("tools", "stall") + "below = 1", "`stall` is a built-in rule"),
        (CHECK + "below = 1\n[rules.tool]", "unknown rule `rules.tool`; did you mean `tools`?"),
        (CHECK + "below = 1\n[rules.tools]\nrecords = 0", "`rules.tools.records`: expected `int` >= 1"),
        (CHECK + "below = 1\n[rules.tools]\nfalls = true", "can be set only in the [[check]] itself"),
        ("[[job]]\nname = 'a'\ncommand = ['x']\nrules = ['stal']", "`rules` names `stal`; did you mean `stall`?"),
        ("sources = [", "Invalid value"),
    ],
)
def test_a_mistake_names_the_key_and_the_fix(tmp_path, text, says):
    (path := tmp_path / "rollwatch.toml").write_text(text)
    with pytest.raises(UserError) as raised:
        load_config(path)
    assert str(raised.value).startswith(f"{path}: ")
    assert says in str(raised.value)


def test_a_config_saved_on_windows_reads_the_same_or_names_the_cause(tmp_path):
    (path := tmp_path / "rollwatch.toml").write_text("sources = ['é.log']\r\n", encoding="utf-8-sig")
    assert load_config(path).sources == ("é.log",)
    path.write_text("sources = []", encoding="utf-16")
    with pytest.raises(UserError, match="must be UTF-8"):
        load_config(path)
