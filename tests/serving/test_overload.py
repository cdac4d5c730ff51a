"""A server with slow clients, too many of them, or too large a request."""

import asyncio
import json
import signal
import socket
import time

import pytest

from tests.serving.running import running_server, wait_until
from xcrossnet_rec.serving import limits, messages
from xcrossnet_rec.serving.messages import Refusal
from xcrossnet_rec.serving.settings import ServerSettings

HEAD = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"


@pytest.fixture(scope="module")
def server(shop_bundle):
    options = ["--client-seconds=0.5", "--max-values=20000", "--max-queue=4"]
    with running_server(shop_bundle, *options) as running:
        yield running
        assert "Traceback" not in running.log()


def connect(server, sent=b""):
    client = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), 60)
    client.sendall(sent)
    return client


def read_to_end(client):
    with client, client.makefile("rb") as file:
        return file.read()


def test_a_client_that_stalls_at_any_point_is_dropped(server):
    silent, *begun = (connect(server, sent) for sent in (b"", HEAD[:30], HEAD % 50 + b"{"))
    assert read_to_end(silent) == b""
    for answer in map(read_to_end, begun):
        assert answer.startswith(b"HTTP/1.1 408") and b"--client-seconds" in answer


def test_a_trickle_is_dropped_and_a_steady_upload_is_not(server):
    with connect(server, HEAD % 1000) as client, pytest.raises(ConnectionError):
        for _ in range(999):
            client.sendall(b" ")
            time.sleep(0.05)
    with connect(server, HEAD % 200_012) as client:
        for _ in range(20):  # twice --client-seconds in all
            client.sendall(b" " * 10_000)
            time.sleep(0.05)
        client.sendall(b'{"rows": []}')
        assert client.recv(12) == b"HTTP/1.1 200"


def test_a_client_that_reads_no_answers_is_dropped(server):
    with connect(server, b"GET /docs HTTP/1.1\r\nHost: localhost\r\n\r\n" * 6000) as client:
        wait_until(lambda: is_reset(client))


def is_reset(client):
    try:
        client.send(b" ")
    except ConnectionError:
        return True
    return False


def test_endless_headers_are_refused(server):
    with connect(server, b"GET /v2 HTTP/1.1\r\nLong: ") as client, pytest.raises(ConnectionError):
        for _ in range(2000):
            client.sendall(b"x" * 50_000)


def test_too_many_values_are_refused_before_they_are_parsed(server):
    answer = server.client.post("/predict", content=b'{"rows": [' + b"[]," * 10_001)
    assert answer.status_code == 413 and "--max-values" in answer.json()["error"]


def test_a_burst_is_answered_or_told_to_retry(server, shop_bundle):
    body = (shop_bundle / "example.json").read_bytes()
    server.process.send_signal(signal.SIGSTOP)  # so that all arrive at one instant
    try:
        clients = [connect(server, HEAD % len(body) + body) for _ in range(30)]
    finally:
        server.process.send_signal(signal.SIGCONT)
    answers = list(map(read_to_end, clients))
    refused = [answer for answer in answers if not answer.startswith(b"HTTP/1.1 200")]
    assert len(refused) <= 26
    assert all(b" 503 " in answer and b"retry-after: 1" in answer for answer in refused)
    server.client.post("/predict", content=body).raise_for_status()


@pytest.mark.parametrize("size", [10, 50_000])
def test_the_queue_is_bounded_in_length_and_in_time(size, monkeypatch):
    queue = limits.RequestQueue(ServerSettings.model_construct(max_queue=4, max_body_mb=1))

    async def burst(work):
        turns = (queue._in_turn(work, bytes(size)) for _ in range(7))
        answers = await asyncio.gather(*turns, return_exceptions=True)
        return [answer.status if isinstance(answer, Refusal) else 200 for answer in answers]

    assert asyncio.run(burst(len)) == [200] * 4 + [503] * 3
    monkeypatch.setattr(limits, "_LONGEST_WAIT", 0.1)
    assert asyncio.run(burst(lambda _: time.sleep(0.15)))[2:] == [503] * 5


def test_infer_takes_any_number_of_inputs():
    tensors = [{"name": f"list_{at}", "datatype": "BYTES", "shape": [1, 0]} for at in range(99)]
    body = json.dumps({"inputs": tensors}).encode()
    assert len(limits.parse_body(messages.InferRequest, body, 1000).inputs) == 99


def test_a_stop_waits_for_no_stalled_client(shop_bundle):
    with running_server(shop_bundle, "--client-seconds=600") as server:
        clients = [connect(server, sent) for sent in (b"", HEAD[:30], HEAD % 50 + b"{")]
        server.version()  # by now it has read them
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(20) == 0
        assert read_to_end(clients[2]).startswith(b"HTTP/1.1 408")
        assert "Traceback" not in server.log() and "ERROR" not in server.log()
        for client in clients:
            client.close()


def test_the_most_rows_fit_however_many_columns_the_model_has(sample_bundle):
    (row,) = json.loads((sample_bundle / "example.json").read_text())["rows"]
    rows = [dict.fromkeys([*row, "label", "id"], 1)] * 13_000
    assert len(rows) * len(row) > 500_000
    with running_server(sample_bundle, "--max-rows=13000") as server:
        answer = server.client.post("/predict", json={"rows": rows}).raise_for_status()
    assert len(answer.json()["probabilities"]) == len(rows)
