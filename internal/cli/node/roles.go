package node

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/yaml"
	"k8s.io/client-go/dynamic"

	"github.com/apilb/apilb/deploy"
)

// roles returns what xds-server needs in the cluster, as YAML.
func roles() string {
	var documents []string
	for _, name := range []string{"namespace", "rbac", "flowschema"} {
		text, _ := deploy.Files.ReadFile("base/" + name + ".yaml") // It is embedded.
		documents = append(documents, string(text))
	}
	return strings.Join(documents, "\n---\n")
}

// grantRoles applies them once for each version of them and each cluster, and at each install.
func (p *pass) grantRoles(ctx context.Context) error {
	text := roles()
	ca, err := p.read(clusterCA)
	if err != nil {
		return err
	}
	want := digest(text, string(ca))
	if p.record.Roles == want && !p.installing {
		return nil
	}
	p.record.Roles = ""
	if !p.announce("apply xds-server's namespace, roles and FlowSchema") {
		return nil
	}
	if err := p.apply(ctx, text); err != nil {
		return fmt.Errorf("cannot grant xds-server its roles yet, with %s: %w", adminConf, err)
	}
	p.record.Roles = want
	return p.save()
}

func (p *pass) apply(ctx context.Context, text string) error {
	admin, err := p.readKubeconfig(adminConf)
	if err != nil {
		return err
	}
	admin.cluster.Server, admin.cluster.TLSServerName = "https://"+p.record.Local, ""
	config, err := p.connect(admin)
	if err != nil {
		return err
	}
	client, err := dynamic.NewForConfig(config)
	if err != nil {
		return err
	}
	for documents := yaml.NewYAMLToJSONDecoder(strings.NewReader(text)); ; {
		var object unstructured.Unstructured
		if err := documents.Decode(&object); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		resource, _ := meta.UnsafeGuessKindToResource(object.GroupVersionKind())
		options := metav1.ApplyOptions{FieldManager: "apilb-node", Force: true}
		if _, err := client.Resource(resource).Namespace(object.GetNamespace()).Apply(ctx, object.GetName(), &object, options); err != nil {
			return err
		}
	}
}
