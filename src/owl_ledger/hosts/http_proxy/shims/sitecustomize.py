"""Send Python clients that ignore proxy variables through `owl run`, and trust its CA beside a bundled CA file.

This runs in the program's own interpreter: it must parse on Python 2, and patches 3.6 or later. A module is patched
only when it is imported.
"""

# mypy: ignore-errors
# ruff: noqa: UP031
import os
import sys

_PROXY_URL = os.environ.get("OWL_RUN_PROXY")


def _patch_ssl(module):
    load_verify_locations = module.SSLContext.load_verify_locations
    ca_path = os.environ.get("OWL_RUN_CA", "")

    def load_with_run_ca(context, *args, **kwargs):
        load_verify_locations(context, *args, **kwargs)
        if os.path.exists(ca_path):
            load_verify_locations(context, ca_path)

    module.SSLContext.load_verify_locations = load_with_run_ca


def _wrap_create_connection(create_connection):
    from base64 import b64encode

    credentials, _, authority = _PROXY_URL[len("http://") :].partition("@")
    proxy_address = ("127.0.0.1", int(authority.rpartition(":")[2]))

    def create_tunnel(address, *args, **kwargs):
        connection = create_connection(proxy_address, *args, **kwargs)
        if tuple(address) == proxy_address:
            return connection
        host = address[0].strip("[]")
        target = "%s:%s" % ("[%s]" % host if ":" in host else host.encode("idna").decode(), address[1])
        authorization = b64encode(credentials.encode()).decode()
        request = "CONNECT %s HTTP/1.1\r\nProxy-Authorization: Basic %s\r\n\r\n" % (target, authorization)
        connection.sendall(request.encode())
        with connection.makefile("rb", buffering=0) as response:
            status_line = response.readline()
            while response.readline().strip():
                pass
        if b" 200 " not in status_line:
            connection.close()
            raise ConnectionRefusedError("owl run could not connect to %s: %s" % (target, status_line.decode().strip()))
        return connection

    return create_tunnel


def _patch_http_client(module):
    initialize = module.HTTPConnection.__init__

    def initialize_with_tunnel(connection, *args, **kwargs):
        initialize(connection, *args, **kwargs)
        connection._create_connection = _wrap_create_connection(connection._create_connection)

    module.HTTPConnection.__init__ = initialize_with_tunnel


def _patch_urllib3(module):
    module.create_connection = _wrap_create_connection(module.create_connection)


def _patch_httpx(module):
    def patch_transport(transport_class):
        initialize = transport_class.__init__

        def initialize_with_proxy(transport, *args, **kwargs):
            if not kwargs.get("proxy") and not kwargs.get("uds"):
                kwargs["proxy"] = module.Proxy(_PROXY_URL)
            initialize(transport, *args, **kwargs)

        transport_class.__init__ = initialize_with_proxy

    patch_transport(module.HTTPTransport)
    patch_transport(module.AsyncHTTPTransport)


def _patch_aiohttp(module):
    send_request = module.ClientSession._request

    def send_through_proxy(session, *args, **kwargs):
        if not kwargs.get("proxy") and isinstance(session.connector, module.TCPConnector):
            kwargs["proxy"] = _PROXY_URL
        return send_request(session, *args, **kwargs)

    module.ClientSession._request = send_through_proxy


_PATCHES = {
    "ssl": _patch_ssl,
    "http.client": _patch_http_client,
    "urllib3.util.connection": _patch_urllib3,
    "httpx": _patch_httpx,
    "httpx2": _patch_httpx,
    "aiohttp": _patch_aiohttp,
}


class _PatchingFinder:
    def find_spec(self, name, path=None, target=None):
        if name not in _PATCHES:
            return None
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec and spec.loader:
            exec_module = spec.loader.exec_module

            def exec_and_patch(module):
                exec_module(module)
                if module.__name__ == name:
                    _PATCHES[name](module)

            spec.loader.exec_module = exec_and_patch
        return spec


def _install_patches():
    for name in _PATCHES.keys() & sys.modules.keys():
        _PATCHES[name](sys.modules[name])
    sys.meta_path.insert(0, _PatchingFinder())


def _import_next_sitecustomize():
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    this_module = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if "sitecustomize" not in str(error):
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this_module)


if _PROXY_URL and sys.version_info >= (3, 6):
    _install_patches()
_import_next_sitecustomize()
