"""Making, fetching and deleting responses over HTTP."""

from tests.router.server.wire import RESPONSES, http, post


def bearer(key):
    return key and {"authorization": f"Bearer {key}"}


def make(server, text="Hi", after=None, key=None, **more):
    """A new response's body. `after` is the body of the one that it continues."""
    previous = after and after["id"]
    reply = post(server, RESPONSES, text, bearer(key), previous_response_id=previous, **more)
    assert reply.status_code == 200, reply.text
    return reply.json()


def fetch(server, made, suffix="", key=None, method="GET"):
    return http.request(method, f"{server.url}{RESPONSES}/{made['id']}{suffix}", headers=bearer(key))


def delete(server, made, key=None):
    return fetch(server, made, key=key, method="DELETE")


def events(server, made, key=None):
    return http.get(f"{server.url}/v1/streams/{made['id']}/events", headers=bearer(key))


def stored_bytes(server):
    return server.metrics()["thinkroute_stored_bytes"]
