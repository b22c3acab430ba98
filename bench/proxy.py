"""The cost of `owl run`: start-up, latency on a kept-alive TLS connection, and memory while 1 GB passes."""

import http.client
import itertools
import ssl
import subprocess
import sys
import tempfile
from base64 import b64encode
from pathlib import Path
from urllib.parse import urlsplit

from bench.timing import build_environment, format_duration, measure_command, measure_medians, report_row, run_command

_RUN_PROVIDER = """
import pathlib, sys
from tests.proxy.mock_provider import MockProvider
with MockProvider(pathlib.Path(sys.argv[1])) as provider:
    print(provider.url, flush=True)
    sys.stdin.read()
"""
_PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


def measure_proxy(directory: Path) -> None:
    certificate_path = directory / "provider.pem"
    environment = build_environment(directory / "proxy") | {"no_proxy": "*"}
    environment |= dict.fromkeys(("SSL_CERT_FILE", "CURL_CA_BUNDLE"), str(certificate_path))
    with subprocess.Popen([sys.executable, "-c", _RUN_PROVIDER, certificate_path], **_PIPES) as provider:
        url = provider.stdout.readline().strip()
        _measure_startup(url, environment)
        _measure_latency(url, environment)
        _measure_memory(url, environment, directory)


def _measure_startup(url: str, environment: dict[str, str]) -> None:
    curl = ["curl", "-sSf", url]
    commands = {"direct": curl, "proxied": ["owl", "run", *curl]}
    seconds = measure_medians(
        {name: lambda c=command: run_command(c, environment) for name, command in commands.items()}, 7
    )
    added = seconds["proxied"] - seconds["direct"]
    report_row("`owl run`: start, first request and exit", format_duration(added), "", "", "1 s", added < 1)


def _measure_latency(url: str, environment: dict[str, str]) -> None:
    script = 'echo "$https_proxy $SSL_CERT_FILE"; cat'
    with subprocess.Popen(["owl", "run", "sh", "-c", script], env=environment, **_PIPES) as program:
        proxy_url, bundle_path = program.stdout.readline().split()
        proxy, server, context = urlsplit(proxy_url), urlsplit(url), ssl.create_default_context(cafile=bundle_path)
        direct = http.client.HTTPSConnection(server.hostname, server.port, context=context)
        proxied = http.client.HTTPSConnection(proxy.hostname, proxy.port, context=context)
        credentials = b64encode(f"{proxy.username}:{proxy.password}".encode()).decode()
        proxied.set_tunnel(server.hostname, server.port, {"Proxy-Authorization": f"Basic {credentials}"})
        numbers = itertools.count(1)
        requests = {
            "GET": lambda: ("GET", f"/items/{next(numbers)}?page=2", None),
            "POST": lambda: ("POST", "/search", b'{"query": "owls %d", "limit": 20}' % next(numbers)),
            "payment": lambda: (
                "POST",
                "/v1/transfers",
                b"amount=500&currency=usd&destination=acct_%d" % next(numbers),
            ),
        }
        for name, build_request in requests.items():

            def send_request(connection, build_request=build_request):
                connection.request(*build_request())
                with connection.getresponse() as response:
                    assert response.read() and response.status == 200

            seconds = measure_medians(
                {"direct": lambda: send_request(direct), "proxied": lambda: send_request(proxied)}, 300
            )
            added, is_payment = seconds["proxied"] - seconds["direct"], name == "payment"
            baseline = f"direct: {format_duration(seconds['direct'])}"
            target = "" if is_payment else "3 ms"
            report_row(
                f"`owl run`: added to a {name}",
                format_duration(added),
                baseline,
                "",
                target,
                is_payment or added < 0.003,
            )


def _measure_memory(url: str, environment: dict[str, str], directory: Path) -> None:
    with open(directory / "upload.bin", "wb") as file:
        file.truncate(1 << 30)
    transfers = {
        "download": [f"{url}/download?megabytes=1024"],
        "upload": [f"{url}/upload", "-X", "POST", "-T", file.name],
    }
    for name, arguments in transfers.items():
        usage = measure_command(["owl", "run", "curl", "-sSf", *arguments], environment)
        description = f"{usage.megabytes:.0f} MB, {1024 / usage.seconds:.0f} MB/s"
        report_row(f"`owl run`: memory for a 1 GB {name}", description, "", "", "150 MB", usage.megabytes < 150)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        measure_proxy(Path(temporary_directory))
