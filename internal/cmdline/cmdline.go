// Package cmdline defines the flags that apilb and apilb-proxy share.
package cmdline

import (
	"github.com/spf13/pflag"

	"github.com/apilb/apilb/internal/endpoint/address"
)

// AddAddressMap adds --address-map.
func AddAddressMap(flags *pflag.FlagSet, into *address.Map) {
	address.MapVar(flags, (*map[string]string)(into), "address-map", "Rewrites advertised addresses: ADVERTISED=REACHABLE, each a host or a host and port.")
}
