// Uses fabric8 as an operator would, with its default settings. e2e/operators_test.go describes its arguments and output.

import io.fabric8.kubernetes.api.model.ConfigMap;
import io.fabric8.kubernetes.api.model.ConfigMapBuilder;
import io.fabric8.kubernetes.client.KubernetesClientBuilder;
import io.fabric8.kubernetes.client.informers.ResourceEventHandler;
import java.util.concurrent.Callable;

public class Fabric8 {
  public static void main(String[] args) throws Exception {
    var client = new KubernetesClientBuilder().build();
    var configMaps = client.configMaps().inNamespace(args[0]);
    configMaps.withName("stamp").inform(new ResourceEventHandler<ConfigMap>() {
      public void onAdd(ConfigMap stamp) {
        System.out.println("record event " + System.currentTimeMillis() + " " + stamp.getData().get("n"));
      }

      public void onUpdate(ConfigMap old, ConfigMap stamp) {
        onAdd(stamp);
      }

      public void onDelete(ConfigMap stamp, boolean unknown) {}
    });
    new Thread(() -> {
      for (int i = 0; i < 3000; i++) {
        String token = args[2] + "-" + i;
        record("create", token, 20, () -> {
          var made = new ConfigMapBuilder().withNewMetadata().withGenerateName("made-").endMetadata().addToData("token", token).build();
          client.configMaps().inNamespace(args[1]).resource(made).create();
          return token;
        });
      }
    }).start();
    for (int i = 0; i < 3000; i++) {
      record("read", "0", 200, () -> configMaps.withName("stamp").require().getData().get("n"));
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
