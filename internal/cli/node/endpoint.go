package node

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/yaml"

	"github.com/apilb/apilb/internal/cli/node/clusterendpoint"
	"github.com/apilb/apilb/internal/endpoint/address"
	"github.com/apilb/apilb/internal/files/textfile"
)

// EndpointOptions say which endpoint the cluster is to have.
type EndpointOptions struct {
	// Endpoint is "host:port": the constant of that name, or a load balancer.
	Endpoint string
	// Force goes on although nodes or programs would lose the cluster.
	Force bool
	// Warn is told what depends on the old endpoint, before anything is changed.
	Warn func(string)
}

// endpointChange is a pass of SetEndpoint.
type endpointChange struct {
	*pass
	EndpointOptions
	backupDir string
	// changed says that something has been, or in a dry run would be.
	changed bool
}

// SetEndpoint does as much of a change of the cluster's endpoint as is safe from this node, and returns what to do next.
// The order is each apiserver's certificate, then the cluster's ConfigMaps, and then each node's kubeconfigs.
func (n Node) SetEndpoint(ctx context.Context, o EndpointOptions) (next string, err error) {
	err = n.change(ctx, func(p *pass) error {
		// kubeadm keeps its own backups in that folder.
		c := &endpointChange{pass: p, EndpointOptions: o, backupDir: "/etc/kubernetes/tmp/apilb-backup-" + time.Now().UTC().Format("2006-01-02-15-04-05.000")}
		next, err = c.run(ctx)
		switch {
		case err != nil && (!c.changed || p.DryRun):
			return fmt.Errorf("nothing was changed: %w", err)
		case p.DryRun && c.changed:
			next = "Nothing was changed, since this is a dry run."
		}
		return err
	})
	return next, err
}

func (c *endpointChange) run(ctx context.Context) (string, error) {
	if err := errors.Join(c.findLocal(), c.checkLeadsToCluster(ctx)); err != nil {
		return "", err
	}
	if c.record.Local == "" {
		return c.onWorker(ctx)
	}
	return c.onControlPlane(ctx)
}

func (c *endpointChange) checkLeadsToCluster(ctx context.Context) error {
	cas, err := c.nodeCAs()
	switch {
	case err != nil:
		return err
	case len(cas) == 0:
		return errors.New("this machine is no node of a cluster: run this as root on a control-plane node")
	}
	switch err := c.greet(ctx, []string{c.Endpoint}, cas); {
	case err == nil:
		return nil
	case c.Endpoint == Endpoint:
		return fmt.Errorf("this node has no proxy that works (%w): run apilb node install on every node first", err)
	default:
		return fmt.Errorf("the new endpoint does not lead to an apiserver of this cluster: %w", err)
	}
}

func (c *endpointChange) onWorker(ctx context.Context) (string, error) {
	own, err := c.kubeletCredentials()
	if err != nil {
		return "", err
	}
	client, err := c.client(own.at(c.Endpoint))
	if err != nil {
		return "", err
	}
	if current, err := clusterendpoint.Current(ctx, client); err != nil {
		return "", err
	} else if current != c.Endpoint {
		return "", fmt.Errorf("the cluster's endpoint is still %q: run this on each control-plane node first", current)
	}
	return c.changeKubeconfigs()
}

func (c *endpointChange) onControlPlane(ctx context.Context) (string, error) {
	config, err := c.localAdmin()
	if err != nil {
		return "", err
	}
	client, clientErr := kubernetes.NewForConfig(config)
	objects, objectsErr := dynamic.NewForConfig(config)
	if err := errors.Join(clientErr, objectsErr); err != nil {
		return "", err
	}
	plan, err := clusterendpoint.NewPlan(ctx, client, c.Endpoint)
	if err != nil {
		return "", err
	}
	if err := errors.Join(c.nameDependents(ctx, objects, plan), c.checkObstacles(ctx, client, objects, plan)); err != nil {
		return "", err
	}
	lacking, err := c.serversWithoutName(ctx, client)
	if err != nil {
		return "", err
	}
	if i := slices.Index(lacking, c.record.Local); i >= 0 {
		if err := c.addNameToCertificate(ctx); err != nil {
			return "", err
		}
		lacking = slices.Delete(lacking, i, i+1)
	}
	if len(lacking) > 0 {
		todo := fmt.Sprintf("%s is not yet in the certificate of %s: run this there, and then on every node, this one included", address.HostOf(c.Endpoint), some(lacking))
		if !c.changed {
			return "", errors.New(todo)
		}
		return todo + ".", nil
	}
	if err := c.changeCluster(ctx, client, plan); err != nil {
		return "", err
	}
	done, err := c.changeKubeconfigs()
	return done + " So does the cluster. Run this on every other node, and copy admin.conf again to wherever you keep a copy.", err
}

// nameDependents warns of what would stop working without the old endpoint.
func (c *endpointChange) nameDependents(ctx context.Context, objects dynamic.Interface, plan clusterendpoint.Plan) error {
	for _, old := range plan.Previous {
		found, err := clusterendpoint.Naming(ctx, objects, old)
		if err != nil {
			return fmt.Errorf("cannot tell what depends on %s: %w", old, err)
		}
		for _, object := range found {
			c.Warn(fmt.Sprintf("%s names the old endpoint, %s: change it before that goes away", object, old))
		}
		if len(found) > 0 && c.Endpoint == Endpoint {
			c.Warn("only a pod on the host's network can use " + Endpoint + ": give other pods the kubernetes Service")
		}
	}
	if len(plan.Edits) > 0 && c.Endpoint == Endpoint {
		c.Warn("a machine will need apilb node install before kubeadm join, even if it joins through the balancer; " +
			"kubeconfigs outside the cluster, and custom resources, have not been searched")
	}
	return nil
}

// checkObstacles refuses a change that would break something although the balancer stays.
func (c *endpointChange) checkObstacles(ctx context.Context, client kubernetes.Interface, objects dynamic.Interface, plan clusterendpoint.Plan) error {
	if c.Endpoint != Endpoint {
		return nil
	}
	found, err := clusterendpoint.FindObstacles(ctx, client, objects)
	if err != nil {
		return err
	}
	var obstacles []string
	if len(found.WithoutProxy) > 0 {
		obstacles = append(obstacles, "kube-proxy would lose the cluster on nodes without the proxy: run apilb node install on "+some(found.WithoutProxy))
	}
	if len(found.Windows) > 0 {
		obstacles = append(obstacles, "Windows nodes cannot run the proxy, and need the balancer: "+some(found.Windows))
	}
	if found.ClusterAPI {
		obstacles = append(obstacles, "Cluster API's new machines join the server in cluster-info, and would have no proxy: keep the balancer as the endpoint")
	}
	if found.Pinniped {
		obstacles = append(obstacles, "Pinniped gives its users the server in cluster-info, which their machines could not reach: keep the balancer as the endpoint")
	}
	if len(obstacles) > 0 && len(plan.Edits) > 0 && !c.Force {
		return errors.New(strings.Join(obstacles, "\n") + "\nTo go on all the same, add --force")
	}
	for _, obstacle := range obstacles {
		c.Warn(obstacle)
	}
	return nil
}

func (c *endpointChange) changeCluster(ctx context.Context, client kubernetes.Interface, plan clusterendpoint.Plan) error {
	for _, edit := range plan.Edits {
		old := edit.Old.DeepCopy()
		old.APIVersion, old.Kind, old.ResourceVersion, old.ManagedFields = "v1", "ConfigMap", "", nil
		text, _ := yaml.Marshal(old) // Plain fields cannot fail.
		err := c.backUpAnd("the ConfigMap "+old.Namespace+"/"+old.Name, old.Name+".yaml", text, func() error { return edit.Apply(ctx, client) })
		if err != nil {
			return err
		}
	}
	if plan.RestartKubeProxy {
		if c.changed = true; c.announce("restart kube-proxy") {
			return clusterendpoint.RestartKubeProxy(ctx, client, c.Endpoint)
		}
	}
	return nil
}

// changeKubeconfigs leaves those that lead to the node's own apiserver, as kubeadm has it for the control plane's programs.
func (c *endpointChange) changeKubeconfigs() (string, error) {
	done := "This node's kubeconfigs have the endpoint " + c.Endpoint + "."
	for _, user := range []string{"kubelet", "admin", "super-admin", "controller-manager", "scheduler"} {
		name := "/etc/kubernetes/" + user + ".conf"
		if !c.exists(name) {
			continue
		}
		text, err := c.read(name)
		if err != nil {
			return "", err
		}
		edited, had, err := clusterendpoint.EditKubeconfig(text, c.Endpoint)
		if err != nil {
			return "", fmt.Errorf("%s: %w", name, err)
		} else if had == c.Endpoint || had == c.record.Local {
			continue
		}
		if err := c.replaceFile(name, text, edited); err != nil {
			return "", err
		}
		if user == "controller-manager" || user == "scheduler" || user == "kubelet" && c.record.Kubelet.Worked == "" {
			c.Warn(fmt.Sprintf("the %s uses %s until it is restarted", user, had))
		}
	}
	return done, nil
}

// replaceFile keeps the file's owner and mode.
func (c *endpointChange) replaceFile(name string, old, text []byte) error {
	return c.backUpAnd(name, path.Base(name), old, func() error { return textfile.Replace(c.path(name), text) })
}

func (c *endpointChange) backUpAnd(what, backupName string, old []byte, change func() error) error {
	backup := c.backupDir + "/" + backupName
	if c.changed = true; !c.announce("change %s, and save the old one as %s", what, backup) {
		return nil
	}
	err := replace(c.path(backup), old, 0o600)
	if err == nil {
		err = change()
	}
	if err != nil {
		return fmt.Errorf("changing %s: %w; it is safe to run this again", what, err)
	}
	return nil
}
