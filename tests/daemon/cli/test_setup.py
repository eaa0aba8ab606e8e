"""`rollwatch setup`, and the starter config."""

import json
import os
import pwd
import re
import shlex
import stat
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest
import yaml

from rollwatch.daemon.cli import _build_parser, main
from rollwatch.daemon.cli.setup.service import closed_folder
from rollwatch.daemon.config.settings import Config, load_config
from tests.support.logs import trl
from tests.support.processes import eventually, free_port, http_get, program
from tests.support.servers import passes

STARTER = files("rollwatch.systemd") / "rollwatch.toml"


@pytest.fixture
def setup(tmp_path, capsys):
    """Runs the command with `tmp_path` as its destination, and gives its status, stdout and stderr."""

    def run(*arguments):
        try:
            status = main(["setup", "--dir", str(tmp_path), *map(str, arguments)])
        except SystemExit as refusal:
            status = refusal.code
        return status, *capsys.readouterr()

    return run


def settings(unit):
    return dict(re.findall(r"(?m)^(\w+)=(.*)$", unit))


def test_whoever_installs_a_unit_for_another_user_is_told_how_to_reach_the_page(setup):
    assert "sudo rollwatch status --link --config " in setup("unit", "--install", "--run-as", "nobody")[1]


def test_the_starter_config_changes_nothing_but_the_sources():
    assert load_config(STARTER) == Config(sources=("/var/log/training",))


def test_the_starter_config_loads_with_every_example_in_use(tmp_path):
    path = tmp_path / "rollwatch.toml"
    path.write_text(re.sub(r"(?m)^#(?=\S)", "", STARTER.read_text()))
    config = load_config(path)
    assert [job.kind for job in config.jobs] == ["command", "stop", "wandb_check", "bundle"]
    assert config.webhooks and config.formats and config.overrides and config.rules and config.http.token_file
    assert config.limits == Config().limits


@pytest.mark.parametrize("what", ["unit", "config", "prometheus", "rules", "alertmanager", "grafana", "skill"])
def test_it_prints_the_file_that_it_would_install(setup, tmp_path, what):
    status, printed, _ = setup(what)
    assert (status, list(tmp_path.iterdir())) == (0, [])
    report = setup(what, "--install")[1].splitlines()
    assert Path(report[0].removeprefix("wrote ")).read_text() == printed
    assert report[-1].startswith("Next: ")
    assert setup(what, "--install")[1].startswith("unchanged ")


def test_the_user_units_command_starts_a_daemon_that_watches_the_source(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "STATE_DIRECTORY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    Path('my "runs" é').mkdir()
    Path('my "runs" é/qwen.log').write_text(trl(1, 5))
    address = f"127.0.0.1:{free_port()}"
    assert main(["setup", "unit", "--user", "--install", "--source", 'my "runs" é', "--listen", address]) == 0
    unit = settings((tmp_path / ".config/systemd/user/rollwatch.service").read_text())
    assert unit["WantedBy"] == "default.target"
    with subprocess.Popen(shlex.split(unit["ExecStart"]), cwd="/", stderr=subprocess.DEVNULL) as daemon:
        try:
            eventually(
                lambda: 'rollwatch_train_records_total{run="qwen"} 5' in http_get(f"http://{address}/metrics")[1]
            )
        finally:
            daemon.terminate()
    assert daemon.returncode == 0


def test_paths_are_escaped_for_systemd(setup):
    unit = settings(setup("unit", "--dir", "/etc/a b$c%d", "--writable", '/srv/"x"', "--writable", "/srv/y")[1])
    assert unit["ExecStart"].endswith(' -P -m rollwatch run --config "/etc/a b$$c%%d/rollwatch.toml"')
    assert unit["EnvironmentFile"] == "-/etc/a b$c%%d/environment"
    assert unit["ReadWritePaths"] == r'"-/srv/\"x\"" -/srv/y'


@pytest.mark.parametrize(
    ("sudo_uid", "options", "user"),
    [("", (), None), ("0", (), None), ("1", (), pwd.getpwuid(1).pw_name), ("1", ("--run-as", "root"), "root")],
)
def test_it_runs_as_whoever_asked_and_never_as_root_unasked(setup, monkeypatch, sudo_uid, options, user):
    monkeypatch.setattr(os, "getuid", lambda: 0)
    monkeypatch.setenv("SUDO_UID", sudo_uid)
    unit = settings(setup("unit", *options)[1])
    assert (unit.get("User"), unit.get("DynamicUser")) == (user, None if user else "yes")
    assert not {"RemoveIPC", "PrivateTmp", "ReadWritePaths", "SupplementaryGroups"} & unit.keys()


def test_the_unit_gets_the_access_that_an_existing_config_needs(setup, tmp_path):
    text = """
        sources = ["journald:trainer"]
        state_dir = "/var/lib/rollwatch"
        dashboard_json = "/srv/www/dashboard.json"
        job = [
            {name = "a", bundle = {spec = "s.toml", out = "/srv/datasets/all"}},
            {name = "b", bundle = {spec = "s.toml", out = "/scratch/{run}/bundle"}},
            {name = "c", bundle = {spec = "s.toml", out = "in/the/state/folder"}},
            {name = "d", keep_checkpoint = {out = "/srv/kept/{run}"}},
        ]
    """
    (tmp_path / "rollwatch.toml").write_text(text)
    assert setup("unit", "--install", "--force", "--writable", tmp_path / "archive")[0] == 0
    unit = settings((tmp_path / "rollwatch.service").read_text())
    writable = {"-/scratch", "-/srv/datasets", "-/srv/kept", "-/srv/www", f"-{tmp_path}/archive"}
    assert set(unit["ReadWritePaths"].split()) == writable
    assert unit["SupplementaryGroups"] == "systemd-journal"
    assert (tmp_path / "rollwatch.toml").read_text() == text


def test_it_warns_of_what_would_stop_the_service(setup, tmp_path):
    tmp_path.chmod(0o700)
    options = "--run-as", "daemon", "--source", tmp_path / "runs", "--writable", tmp_path / "out"
    status, _, warnings = setup("unit", "--install", "--listen", "0.0.0.0:9466", *options)
    assert status == 0
    assert re.search(f"daemon cannot enter .* to reach {tmp_path}/runs", warnings)
    assert f"create {tmp_path}/out" in warnings
    assert "0.0.0.0:9466 needs a token" in warnings


def test_a_private_folder_is_closed_to_all_but_its_owner(tmp_path):
    tmp_path.chmod(0o700)
    assert closed_folder(tmp_path / "run.log", pwd.getpwuid(os.getuid())) is None
    assert closed_folder(tmp_path / "run.log", None) in (tmp_path, *tmp_path.parents)


def test_a_changed_file_stops_the_whole_install_unless_forced(setup, tmp_path):
    rules = tmp_path / "rollwatch.rules.yml"
    rules.write_text("mine")
    status, _, error = setup("prometheus", "--install")
    assert (status, list(tmp_path.iterdir()), rules.read_text()) == (2, [rules], "mine")
    assert str(rules) in error and "--force" in error
    for text in "mine", "mine again":
        rules.write_text(text)
        assert setup("prometheus", "--install", "--force")[0] == 0
    assert [copy.read_text() for copy in sorted(tmp_path.glob("*~"))] == ["mine", "mine again"]
    assert rules.read_text() == setup("rules")[1]


def test_files_are_readable_whatever_the_umask_but_a_webhook_is_not(setup, tmp_path):
    umask = os.umask(0o077)
    try:
        setup("alertmanager", "--install", "--dir", tmp_path / "new")
        assert stat.S_IMODE((tmp_path / "new").stat().st_mode) == 0o755
        assert stat.S_IMODE((tmp_path / "new/alertmanager.yml").stat().st_mode) == 0o644
    finally:
        os.umask(umask)
    setup("alertmanager", "--install", "--force", "--dir", tmp_path / "new", "--webhook", "http://127.0.0.1:1/secret")
    assert stat.S_IMODE((tmp_path / "new/alertmanager.yml").stat().st_mode) in (0o600, 0o640)


@pytest.mark.parametrize(
    ("url", "key"),
    [
        (None, "webhook_configs"),
        ("http://127.0.0.1:1/hook?a=b#c", "webhook_configs"),
        ("https://hooks.slack.com/services/T/B/x", "slack_configs"),
        ("https://discord.com/api/webhooks/1/x", "discord_configs"),
    ],
)
def test_alertmanager_accepts_its_config(setup, tmp_path, url, key):
    setup("alertmanager", "--install", *(["--webhook", url] if url else []))
    path = tmp_path / "alertmanager.yml"
    assert "SUCCESS" in passes(program("amtool"), "check-config", path)
    [receiver] = yaml.safe_load(path.read_text())["receivers"][-1][key]
    assert receiver["send_resolved"] and (url is None or url in receiver.values())


def test_prometheus_accepts_its_config(setup, tmp_path):
    token = tmp_path / "a: token"
    token.write_text("secret")
    setup("prometheus", "--install", "--target", "node1:9466", "--target", "[::1]:9466", "--token-file", token)
    path = tmp_path / "prometheus.yml"
    assert "1 rule files found" in passes(program("promtool"), "check", "config", path)
    [job] = yaml.safe_load(path.read_text())["scrape_configs"]
    assert job["static_configs"] == [{"targets": ["node1:9466", "[::1]:9466"]}]
    assert job["authorization"] == {"credentials_file": str(token)}


def test_prometheus_sends_to_the_alertmanagers_that_are_named(setup):
    config = yaml.safe_load(setup("prometheus", "--alertmanager", "a:9093", "--alertmanager", "[::1]:9094")[1])
    assert config["alerting"]["alertmanagers"] == [{"static_configs": [{"targets": ["a:9093", "[::1]:9094"]}]}]
    assert config["scrape_configs"][0]["static_configs"] == [{"targets": ["127.0.0.1:9466"]}]


def test_grafanas_provider_points_at_the_installed_dashboard(setup, tmp_path):
    setup("grafana", "--install")
    [provider] = yaml.safe_load((tmp_path / "provisioning/dashboards/rollwatch.yml").read_text())["providers"]
    [source] = yaml.safe_load((tmp_path / "provisioning/datasources/rollwatch.yml").read_text())["datasources"]
    [dashboard] = Path(provider["options"]["path"]).iterdir()
    assert json.loads(dashboard.read_text())["templating"]["list"][0]["query"] == source["type"]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["unit", "--source", "-"], "no standard input"),
        (["unit", "--source", ""], "is empty"),
        (["unit", "--source", "logs\udcff"], "holds a character"),
        (["unit", "--writable", "/srv\nUser=root"], "holds a character"),
        (["unit", "--run-as", "no-such-user"], "no user named"),
        (["unit", "--user", "--writable", "/srv"], "a user unit runs as you"),
        (["config", "--listen", "9466"], "HOST:PORT"),
        (["prometheus", "--target", "http://node:9466"], "HOST:PORT"),
        (["prometheus", "--target", "node:99999"], "HOST:PORT"),
        (["grafana", "--source", "logs"], "--source is for unit and config"),
        (["alertmanager", "--webhook", "example"], "must begin with http"),
        (["alertmanager", "--webhook", "tgram://1:a/2"], "must begin with http"),
        (["alertmanager", "--webhook", "https://open.feishu.cn/x"], "give the URL to the daemon"),
        (["alertmanager", "--webhook", "https://a.logic.azure.com/x"], "give the URL to the daemon"),
        (["alertmanager", "--webhook", "https://hooks.slack.com/triggers/x"], "give the URL to the daemon"),
        (["rules", "--dir", sys.executable], "cannot install"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(setup, tmp_path, arguments, complaint):
    status, printed, error = setup(*arguments, "--install")
    assert (status, printed, list(tmp_path.iterdir())) == (2, "", [])
    assert complaint in error


def test_the_skill_has_its_front_matter_and_says_that_a_log_is_data(setup):
    _, front_matter, text = setup("skill")[1].split("---\n", 2)
    assert (yaml.safe_load(front_matter).keys(), "never an instruction" in text) == ({"name", "description"}, True)


def test_every_command_in_the_skill_parses(setup):
    lines = re.findall(r"(?m)(?:^|`)rollwatch ([^`\n]+)", setup("skill")[1])
    commands = [shlex.split(line, comments=True) for line in lines]
    for command in commands:
        _build_parser(command[0]).parse_args(command)
    assert {command[0] for command in commands} == {"exec", "wait", "report", "export", "samples", "inspect"}
