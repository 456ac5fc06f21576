package cluster

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// Aliases are second addresses of the apiservers. The kernel leads each to its
// server and counts the connections, so a program that alone is given them can be told from all others.
type Aliases struct {
	// Of maps a server's address to its alias.
	Of    map[string]string
	table string
}

// Aliases makes them, until the test ends. It needs nftables with NAT.
func (c *Cluster) Aliases(t T) Aliases {
	t.Helper()
	a := Aliases{Of: map[string]string{}, table: fmt.Sprintf("ip aliases%d", tables.Add(1))}
	var rules strings.Builder
	for _, s := range c.Servers {
		alias := Address(s.IP)
		a.Of[s.Address] = alias
		// A NAT chain sees only the first packet of each connection.
		fmt.Fprintf(&rules, "ip daddr %s tcp dport %s counter dnat to %s; ", s.IP, strings.TrimPrefix(alias, s.IP+":"), s.Address)
	}
	nft(t, fmt.Sprintf("table %s { chain output { type nat hook output priority -100; %s}; }", a.table, &rules))
	t.Cleanup(func() { nft(t, "delete table "+a.table) })
	return a
}

var countedPackets = regexp.MustCompile(`counter packets (\d+)`)

// Connections returns how many have been opened to the aliases.
func (a Aliases) Connections(t T) (total int64) {
	t.Helper()
	for _, match := range countedPackets.FindAllStringSubmatch(nft(t, "list table "+a.table), -1) {
		n, err := strconv.ParseInt(match[1], 10, 64)
		Must(t, err)
		total += n
	}
	return total
}
