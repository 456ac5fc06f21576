package redirect

import (
	"net/netip"
	"strconv"
	"strings"
)

// Table is the name of the nftables table, in the family inet.
const Table = "apilb"

// deleteTable adds the table first, since it is an error to delete one that is missing.
const deleteTable = "add table inet " + Table + "\ndelete table inet " + Table + "\n"

// kube-proxy translates at priority -100 in both of its modes, and the first chain to translate a connection wins.
const table = "table inet " + Table + ` {
	set serving { type inet_service; flags dynamic, timeout; timeout $LAPSE; size 16; }
	set unreached { type $TYPE; flags dynamic, timeout; timeout 5m; size 65535; }

	# The byte after the UDP header is a signal.
	chain renewal {
		type filter hook output priority -300;
		$IP daddr $ADDRESS meta skuid $UID udp dport $PORT @th,64,8 $RENEW update @serving { udp dport }
		$IP daddr $ADDRESS meta skuid $UID udp dport $PORT @th,64,8 $END delete @serving { udp dport }
		$IP daddr $ADDRESS meta skuid $UID meta l4proto udp drop
	}

	chain host {
		type nat hook output priority -110;
		$IP daddr $SERVICE tcp dport @serving dnat $IP to $LISTENER
	}

	# A pod's packets come from a veth or a bridge. So may other machines', and then it is the one that the node itself would
	# send them out by. Those are left to kube-proxy.
	#
	# So is a pod after three packets in a row have failed to get to the chain "reached": a firewall or a NetworkPolicy is in
	# its way. Connection tracking forgets a packet that was dropped, so the pod's next try is translated afresh.
	chain pods {
		type nat hook prerouting priority -110;
		$IP daddr $SERVICE tcp dport @serving meta iifkind { "veth", "bridge" } fib daddr . iif oif missing \
			add @unreached { $IP saddr limit rate 1/hour burst 3 packets } dnat $IP to $LISTENER
	}
	chain reached {
		type filter hook input priority 1000;
		$IP daddr $ADDRESS ct state new delete @unreached { $IP saddr }
	}

	# Linux takes a packet for any of its addresses from any interface.
	chain guard {
		type filter hook input priority -300;
		$IP daddr $ADDRESS iif "lo" accept
		$IP daddr $ADDRESS ct status dnat accept
		$IP daddr $ADDRESS drop
	}
}
`

// rules returns a script that replaces the table in one transaction. Only the user uid can renew the rule.
func rules(service netip.AddrPort, uid int) string {
	protocol, addressType, listener := "ip", "ipv4_addr", Listener(service)
	if service.Addr().Is6() {
		protocol, addressType = "ip6", "ipv6_addr"
	}
	return deleteTable + strings.NewReplacer(
		"$IP", protocol, "$TYPE", addressType, "$LAPSE", Lapse.String(), "$UID", strconv.Itoa(uid),
		"$SERVICE", service.Addr().String(), "$PORT", strconv.Itoa(int(service.Port())),
		"$RENEW", strconv.Itoa(int(renew)), "$END", strconv.Itoa(int(end)),
		"$ADDRESS", listener.Addr().String(), "$LISTENER", listener.String(),
	).Replace(table)
}
