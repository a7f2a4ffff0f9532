"""Makes the calls that stdin describes with grpcio, and prints the status of each."""

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
from probe_pb2 import Task


def status(channel, method, messages):
    path = f"/probe.Probe/{method}"
    calls = {
        "Unary": lambda: channel.unary_unary(path)(messages[0]),
        "Download": lambda: list(channel.unary_stream(path)(messages[0])),
        "Upload": lambda: channel.stream_unary(path)(iter(messages)),
        "Chat": lambda: list(channel.stream_stream(path)(iter(messages))),
    }
    try:
        calls[method]()
        return 0
    except grpc.RpcError as error:
        return error.code().value[0]


def run(order):
    payloads = (bytes([byte]) * length for byte, length in enumerate(order["lengths"]))
    messages = [Task(payload=payload).SerializeToString() for payload in payloads]
    options = [("grpc.service_config", order["config"]), ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(f"ipv4:{order['target']}", options) as channel:
        socket.create_connection(("127.0.0.1", order["start_port"])).close()
        with ThreadPoolExecutor(order["concurrency"]) as callers:
            methods = [order["method"]] * order["calls"] * order["concurrency"]
            return list(callers.map(lambda method: status(channel, method, messages), methods))


with ThreadPoolExecutor(8) as pool:
    json.dump(list(pool.map(run, json.load(sys.stdin))), sys.stdout)
