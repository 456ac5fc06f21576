"""Reads with the official Python client until it is stopped. It repeats nothing, so one failed read ends it."""
import time

from kubernetes import client, config

settings = client.Configuration()
config.load_kube_config(client_configuration=settings)
settings.retries = False
core = client.CoreV1Api(client.ApiClient(settings))
for _ in range(6000):
    core.read_namespace("default", _request_timeout=10)
    print("python read", flush=True)
    time.sleep(0.1)
