package node

import (
	"fmt"
	"strings"
	"testing"

	"github.com/apilb/apilb/deploy"
)

func TestTheNodesShareOnlyTheNamespaceWithTheBase(t *testing.T) {
	var base string
	for _, name := range []string{"namespace", "rbac", "flowschema"} {
		base += "\n" + string(must(deploy.Files.ReadFile("base/"+name+".yaml")))
	}
	kinds := map[string]int{}
	for _, o := range clusterObjects() {
		kinds[o.GetKind()]++
		text := fmt.Sprint(o.Object)
		if o.GetKind() != "Namespace" && (strings.Contains(base, "name: "+o.GetName()+"\n") || strings.Contains(text, "ServiceAccount") || strings.Contains(text, "name:apilb-xds")) {
			t.Errorf("it has something of the base's: %s", text)
		}
	}
	for _, kind := range []string{"Namespace", "ClusterRole", "Role", "RoleBinding", "FlowSchema"} {
		if want := strings.Count(base, "\nkind: "+kind+"\n"); kinds[kind] != want {
			t.Errorf("%d of the base's %d are kept: %s", kinds[kind], want, kind)
		}
	}
	if rights := fmt.Sprint(neededRights()); !strings.Contains(rights, "tokenreviews") || !strings.Contains(rights, "leases") || strings.Contains(rights, "/apilb/status") {
		t.Errorf("the rights to check are %s", rights)
	}
}

func TestDeletedRolesAreReportedAndComeBack(t *testing.T) {
	simulate(t, func(r *rig) {
		const namespace = "/api/v1/namespaces/apilb-system"
		r.initialize(Endpoint)
		r.want(r.install())
		r.set(func() { delete(r.objects, sliceRole); delete(r.objects, namespace) })
		r.want(r.status(), "xds-server: it may not get endpointslices, list endpointslices, watch endpointslices")
		r.want(r.maintainOnce(r.t.Context(), true))
		r.want(r.status())
		if !strings.Contains(r.object(namespace), "restricted") {
			r.t.Errorf("the namespace is %s", r.object(namespace))
		}

		r.create(namespace, "{apiVersion: v1, kind: Namespace}")
		r.want(r.maintainOnce(r.t.Context(), true))
		if strings.Contains(r.object(namespace), "restricted") {
			r.t.Error("a namespace of someone else's was changed")
		}
	})
}
