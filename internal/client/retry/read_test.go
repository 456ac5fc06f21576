package retry_test

import (
	"testing"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/retry"
)

func TestRepeats(t *testing.T) {
	rows{
		"a success is the answer":        {"get -> send a", "a 200 -> return a 200", "budget left -> 4"},
		"so is a final error":            {"get -> send a", "a 409 -> return a 409"},
		"the best server is asked first": {"a is suspect, b is draining, get -> send c"},
		"there may be no server":         {"only a, skip a, get -> return nothing"},
		"each is asked once after a 5xx": {"get, a 500, b 429 -> send a, repeat b, repeat c", "c 500 -> return a 500", "budget left -> 2"},
		"a repeat that helps is refunded": {
			"get, a 500, b 200 -> send a, repeat b, return b 200", "budget left -> 4",
		},
		"a 5xx is not repeated without budget": {"budget spent, get -> send a", "a 500 -> return a 500"},
		"what put no load on a server is repeated for free": {
			"budget spent, get -> send a", "a refused -> repeat b", "b declined -> repeat c", "c unsent -> return b declined",
		},
		"a fit server's 429 is better than a wait on a bad one": {
			"b is standby, c is suspect, get -> send a", "a 429 -> repeat b", "b 429 -> return a 429",
		},
		"all are tried when all look bad": {
			"a is dead-but-kept, b is dead-but-kept, c is unhealthy-but-kept, get -> send c", "c refused -> repeat a", "a refused -> repeat b",
		},
		"a dropped connection's server is asked again, three times in all": {
			"budget spent, get -> send a", "a dropped, a dropped -> repeat a, repeat a", "a dropped -> repeat b",
		},
		"a server that broke off is asked again after the others": {
			"only a b, get, a reset -> send a, repeat b", "b reset -> repeat a",
		},
		"without budget a reset is the answer": {"budget spent, get -> send a", "a reset -> return a reset"},
		"without budget a lost connection waits for the verdict": {
			"budget spent, get -> send a", "a lost, wait 100ms", "a is suspect -> repeat b",
		},
		"that wait has an end": {"budget spent, get -> send a", "a lost, wait 1m -> return a lost at 1.5s"},
		"a reset waits for a refund that may come": {
			"budget lent, get -> send a", "a reset", "budget refunded, wait 1s -> repeat b at 25ms",
		},
		"a watch prefers the error after which a reflector does not relist": {
			"only a b, budget spent, watch -> send a", "a refused -> repeat b", "b reset -> return a refused",
		},
		"an abandoned call ends once its attempts have": {"get -> send a", "abandon -> cut a", "a lost -> return a lost"},
	}.run(t)
}

func TestHedges(t *testing.T) {
	rows{
		"a late read is hedged, and the hedge much later": {"get -> send a", "wait 1m -> hedge b at 200ms, hedge c at 600ms"},
		"a kind that has been timed is hedged sooner":     {"get, a 200, get -> send a, return a 200, send a", "wait 150ms -> hedge b at 100ms"},
		"a hedge that wins is refunded, and tells on the other": {
			"get, wait 210ms -> send a, hedge b at 200ms", "b 200 -> return b 200 outrunning a", "budget left -> 4",
		},
		"a hedge that wins narrowly tells nothing": {"get, wait 400ms -> send a, hedge b at 200ms", "b 200 -> return b 200"},
		"a hedge that loses is paid for": {
			"get, wait 210ms -> send a, hedge b at 200ms", "a 200 -> return a 200", "budget left -> 3",
		},
		"a hunch needs budget, and a verdict none": {"budget spent, get -> send a", "wait 1m", "a is suspect -> hedge b"},
		"a verdict refunds the hedge":              {"get, wait 200ms -> send a, hedge b at 200ms", "a is suspect, budget left -> 4"},
		"a hunch goes to a degraded server last":   {"b is slow, c is draining, get -> send a", "wait 1m -> hedge c at 200ms, hedge b at 600ms"},
		"and to none that is worse":                {"b is standby, c is suspect, get -> send a", "wait 1m"},
		"a server that looks bad is hedged on a worse one": {
			"only a b, a is unhealthy-but-kept, b is dead-but-kept, list -> send a", "wait 1s -> hedge b at 200ms",
		},
		"the first list of its kind waits for a verdict": {"list -> send a", "wait 1m", "a is suspect -> hedge b"},
		"the second does not":                            {"list, a 200, list -> send a, return a 200, send a", "wait 150ms -> hedge b at 100ms"},
		"a log is not hedged on a hunch":                 {"log, a 200, log -> send a, return a 200, send a", "wait 1m"},
		"a hedge that fails is replaced":                 {"get, wait 200ms -> send a, hedge b at 200ms", "b 500 -> hedge c"},
		"a read leaves a server without etcd":            {"get -> send a", "a is etcdless -> cut a, hedge b", "a lost", "b reset -> repeat c"},
		"the last resort gets a moment":                  {"only a b, b is dead, get, a refused -> send a, repeat b", "wait 1m -> cut b at 1.5s"},
		"a rewritten read asks ever more rarely whether there is any etcd": {
			"only a, cached -> send a", "wait 13s -> check etcd at 700ms, check etcd at 1.7s, check etcd at 3.7s, check etcd at 7.7s, check etcd at 12.7s",
		},
	}.run(t)
}

func TestGoingOnWithAResponse(t *testing.T) {
	rows{
		"another server is asked, within the budget": {"after a reset, resume -> repeat b", "budget left -> 3", "b 200 -> return b 200", "budget left -> 4"},
		"without budget there is no attempt":         {"budget spent, after a reset, resume -> return nothing"},
		"a verdict makes it free":                    {"budget spent, a is suspect, after a lost, resume -> repeat b"},
		"only the latest break is paid for":          {"after a reset, after b reset, resume -> repeat c", "budget left -> 3"},
		"three breaks rule a server out":             {"only a, after a reset, after a reset, after a reset, resume -> return nothing"},
		"it is not hedged on a hunch":                {"list, a 200 -> send a, return a 200", "after a reset, resume -> repeat b", "wait 1m"},
		"a denial only rules its server out":         {"skip a, reopen -> send b", "b 403 -> repeat c", "c 401 -> return b declined"},
		"a watch's move is given up in time":         {"only a, reopen -> send a", "wait 1m -> cut a at 3s", "a lost -> return a lost"},
		"a move that can wait pings a late server, and leaves a suspect": {
			"only a b, skip a, rebalance -> send b", "wait 1s -> ping b at 200ms", "b is suspect -> cut b",
		},
	}.run(t)
}

func TestDenials(t *testing.T) {
	// granted has b allow the request, while a is drained.
	const granted = "a is draining, get, b 200, a is healthy -> send b, return b 200"
	rows{
		"a 401 is put to every server":                  {"get, a 401, b 401 -> send a, recheck b, recheck c", "c 401 -> return a 401"},
		"a 403 is not put to servers that know no more": {"get -> send a", "a 403 -> return a 403"},
		"a 403 is put to the server that allowed it, which is then asked first": {
			granted, "get, a 403 -> send a, recheck b", "b 200 -> return b 200", "get, b 200 -> send b, return b 200", "wait 1m", "get -> send a",
		},
		"a server that rejects a good token is avoided": {"get, a 401, b 200 -> send a, recheck b, return b 200", "b is draining, list -> send c"},
		"the denial that got furthest is the answer":    {"get, a 401, b 403 -> send a, recheck b, return b 403"},
		"a revocation stands":                           {"get, a 200 -> send a, return a 200", "get, a 401 -> send a, return a 401"},
		"so does one that the granter confirms":         {granted, "get, a 404 -> send a, recheck b", "b 404 -> return a 404"},
		"the granter's 429 is the answer":               {granted, "get, a 403 -> send a, recheck b", "b 429 -> return b 429"},
		"a denial that was checked is not checked again": {
			"get, a 404, b 404, c 404 -> send a, recheck b, recheck c, return a 404", "get, a 404 -> send a, return a 404",
		},
		"a denial never wins a hedge": {"get, wait 200ms -> send a, hedge b at 200ms", "b 403 -> ping a", "wait 1m", "a 200 -> return a 200"},
		"unless the other server is found bad": {
			"get, wait 200ms -> send a, hedge b at 200ms", "b 403 -> ping a", "a is suspect -> cut a", "a lost -> return b 403",
		},
		"a hedge that can know no better is cut":   {"get, wait 200ms -> send a, hedge b at 200ms", "a 403 -> cut b", "b lost -> return a 403"},
		"a late recheck is pinged, and not hedged": {"get, a 401 -> send a, recheck b", "wait 1m -> ping b at 200ms"},
		"the others get time to learn what a lost server knew": {
			granted, "b is dead, get, a 403 -> send a", "wait 250ms -> recheck a at 250ms", "a 200 -> return a 200",
		},
		"that time has an end": {
			granted, "only a b, b is dead, get, a 403 -> send a", "wait 2100ms -> recheck a at 250ms, ping a at 350ms", "a 403 -> return a 403",
		},
		"a resource that only a lost server had is unavailable": {
			granted, "wait 1m", "b is dead, get, a 404, c 404 -> send a, recheck c, return b unavailable",
		},
		"unless it has long been out of use": {granted, "wait 15m", "b is dead, get, a 404, c 404 -> send a, recheck c, return a 404"},
		"or the server has left the pool":    {granted, "b leaves, get, a 404, c 404 -> send a, recheck c, return a 404"},
		"a preferred server that this call cannot reach is not asked": {
			"get, a 404, b 200 -> send a, recheck b, return b 200", "only a, get -> send a",
		},
		"a granter that this call cannot reach is not asked": {granted, "only a, get -> send a", "a 404 -> return a 404"},
	}.run(t)
}

func TestEndingOf(t *testing.T) {
	get, write := &apirequest.Request{Class: apirequest.Get, Resource: "/pods"}, &apirequest.Request{Class: apirequest.Write, Resource: "/pods"}
	for name, row := range map[string]struct {
		req    *apirequest.Request
		code   int
		source apirequest.Source
		want   string
	}{
		"a success":                   {get, 200, apirequest.OwnStorage, "200"},
		"a denial":                    {get, 403, apirequest.OwnCaches, "403"},
		"an object that is not there": {get, 404, apirequest.OwnStorage, "409"},
		"a server error":              {get, 503, apirequest.Unclear, "500"},
		"a failing /readyz":           {&apirequest.Request{Class: apirequest.Stream}, 500, apirequest.Unclear, "409"},
		"any 429 of a read":           {get, 429, apirequest.AnyServer, "429"},
		"a write that was shed":       {write, 429, apirequest.OwnLoad, "429"},
		"a handler's 429 of a write":  {write, 429, apirequest.AnyServer, "409"},
	} {
		got := retry.EndingOf(row.req, row.code, row.source, apirequest.Body{})
		if got != endings[row.want] {
			t.Errorf("%s: got %+v, want %+v", name, got, endings[row.want])
		}
	}
}
