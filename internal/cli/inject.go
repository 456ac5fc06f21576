package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"unicode"

	"github.com/spf13/cobra"
	"golang.org/x/term"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/client-go/util/cert"

	"github.com/apilb/apilb/internal/cli/inject"
	"github.com/apilb/apilb/internal/cli/inject/manifest"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/files/textfile"
	"github.com/apilb/apilb/internal/xds/bootstrap"
)

const (
	xdsService = "xds-server.apilb-system.svc"
	// maxManifest has room for the charts with the largest CRDs.
	maxManifest = 16 << 20
	// maxInjectedCA leaves most of a pod's 256 KiB of annotations to the pod.
	maxInjectedCA = 64 << 10
)

type injectOptions struct {
	undo, envoy              bool
	image, caFile, xdsName   string
	xdsServers, seeds        []string
	requests, resourceLimits map[string]string
}

func injectCommand() *cobra.Command {
	o := injectOptions{xdsServers: []string{xdsService + ":18000"}}
	cmd := &cobra.Command{
		Use:   "inject [FILE...]",
		Short: "Add a sidecar to the pods in Kubernetes manifests",
		Long: "Print manifests with a sidecar in each pod, which leads its in-cluster config to healthy apiservers. It needs no access to the cluster.\n\n" +
			"With no file, or with -, it reads standard input. Each input is YAML or JSON, of at most 16 MiB. A pod that has the sidecar gets a fresh one. " +
			"If any document cannot be injected, nothing is printed.",
		Example: "  apilb inject --image registry.example/apilb:v1 --xds-ca-file tls.crt app.yaml | kubectl apply -f -\n" +
			"  apilb inject --undo injected.yaml",
		RunE: o.run,
	}
	flags := cmd.Flags()
	flags.BoolVar(&o.undo, "undo", false, "Remove the sidecar, and all that came with it. The other flags are then ignored.")
	flags.BoolVar(&o.envoy, "envoy", false, "Inject Envoy, which passes TLS through, in place of apilb-proxy.")
	flags.StringVar(&o.image, "image", "", "The sidecar's image: apilb's, or with --envoy one of Envoy's. Required.")
	flags.StringVar(&o.caFile, "xds-ca-file", "", "CA of xds-server's certificate, which is copied into each pod's annotations. Required.")
	address.ListVar(flags, &o.xdsServers, "xds-server", "Host and port of an xds-server, as pods reach it. May be repeated.")
	flags.StringVar(&o.xdsName, "xds-server-name", "", "Name that every replica's certificate has. Defaults to the host of --xds-server, or to "+xdsService+" if that is an IP address.")
	address.ListVar(flags, &o.seeds, "apiserver-endpoints", "Apiservers to use, beside the kubernetes Service, until an xds-server has named any.")
	flags.StringToStringVar(&o.requests, "requests", map[string]string{"cpu": "10m", "memory": "32Mi"}, "The sidecar's resource requests.")
	flags.StringToStringVar(&o.resourceLimits, "limits", nil, "The sidecar's resource limits, such as cpu=1,memory=256Mi. It has none by default.")
	return cmd
}

func (o *injectOptions) run(cmd *cobra.Command, files []string) error {
	edit := inject.Uninject
	if !o.undo {
		config, err := o.config()
		if err != nil {
			return err
		}
		edit = func(text []byte) (inject.Result, error) { return inject.Inject(text, config) }
	}
	if len(files) == 0 {
		if in, isFile := cmd.InOrStdin().(*os.File); isFile && term.IsTerminal(int(in.Fd())) {
			return errors.New("name a file of manifests, or pipe them in")
		}
		files = []string{"-"}
	}
	var documents, notices []string
	for _, file := range files {
		name, text, err := readManifests(file, cmd.InOrStdin())
		if err != nil {
			return err
		}
		result, err := edit(text)
		if err != nil {
			return fmt.Errorf("%s: %s", name, printable(err.Error()))
		}
		documents = append(documents, result.Documents...)
		for _, notice := range result.Notices {
			notices = append(notices, name+": "+printable(notice))
		}
	}
	if len(documents) == 0 {
		return errors.New("the input holds no manifest")
	}
	for _, notice := range notices {
		fmt.Fprintln(cmd.ErrOrStderr(), "apilb:", notice)
	}
	_, err := io.WriteString(cmd.OutOrStdout(), strings.Join(documents, manifest.Separator))
	return err
}

func readManifests(file string, stdin io.Reader) (name string, text []byte, err error) {
	if file == "-" {
		text, err = textfile.ReadFrom(stdin, "standard input", maxManifest)
		return "standard input", text, err
	}
	text, err = textfile.Read(file, maxManifest)
	return file, text, err
}

// config checks every text that goes into the sidecar's arguments, where the kubelet would expand a "$(".
func (o *injectOptions) config() (inject.Config, error) {
	config := inject.Config{Envoy: o.envoy, Image: strings.TrimSpace(o.image)}
	if config.Image == "" || strings.ContainsFunc(config.Image, unicode.IsSpace) {
		return config, errors.New("--image: name the sidecar's image, such as registry.example/apilb:v1")
	}
	var caErr, xdsErr, requestsErr, limitsErr error
	config.XDSCA, caErr = readCertificates(o.caFile)
	config.XDSServers, config.XDSServerName, xdsErr = o.controlPlane()
	config.Resources.Requests, requestsErr = parseResources("--requests", o.requests)
	config.Resources.Limits, limitsErr = parseResources("--limits", o.resourceLimits)
	seeds, seedsErr := address.ParseAlternates(address.Server{Scheme: "https"}, o.seeds)
	for _, seed := range seeds {
		if seed.Prefix != "" {
			seedsErr = fmt.Errorf("%s must have no path", seed)
		}
		config.Seeds = append(config.Seeds, seed.HostPort)
	}
	if seedsErr != nil {
		seedsErr = fmt.Errorf("--apiserver-endpoints: %w", seedsErr)
	}
	for name, limit := range config.Resources.Limits {
		if request := config.Resources.Requests[name]; request.Cmp(limit) > 0 {
			limitsErr = fmt.Errorf("--limits: %s=%s is less than the request of %s: lower that with --requests", name, &limit, &request)
		}
	}
	return config, errors.Join(caErr, xdsErr, requestsErr, limitsErr, seedsErr)
}

func (o *injectOptions) controlPlane() (servers []string, name string, err error) {
	for _, text := range o.xdsServers {
		server, err := bootstrap.ParseAddress(text)
		if err != nil {
			return nil, "", fmt.Errorf("--xds-server: %w", err)
		}
		servers = append(servers, server)
	}
	if len(servers) == 0 {
		return nil, "", errors.New("--xds-server: name at least one")
	}
	if name = address.HostOf(servers[0]); address.IsIP(name) {
		name = xdsService
	}
	if name, err = address.Host(cmp.Or(o.xdsName, name)); err != nil {
		err = fmt.Errorf("--xds-server-name: %w", err)
	}
	return servers, name, err
}

// readCertificates returns only the certificates in a file, so that a key beside them never reaches a manifest.
func readCertificates(path string) (string, error) {
	if path == "" {
		return "", errors.New("--xds-ca-file: name the CA of xds-server's certificate, by which the sidecar verifies it")
	}
	text, err := textfile.Read(path, maxInjectedCA)
	if err != nil {
		return "", fmt.Errorf("--xds-ca-file: %w", err)
	}
	certificates, err := cert.ParseCertsPEM(text)
	if err != nil {
		return "", fmt.Errorf("--xds-ca-file: %s: %w", path, err)
	}
	text, err = cert.EncodeCertificates(certificates...)
	return string(text), err
}

func parseResources(flag string, given map[string]string) (corev1.ResourceList, error) {
	list := corev1.ResourceList{}
	for key, text := range given {
		name := corev1.ResourceName(strings.TrimSpace(key))
		if name != corev1.ResourceCPU && name != corev1.ResourceMemory && name != corev1.ResourceEphemeralStorage {
			return nil, fmt.Errorf("%s: unknown resource %q: choose cpu, memory or ephemeral-storage", flag, key)
		}
		quantity, err := resource.ParseQuantity(strings.TrimSpace(text))
		if err != nil || quantity.Sign() < 0 {
			return nil, fmt.Errorf("%s: %q is not a quantity, such as 100m or 64Mi", flag, text)
		}
		list[name] = quantity
	}
	return list, nil
}
