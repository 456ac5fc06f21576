package e2e

import (
	"cmp"
	"context"
	"crypto/rand"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/yaml"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/programs"
	"github.com/apilb/apilb/e2e/sandbox"
	"github.com/apilb/apilb/internal/testutil/testpki"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

// injectedPod does for a pod what a kubelet would: it fills the volumes, expands the variables, and runs the sidecar.
// There is no container runtime, so each mount's path is replaced by its volume's folder.
type injectedPod struct {
	corev1.Pod
	cluster *cluster.Cluster
	// volumes holds a folder for each, and "token" for that of the ServiceAccount plugin.
	volumes string
}

// paths maps the paths in a container to this machine's.
func (p *injectedPod) paths(container corev1.Container) *strings.Replacer {
	var pairs []string
	for _, mount := range container.VolumeMounts {
		pairs = append(pairs, mount.MountPath, filepath.Join(p.volumes, mount.Name))
	}
	// An earlier pair wins, as a container's own mount does over the plugin's.
	return strings.NewReplacer(append(pairs, accountFolder, filepath.Join(p.volumes, "token"))...)
}

// project writes the volumes, with a token for each audience. As the kubelet does, it swaps all of a volume's files at once.
func (p *injectedPod) project(t *testing.T, tokens map[string]string) {
	write := func(volume string, files map[string]string) {
		dir := filepath.Join(p.volumes, volume)
		cluster.Must(t, os.MkdirAll(dir, 0o700))
		version := filepath.Join(dir, ".."+rand.Text())
		cluster.Must(t, os.Mkdir(version, 0o700))
		for name, text := range files {
			cluster.Must(t, os.WriteFile(filepath.Join(version, name), []byte(text), 0o600))
			_ = os.Symlink("..data/"+name, filepath.Join(dir, name))
		}
		cluster.Must(t, os.Symlink(version, dir+"/..data_tmp"))
		cluster.Must(t, os.Rename(dir+"/..data_tmp", dir+"/..data"))
	}
	write("token", map[string]string{"token": tokens[""], "namespace": p.Namespace, "ca.crt": string(p.cluster.CA.Cert)})
	for _, volume := range p.Spec.Volumes {
		if volume.EmptyDir != nil {
			cluster.Must(t, os.MkdirAll(filepath.Join(p.volumes, volume.Name), 0o700))
			cluster.Must(t, os.Chmod(filepath.Join(p.volumes, volume.Name), 0o777))
			continue
		}
		files := map[string]string{}
		for _, source := range volume.Projected.Sources {
			switch {
			case source.ConfigMap != nil && source.ConfigMap.Name == "kube-root-ca.crt":
				files[source.ConfigMap.Items[0].Path] = string(p.cluster.CA.Cert)
			case source.ServiceAccountToken != nil:
				files[source.ServiceAccountToken.Path] = tokens[source.ServiceAccountToken.Audience]
			default:
				for _, item := range source.DownwardAPI.Items {
					files[item.Path] = p.paths(p.Spec.InitContainers[0]).Replace(p.field(item.FieldRef.FieldPath))
				}
			}
		}
		write(volume.Name, files)
	}
}

func (p *injectedPod) field(path string) string {
	if key, found := strings.CutPrefix(path, "metadata.annotations['"); found {
		return p.Annotations[strings.TrimSuffix(key, "']")]
	}
	return map[string]string{"metadata.name": p.Name, "metadata.namespace": p.Namespace, "spec.nodeName": "node", "status.podIP": "127.0.0.1"}[path]
}

func (p *injectedPod) start(t *testing.T, service string) *cluster.Process {
	container := p.Spec.InitContainers[0]
	host, port, _ := net.SplitHostPort(service)
	variables := []string{"$(KUBERNETES_SERVICE_HOST)", host, "$(KUBERNETES_SERVICE_PORT)", port}
	for _, variable := range container.Env {
		variables = append(variables, "$("+variable.Name+")", p.field(variable.ValueFrom.FieldRef.FieldPath))
	}
	args := []string{cluster.Program(t, programs.Name(filepath.Base(container.Command[0])))}
	for _, arg := range container.Args {
		args = append(args, p.paths(container).Replace(strings.NewReplacer(variables...).Replace(arg)))
	}
	sidecar := cluster.Spawn(t, container.Name, args...)
	p.awaitStarted(t, sidecar)
	return sidecar
}

func (p *injectedPod) awaitStarted(t *testing.T, sidecar *cluster.Process) {
	probe := p.Spec.InitContainers[0].StartupProbe.HTTPGet
	sidecar.Await(t, "passes its startup probe", func() error {
		text, err := fetch(&http.Client{Timeout: time.Second}, "http://127.0.0.1:"+probe.Port.String()+probe.Path)
		return cluster.Expect(strings.HasPrefix(text, "200"), "it answers %q (%v)", text, err)
	})
}

// inClusterConfig is rest.InClusterConfig for the pod's container, as its files are now.
func (p *injectedPod) inClusterConfig(t *testing.T) *rest.Config {
	container, env := p.Spec.Containers[0], map[string]string{}
	for _, variable := range container.Env {
		env[variable.Name] = variable.Value
	}
	folder, hosts := p.paths(container).Replace(accountFolder), map[string]string{}
	for _, alias := range p.Spec.HostAliases {
		hosts[alias.Hostnames[0]] = alias.IP
	}
	contains(t, string(must(os.ReadFile(folder+"/namespace"))(t)), p.Namespace)
	config := &rest.Config{
		Host:        "https://" + net.JoinHostPort(env["KUBERNETES_SERVICE_HOST"], env["KUBERNETES_SERVICE_PORT"]),
		BearerToken: string(must(os.ReadFile(folder + "/token"))(t)), Timeout: 10 * time.Second,
		Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
			host, port, _ := net.SplitHostPort(address)
			return new(net.Dialer).DialContext(ctx, network, net.JoinHostPort(cmp.Or(hosts[host], host), port))
		},
	}
	config.CAData = must(os.ReadFile(folder + "/ca.crt"))(t)
	contains(t, string(config.CAData), string(p.cluster.CA.Cert))
	return config
}

// isUser returns nil if a request on a new connection reaches an apiserver as the ServiceAccount.
func isUser(t *testing.T, config *rest.Config, account string) error {
	review, err := clientFor(config).AuthenticationV1().SelfSubjectReviews().Create(t.Context(), &authenticationv1.SelfSubjectReview{}, metav1.CreateOptions{})
	if err != nil {
		return err
	}
	return cluster.Expect(strings.HasSuffix(review.Status.UserInfo.Username, ":"+account), "the user is %s", review.Status.UserInfo.Username)
}

func TestAnInjectedSidecarRuns(t *testing.T) {
	if !sandbox.Inside() {
		cluster.Lacks(t, "the sidecar listens on all addresses, which needs a network namespace")
	}
	for name, flags := range map[string][]string{"proxy": nil, "envoy": {"--envoy"}} {
		t.Run(name, func(t *testing.T) {
			c := shared(t)
			c.ServeAdvertised(t)
			namespace, dir, ca := c.Namespace(t), cluster.Dir(t), testpki.NewCA("xds")
			caFile, _ := ca.Write(dir, "ca")
			cert, key := ca.Issue("xds-server", "xds-server.apilb-system.svc").Write(dir, "tls")
			x := c.LaunchXDS(t, cluster.IP(1), namespace, "--tls-cert-file", cert, "--tls-private-key-file", key, "--token-audience=apilb",
				"--always-allow-groups=system:serviceaccounts:"+namespace)
			x.Kill()
			xdsToken := token(t, c, namespace, "first", "apilb")
			x.Bootstrap = cluster.File(t, "bootstrap.json", []byte(cluster.APILB(t, "bootstrap", "client", "--xds-server", x.Address, "--xds-ca-file", caFile,
				"--xds-server-name", "xds-server.apilb-system.svc", "--xds-token-file", cluster.File(t, "token", []byte(xdsToken))).OK(t)))

			source := cluster.File(t, "pod.yaml", []byte("{apiVersion: v1, kind: Pod, metadata: {name: p, namespace: "+namespace+"}, spec: {containers: ["+plainApp+"]}}"))
			pod := &injectedPod{cluster: c, volumes: cluster.Dir(t)}
			cluster.Must(t, yaml.UnmarshalStrict([]byte(cluster.APILB(t,
				append([]string{"inject", source, "--image", injectedImage, "--xds-server", x.Address, "--xds-ca-file", caFile}, flags...)...).OK(t)), &pod.Pod))
			pod.project(t, map[string]string{"": token(t, c, namespace, "first"), "apilb": "expired"})
			service := cluster.NewLink(t, cluster.Address(cluster.IP(4)), c.Servers[0].Address)

			// With every xds-server down, the first request after the startup probe must work.
			sidecar := pod.start(t, service.Address)
			first := pod.inClusterConfig(t)
			cluster.Must(t, isUser(t, first, "first"))

			// A program has read its CA once, and must not need to again.
			sidecar.Kill()
			sidecar.Start(t)
			pod.awaitStarted(t, sidecar)
			cluster.Must(t, isUser(t, first, "first"))

			pod.project(t, map[string]string{"": token(t, c, namespace, "second"), "apilb": xdsToken})
			sidecar.Await(t, "passes the new token on", func() error { return isUser(t, pod.inClusterConfig(t), "second") })
			x.Start(t)
			x.AwaitHealthy(t, c.Servers...)
			x.AwaitStatus(t, "lets the sidecar in by its new token", func(now *status) bool {
				return slices.ContainsFunc(now.GetClients(), func(client *apilbv1.ClientStatus) bool {
					return client.GetId() == namespace+"/p" && client.GetUpToDate()
				})
			})

			defer service.Cut()()
			sidecar.Await(t, "no longer needs the Service", func() error { return isUser(t, first, "first") })
			if code := sidecar.Stop(t); code != 0 {
				t.Errorf("SIGTERM, which ends a Job's sidecar, gave exit code %d:\n%s", code, sidecar.Log())
			}
		})
	}
}
