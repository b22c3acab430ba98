"""A PostgreSQL server for one test run: Debian's binaries, on loopback, in a temporary directory."""

import glob
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from itertools import count
from pathlib import Path

PASSWORD = "s3cret-of-the-tests"


def find_postgres_directory():
    """The folder with `initdb` and `postgres`, or None."""
    initdb_path = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    return initdb_path and Path(initdb_path).resolve().parent


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class PostgresCluster:
    """With `synced` false, commits outlive a killed PostgreSQL but not a power cut, and tables are made quickly."""

    def __init__(self, *, synced=False):
        self.port = find_free_port()
        self.url = f"postgresql://owl:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        self._synced = synced
        self._directory = Path(tempfile.mkdtemp(prefix="owl-postgres-"))
        self._as_user = {}
        self._schemas = count()
        (self._directory / "password").write_text(PASSWORD)
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            self._as_user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            shutil.chown(self._directory, nobody.pw_uid, nobody.pw_gid)
        options = ["-D", "data", "-U", "owl", "--pwfile=password", "-A", "md5", "-E", "UTF8", "--no-sync"]
        # A language's own order, as most databases have, so that nothing passes by relying on that of bytes.
        locale = ["--locale=C", "--locale-provider=icu", "--icu-locale=en"]
        assert self._start_program("initdb", *options, *locale).wait() == 0, self.read_log()
        self.start()

    def _start_program(self, program, *arguments):
        with open(self._directory / "log", "ab") as log:
            command = [find_postgres_directory() / program, *arguments]
            return subprocess.Popen(command, cwd=self._directory, env={}, stdout=log, stderr=log, **self._as_user)

    def read_log(self):
        return (self._directory / "log").read_text(errors="replace")

    def start(self):
        import psycopg

        settings = {"unix_socket_directories": "", "fsync": "on" if self._synced else "off", "max_connections": 200}
        flags = [f"--{name}={value}" for name, value in settings.items()]
        self._process = self._start_program("postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), *flags)
        deadline = time.monotonic() + 60
        while True:
            try:
                return self.execute_sql("SELECT 1")
            except psycopg.OperationalError:
                assert self._process.poll() is None and time.monotonic() < deadline, self.read_log()
                time.sleep(0.05)

    def crash(self):
        """Stop at once, with no checkpoint: the next start recovers from the log."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def execute_sql(self, statement):
        import psycopg

        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(statement)

    def create_schema(self):
        """The address of an empty schema, which is far cheaper than a database."""
        name = f"ledger{next(self._schemas)}"
        self.execute_sql(f"CREATE SCHEMA {name}")
        return f"{self.url}?options=-csearch_path%3D{name}"

    def close(self):
        self.crash()
        shutil.rmtree(self._directory)
