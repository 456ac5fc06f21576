// Uses the official JavaScript client as an operator would, with its default settings. e2e/operators_test.go describes its arguments and output.
const { setTimeout: sleep } = require("node:timers/promises");
const k8s = require("@kubernetes/client-node");

const [namespace, target, name] = process.argv.slice(2);
const config = new k8s.KubeConfig();
config.loadFromDefault();
const core = config.makeApiClient(k8s.CoreV1Api);

async function record(kind, value, pause, call) {
  const start = Date.now();
  let error = "";
  try {
    value = (await call()).data[kind === "read" ? "n" : "token"];
  } catch (e) {
    error = String(e).replaceAll("\n", " ");
  }
  console.log(`record ${kind} ${Date.now()} ${value} ${start} ${error}`);
  await sleep(pause);
}

async function create() {
  for (let i = 0; i < 3000; i++) {
    const body = { metadata: { generateName: "made-" }, data: { token: `${name}-${i}` } };
    await record("create", body.data.token, 20, () => core.createNamespacedConfigMap({ namespace: target, body }));
  }
}

async function read() {
  for (let i = 0; i < 3000; i++) {
    await record("read", 0, 200, () => core.readNamespacedConfigMap({ namespace, name: "stamp" }));
  }
  process.exit();
}

const fieldSelector = "metadata.name=stamp";
const list = () => core.listNamespacedConfigMap({ namespace, fieldSelector });
const informer = new k8s.ListWatch(`/api/v1/namespaces/${namespace}/configmaps`, new k8s.Watch(config), list, false, undefined, fieldSelector);
for (const verb of ["add", "update"]) {
  informer.on(verb, (stamp) => console.log(`record event ${Date.now()} ${stamp.data.n}`));
}
informer.on("error", (e) => console.log("the informer has stopped:", e));
informer.start();
create();
read();
