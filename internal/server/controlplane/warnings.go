package controlplane

import (
	"context"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/apilb/apilb/internal/server/roster"
)

const warnEvery = 5 * time.Second

// warnings returns what an operator should mend, though everything works.
func (c *ControlPlane) warnings() []string {
	nodes := map[string]string{}
	for _, s := range c.apiservers.view() {
		nodes[s.Name] = s.Node
	}
	if len(nodes) == 0 {
		return nil
	}
	if keeper := c.apiservers.roster; keeper != nil {
		for name, e := range keeper.Roster() {
			if e.Stage != roster.Removed && nodes[name] == "" {
				nodes[name] = e.Node
			}
		}
	}
	rules, _ := c.currentPolicy()
	return rules.Unmatched(nodes)
}

// logWarnings logs each once while it lasts, until ctx ends.
func (c *ControlPlane) logWarnings(ctx context.Context) {
	var logged []string
	wait.UntilWithContext(ctx, func(context.Context) {
		warnings := c.warnings()
		for _, warning := range warnings {
			if !slices.Contains(logged, warning) {
				c.config.Log.Info("Check the policy", "warning", warning)
			}
		}
		logged = warnings
	}, warnEvery)
}
