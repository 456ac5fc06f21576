// Uses the official Java client as an operator would, with its default settings. e2e/operators_test.go describes its arguments and output.

import io.kubernetes.client.informer.ResourceEventHandler;
import io.kubernetes.client.informer.SharedInformerFactory;
import io.kubernetes.client.openapi.apis.CoreV1Api;
import io.kubernetes.client.openapi.models.V1ConfigMap;
import io.kubernetes.client.openapi.models.V1ConfigMapList;
import io.kubernetes.client.openapi.models.V1ObjectMeta;
import io.kubernetes.client.util.ClientBuilder;
import java.util.concurrent.Callable;

public class Official {
  public static void main(String[] args) throws Exception {
    var client = ClientBuilder.standard().build().setReadTimeout(0);
    var core = new CoreV1Api(client);
    var informers = new SharedInformerFactory(client);
    informers.sharedIndexInformerFor(
        p -> core.listNamespacedConfigMap(args[0]).fieldSelector("metadata.name=stamp")
            .resourceVersion(p.resourceVersion).timeoutSeconds(p.timeoutSeconds).watch(p.watch).buildCall(null),
        V1ConfigMap.class, V1ConfigMapList.class
    ).addEventHandler(new ResourceEventHandler<V1ConfigMap>() {
      public void onAdd(V1ConfigMap stamp) {
        System.out.println("record event " + System.currentTimeMillis() + " " + stamp.getData().get("n"));
      }

      public void onUpdate(V1ConfigMap old, V1ConfigMap stamp) {
        onAdd(stamp);
      }

      public void onDelete(V1ConfigMap stamp, boolean unknown) {}
    });
    informers.startAllRegisteredInformers();
    new Thread(() -> {
      for (int i = 0; i < 3000; i++) {
        String token = args[2] + "-" + i;
        record("create", token, 20, () -> {
          core.createNamespacedConfigMap(args[1], new V1ConfigMap().metadata(new V1ObjectMeta().generateName("made-")).putDataItem("token", token)).execute();
          return token;
        });
      }
    }).start();
    for (int i = 0; i < 3000; i++) {
      record("read", "0", 200, () -> core.readNamespacedConfigMap("stamp", args[0]).execute().getData().get("n"));
    }
    System.exit(0);
  }

  static void record(String kind, String value, long pause, Callable<String> call) {
    long start = System.currentTimeMillis();
    String error = "";
    try {
      value = call.call();
    } catch (Exception e) {
      error = e.toString().replace('\n', ' ');
    }
    System.out.println("record " + kind + " " + System.currentTimeMillis() + " " + value + " " + start + " " + error);
    java.util.concurrent.locks.LockSupport.parkNanos(pause * 1_000_000);
  }
}
