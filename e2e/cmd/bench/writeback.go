package main

import (
	"slices"
	"strings"
	"time"

	"github.com/apilb/apilb/e2e/cluster"
)

func writeBack(b *bench) {
	c := cluster.Start(b, 3, "--endpoint-reconciler-type=none")
	var advertised []string
	for _, s := range c.Servers {
		advertised = append(advertised, s.Advertised)
	}
	c.XDS(b, "--discovery=static", "--static-servers="+strings.Join(advertised, ","), "--write-endpoints")
	await := func(want []string) {
		cluster.Eventually(b, "the slice is written", func() error {
			got, err := c.Servers[2].Published(b.Context())
			return cluster.Expect(slices.Equal(got, want), "%v (%v)", got, err)
		})
	}
	await(advertised)
	start := time.Now()
	c.Servers[0].Kill()
	await(advertised[1:])
	b.solo("until a killed server leaves the EndpointSlice, s", time.Since(start).Seconds(), 2)
}
