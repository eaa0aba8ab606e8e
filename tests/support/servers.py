"""Real monitoring servers on loopback, started from the files that `rollwatch setup` installs."""

import json
import subprocess
from urllib.parse import urlencode

from tests.support.processes import eventually, free_port, http_get, program, rollwatch


def install(what, folder, *options):
    result = rollwatch("setup", what, "--install", "--dir", folder, *options)
    assert result.returncode == 0, result.stderr
    return result


def passes(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def rewrite(path, changes):
    text = path.read_text()
    for old, new in changes.items():
        assert old in text, f"{path.name} no longer holds {old}"
        text = text.replace(old, new)
    path.write_text(text)


class Server:
    def __init__(self, log_path, *command):
        self.address = f"127.0.0.1:{free_port()}"
        with log_path.open("wb") as log:
            self._process = subprocess.Popen([*command, f"--web.listen-address={self.address}"], stderr=log)
        self._log_path = log_path

    def __enter__(self):
        try:
            eventually(lambda: http_get(f"http://{self.address}/-/ready")[0] == 200 or self._process.poll() is not None)
            assert self._process.poll() is None, self._log_path.read_text()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()


class Alertmanager(Server):
    def __init__(self, folder):
        super().__init__(
            folder / "alertmanager.log",
            program("prometheus-alertmanager", "alertmanager"),
            f"--config.file={folder}/alertmanager.yml",
            f"--storage.path={folder}/alertmanager-data",
            "--cluster.listen-address=",
        )


class Prometheus(Server):
    def __init__(self, folder):
        super().__init__(
            folder / "prometheus.log",
            program("prometheus"),
            f"--config.file={folder}/prometheus.yml",
            f"--storage.tsdb.path={folder}/prometheus-data",
        )

    def query(self, expression):
        status, body = http_get(f"http://{self.address}/api/v1/query?{urlencode({'query': expression})}")
        assert status == 200, f"{expression}: {body}"
        return json.loads(body)["data"]["result"]
