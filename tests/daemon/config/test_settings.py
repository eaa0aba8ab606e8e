import pytest

from rollwatch.daemon.config.settings import load_config
from rollwatch.daemon.errors import UserError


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
