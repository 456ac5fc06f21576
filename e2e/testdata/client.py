"""Uses the official Python client as an operator would: write, read and watch."""
import sys

from kubernetes import client, config, watch

config.load_kube_config()
core, namespace = client.CoreV1Api(), sys.argv[1]
made = core.create_namespaced_secret(namespace, client.V1Secret(metadata=client.V1ObjectMeta(generate_name="python-")))
name = made.metadata.name
assert core.read_namespaced_secret(name, namespace).metadata.uid == made.metadata.uid
for event in watch.Watch().stream(core.list_namespaced_secret, namespace, field_selector="metadata.name=" + name, timeout_seconds=60):
    print("python saw", event["type"])
    break
