"""Uses the official Python client as an operator would, with its default settings. e2e/operators_test.go describes its arguments and output."""
import os
import sys
import threading
import time

from kubernetes import client, config, watch

namespace, target, name = sys.argv[1:]
try:
    config.load_incluster_config()
except config.ConfigException:
    config.load_kube_config()
core = client.CoreV1Api()


def now():
    return time.time_ns() // 1_000_000


def say(line):
    os.write(1, f"record {line}\n".encode())


def record(kind, value, pause, call):
    start, error = now(), ""
    try:
        value = call().data["n" if kind == "read" else "token"]
    except Exception as e:
        error = f"{type(e).__name__}: {e}".replace("\n", " ")
    say(f"{kind} {now()} {value} {start} {error}")
    time.sleep(pause)


def follow():
    for event in watch.Watch().stream(core.list_namespaced_config_map, namespace, field_selector="metadata.name=stamp"):
        say(f"event {now()} {event['object'].data['n']}")


def create():
    for i in range(3000):
        body = {"metadata": {"generateName": "made-"}, "data": {"token": f"{name}-{i}"}}
        record("create", f"{name}-{i}", 0.02, lambda: core.create_namespaced_config_map(target, body))


for work in follow, create:
    threading.Thread(target=work, daemon=True).start()
for _ in range(3000):
    record("read", 0, 0.2, lambda: core.read_namespaced_config_map("stamp", namespace))
