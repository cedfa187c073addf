import socket

from prefect import get_client

from pplflow.flows.temporary_server import talking_to


def test_a_proxy_is_never_asked_for_this_machine(prefect_url, monkeypatch):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{refusing.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "example.org")

        with talking_to(prefect_url), get_client(sync_client=True) as client:
            assert client.api_healthcheck() is None
