"""The installed hook: send the event to a resident worker, or else handle it in this process.

It runs under `python -S` as a top-level module, so it imports only built-in modules until it needs the fallback.

    client: identity    worker: its process id    client: request    worker: exit code, stdout, stderr

The request is sent only after the worker has responded, so a stalled worker never handles one late. A worker that
stalls or dies after that is killed, and the request is repeated here under the same id, which makes it idempotent.
"""

import marshal
import posix
import sys
lazy import _socket
lazy import gc
lazy import io
lazy import site
lazy import time
lazy from collections.abc import Mapping

lazy from owl_ledger.hosts.hook import run_hook

_HANDSHAKE_TIMEOUT_SECONDS = 0.25
_RESPONSE_TIMEOUT_SECONDS = 6.0  # Above the lock timeout.
_RESTART_INTERVAL_SECONDS = 10
_SIGKILL = 9
# The variables that can change a hook's behavior. A worker has these and no others, so it holds no host's API key.
_VARIABLE_PREFIXES = (b"OWL_", b"SPEND_LEDGER_", b"XDG_", b"PG", b"SSL_", b"PYTHON", b"LC_", b"LD_", b"DYLD_", b"TZ")
_VARIABLE_SUFFIXES = (b"HOME", b"_CONFIG_DIR", b"_STATE_DIR", b"_PROXY", b"_proxy", b"_CA_BUNDLE", b"DISPLAY")
_VARIABLE_NAMES = (b"PATH", b"LANG", b"TMPDIR", b"DBUS_SESSION_BUS_ADDRESS")


def select_variables(environment: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    return {
        name: environment[name]
        for name in sorted(environment)
        if name.startswith(_VARIABLE_PREFIXES) or name.endswith(_VARIABLE_SUFFIXES) or name in _VARIABLE_NAMES
    }


def compute_identity(program: str, variables: dict[bytes, bytes]) -> str:
    """Describe the installation and the environment. An upgrade replaces both files, and so selects a new worker."""
    versions = [(status.st_ino, status.st_mtime_ns) for status in map(posix.stat, (program, __file__))]
    paths = ("/proc/self/ns/mnt", "/proc/self/ns/net") if sys.platform == "linux" else ()
    return repr((sys.executable, versions, list(map(posix.readlink, paths)), variables))


def send_message(connection: _socket.socket, message: object) -> None:
    data = marshal.dumps(message)  # type: ignore[arg-type]
    connection.sendall(len(data).to_bytes(8) + data)


def receive_message(connection: _socket.socket) -> object:
    data = bytearray()
    while len(data) < 8 or len(data) - 8 < int.from_bytes(data[:8]):
        if not (chunk := connection.recv(1 << 16)):
            raise ConnectionError("The connection was closed.")
        data += chunk
    return marshal.loads(data[8:], allow_code=False)


def _get_socket_path(identity: str) -> str:
    """Raise OSError unless the directory is private. It is outside the home, which must stay copyable."""
    directory = f"{posix.environ.get(b'XDG_RUNTIME_DIR', b'/tmp').decode()}/owl-ledger-{posix.geteuid()}"
    if not posix.access(directory, posix.F_OK):
        posix.mkdir(directory, 0o700)
    status = posix.lstat(directory)
    if (status.st_uid, status.st_mode) != (posix.geteuid(), 0o40700):
        raise PermissionError(f"{directory} is not a private directory.")
    return f"{directory}/{int.from_bytes(identity.encode()) % (2**61 - 1):x}"  # The worker checks the whole identity.


def _call_worker(socket_path: str, identity: str, request: object) -> tuple[int, bytes, bytes]:
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.settimeout(_HANDSHAKE_TIMEOUT_SECONDS)
        connection.connect(socket_path)
        send_message(connection, identity)
        process_id = receive_message(connection)
        connection.settimeout(_RESPONSE_TIMEOUT_SECONDS)
        try:
            send_message(connection, request)
            return receive_message(connection)  # type: ignore[return-value]
        except TimeoutError:
            posix.kill(process_id, _SIGKILL)  # type: ignore[arg-type]
            raise
    finally:
        connection.close()


def _start_worker(socket_path: str, program: str, variables: dict[bytes, bytes]) -> None:
    """The marker file limits the rate of starts, for parallel hooks and for a worker that cannot run."""
    marker = f"{socket_path}.start"
    if posix.access(marker, posix.F_OK):
        if abs(time.time() - posix.stat(marker).st_mtime) < _RESTART_INTERVAL_SECONDS:
            return
        posix.unlink(marker)
    posix.close(posix.open(marker, posix.O_CREAT | posix.O_EXCL, 0o600))
    if posix.fork() == 0:
        try:  # A host waits for a hook's pipes to close, and may kill its process group.
            posix.setsid()
            for descriptor in range(3):
                posix.dup2(posix.open("/dev/null", posix.O_RDWR), descriptor)
            posix.closerange(3, 1024)
            arguments = [sys.executable, "-P", "-m", "owl_ledger.hosts.hook_worker", socket_path, program]
            posix.execve(sys.executable, arguments, variables)
        finally:
            posix._exit(1)


def minimize_import_time() -> None:
    """A hook's time is nearly all imports, and one call uses few of the names that its modules import."""
    gc.set_threshold(100_000)  # Imports allocate many objects and no garbage.
    # Other packages may rely on the side effects of their imports.
    packages = sys.stdlib_module_names | {"owl_ledger", "hook_client", "nacl"}
    sys.set_lazy_imports_filter(lambda importer, name, fromlist: str(importer).partition(".")[0] in packages)
    sys.set_lazy_imports("all")


def _run_in_process(host: str, event: bytes, request_id: str) -> int:
    site.main()
    sys.modules["_hashlib"] = None  # type: ignore[assignment]  # Loading OpenSSL costs more than its hashes save.
    minimize_import_time()
    sys.stdin = io.TextIOWrapper(io.BytesIO(event))
    return run_hook(host, request_id)


def main() -> None:
    """`sys.argv` ends with the equivalent command: PROGRAM hook HOST."""
    program, _, host = sys.argv[-3:]
    event, request_id, variables = sys.stdin.buffer.read(), posix.urandom(8).hex(), select_variables(posix.environ)
    exit_code = None
    try:
        if variables.get(b"OWL_HOOK_WORKER") != b"0":
            identity = compute_identity(program, variables)
            socket_path = _get_socket_path(identity)
            try:
                exit_code, output, errors = _call_worker(
                    socket_path, identity, (host, event, request_id, posix.getcwd())
                )
            except OSError:
                _start_worker(socket_path, program, variables)
    except OSError, ValueError:  # No worker can be used, which costs only time.
        pass
    if exit_code is None:
        exit_code, output, errors = _run_in_process(host, event, request_id), b"", b""
    for stream, data in ((sys.stdout, output), (sys.stderr, errors)):
        stream.buffer.write(data)
        stream.flush()
    posix._exit(exit_code)
