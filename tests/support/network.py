"""Helpers for connection tests: port recording, a SOCKS proxy and TLS for the scripted backend."""

import socket
import ssl
import threading
from contextlib import contextmanager, suppress

import openai

from shim.sdk import openai_sdk

httpx = openai_sdk.get_httpx_module(openai.DefaultHttpxClient)


def record_client_ports(backend):
    """Returns a list to which the client port of each new connection is appended."""
    ports = []
    backend._server.verify_request = lambda connection, address: ports.append(address[1]) or True
    return ports


def get_backend_address(backend):
    return backend.url.split("/")[2]


@contextmanager
def start_socks_proxy(backend):
    """Yields the address of a SOCKS 5 proxy that forwards one connection, for any IPv4 address, to `backend`."""

    def serve_connection():
        with suppress(OSError):
            connection, address = listener.accept()
            connection.recv(3, socket.MSG_WAITALL)
            connection.sendall(b"\5\0")
            connection.recv(10, socket.MSG_WAITALL)
            connection.sendall(b"\5\0\0\1" + bytes(6))
            backend._server.process_request(connection, address)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve_connection, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def enable_tls(backend, authority, client_certificates=ssl.CERT_NONE):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = client_certificates
    backend._server.socket = context.wrap_socket(backend._server.socket, server_side=True)
