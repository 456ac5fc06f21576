package traffic

import (
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/apilb/apilb/e2e/cluster"
	"github.com/apilb/apilb/e2e/sandbox"
)

const clock = "15:04:05.000"

// Seed returns $APILB_SEED, or else the fallback.
func Seed(t cluster.T, fallback uint64) uint64 {
	text := os.Getenv("APILB_SEED")
	if text == "" {
		return fallback
	}
	seed, err := strconv.ParseUint(text, 10, 64)
	if err != nil {
		t.Fatalf("APILB_SEED=%q is not a whole number", text)
	}
	return seed
}

// Chaos makes a seeded series of random faults: on one or two apiservers at a
// time, and now and then on the control plane too. One apiserver always stays healthy.
type Chaos struct {
	Cluster *cluster.Cluster
	XDS     *cluster.XDS
	random  *rand.Rand
	rounds  []round
}

// round lasts from the first fault's start until the next round's.
type round struct {
	from time.Time
	what string
}

// NewChaos prints how to replay the series with the given command.
func NewChaos(t cluster.T, c *cluster.Cluster, x *cluster.XDS, seed uint64, command string) *Chaos {
	t.Logf("random faults; replay with: APILB_SEED=%d %s", seed, command)
	return &Chaos{Cluster: c, XDS: x, random: rand.New(rand.NewPCG(seed, 0))}
}

// Round injects the next faults, and heals them.
func (c *Chaos) Round(t cluster.T) {
	c.RoundOf(t, cluster.Kill, cluster.Stop, cluster.Hang, cluster.LoseEtcd, cluster.SlowEtcd, cluster.BlackHole, cluster.Pause)
}

// RoundOf is Round with a choice of only these faults.
func (c *Chaos) RoundOf(t cluster.T, faults ...cluster.Fault) {
	from := time.Now()
	victims := c.random.Perm(len(c.Cluster.Servers))[:1+c.random.IntN(4)/3]
	lasts, headless := time.Duration(1000+c.random.IntN(5000))*time.Millisecond, c.random.IntN(4) == 0
	var heals []func()
	what := []string{fmt.Sprintf("%s for %v", from.Format(clock), lasts)}
	if headless {
		c.XDS.Kill()
		what = append(what, "no xds-server")
	}
	for _, i := range victims {
		fault := faults[c.random.IntN(len(faults))]
		if (fault.Name == cluster.BlackHole.Name || fault.Name == cluster.Pause.Name) && !sandbox.Inside() {
			fault = cluster.Hang
		}
		heals = append(heals, fault.Inject(t, c.Cluster.Servers[i]))
		what = append(what, fault.Name+" "+c.Cluster.Servers[i].Name)
	}
	c.rounds = append(c.rounds, round{from, strings.Join(what, "; ")})
	t.Logf("%s", strings.Join(what, "; "))
	cluster.Sleep(t, lasts)
	for _, heal := range heals {
		heal()
	}
	if headless {
		c.XDS.Start(t)
	}
	cluster.Sleep(t, time.Duration(1000+c.random.IntN(3000))*time.Millisecond)
}

// ExplainFailedUpdates logs each conditional write that failed, with the last round of faults to begin before its end.
func (c *Chaos) ExplainFailedUpdates(t cluster.T, h History) {
	for _, record := range h.Records {
		for _, op := range record.Ops {
			if op.Err == "" || op.Kind != Renewal && op.Kind != StatusUpdate {
				continue
			}
			faults := "none yet"
			for _, r := range c.rounds {
				if r.from.Before(op.End) {
					faults = r.what
				}
			}
			t.Logf("%s: a %s at %s failed after %v, and was applied %d times (faults: %s): %s",
				record.Group, op.Kind, op.Start.Format(clock), op.End.Sub(op.Start).Round(time.Millisecond), h.Applied[op.Token], faults, op.Err)
		}
	}
}
