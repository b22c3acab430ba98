"""The credentials and certificate authority of one run, and the variables that point a program at its proxy."""

import json
import os
import ssl
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Final, NamedTuple

import certifi
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_SHIM_DIRECTORY: Final = Path(__file__).with_name("shims")
_PROXY_VARIABLES: Final = ("http_proxy", "https_proxy", "all_proxy")
_CA_VARIABLES: Final = (
    "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "AWS_CA_BUNDLE", "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO", "DENO_CERT", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "HTTPLIB2_CA_CERTS", "NIX_SSL_CERT_FILE",
    "PIP_CERT",
)  # fmt: skip


class ProxyConfig(NamedTuple):
    run_id: str
    credentials: str  # user:password
    port: int
    ca_key: ec.EllipticCurvePrivateKey  # Never written to a file.
    ca_certificate: x509.Certificate
    ca_path: str
    bundle_path: str  # The roots that the user trusts, and the run's CA.


def create_config(directory: str, port: int) -> ProxyConfig:
    run_id, key = os.urandom(8).hex(), ec.generate_private_key(ec.SECP256R1())
    certificate = _create_ca_certificate(key, f"Owl Ledger run {run_id}")
    ca_path, bundle_path = Path(directory, "ca.pem"), Path(directory, "bundle.pem")
    ca_path.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
    bundle_path.write_bytes(b"\n".join([ca_path.read_bytes(), *_read_trusted_roots()]))
    return ProxyConfig(run_id, f"owl:{os.urandom(16).hex()}", port, key, certificate, str(ca_path), str(bundle_path))


def _create_ca_certificate(key: ec.EllipticCurvePrivateKey, common_name: str) -> x509.Certificate:
    name, now = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)]), datetime.now(UTC)
    usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)  # keyCertSign and cRLSign.
    return (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=2))
        .not_valid_after(now + timedelta(days=3650))
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )


def _read_trusted_roots() -> list[bytes]:
    """Return the system's roots, which SSL_CERT_FILE replaces, and every other bundle that the environment names."""
    paths = [ssl.get_default_verify_paths().cafile or certifi.where(), *map(os.environ.get, _CA_VARIABLES)]
    bundles = []
    for path in dict.fromkeys(filter(None, paths)):
        with suppress(OSError):
            bundles.append(Path(path).read_bytes())
    return bundles


def _write_wgetrc(bundle_path: str) -> str:
    """Wget reads no CA variable, so extend the user's settings file. Return the path of the copy."""
    path, settings = Path(bundle_path).with_name("wgetrc"), b""
    with suppress(OSError):
        settings = Path(os.environ.get("WGETRC") or "~/.wgetrc").expanduser().read_bytes()
    path.write_bytes(settings + b"\nca_certificate = " + os.fsencode(bundle_path) + b"\n")
    return str(path)


def build_child_environment(config: ProxyConfig) -> dict[str, str]:
    proxy_url = f"http://{config.credentials}@127.0.0.1:{config.port}"
    preload = json.dumps(str(_SHIM_DIRECTORY / "preload.cjs"), ensure_ascii=False)
    overrides = {
        **{spelling: proxy_url for name in _PROXY_VARIABLES for spelling in (name, name.upper())},
        **dict.fromkeys(("no_proxy", "NO_PROXY"), ""),
        **dict.fromkeys(_CA_VARIABLES, config.bundle_path),
        "NODE_USE_ENV_PROXY": "1",
        "NODE_OPTIONS": f"--require {preload} {os.environ.get('NODE_OPTIONS', '')}".strip(),
        "PYTHONPATH": os.pathsep.join(filter(None, (str(_SHIM_DIRECTORY), os.environ.get("PYTHONPATH")))),
        "WGETRC": _write_wgetrc(config.bundle_path),
        "OWL_RUN_ID": config.run_id,
        "OWL_RUN_PROXY": proxy_url,
        "OWL_RUN_CA": config.ca_path,
    }
    # For the ledger's own background worker, which outlives the run.
    original = json.dumps({name: os.environ.get(name) for name in overrides})
    return {**os.environ, **overrides, "OWL_RUN_ORIGINAL_ENVIRONMENT": original}
