package retry_test

import "testing"

func TestWrites(t *testing.T) {
	rows{
		"one that never arrived goes elsewhere, for free": {"budget spent, create -> send a", "a refused -> repeat b", "b unsent -> repeat c", "c refused -> return a refused"},
		"unless its body is used up":                      {"create -> send a", "a unsent last -> return a unsent"},
		"a lost connection leaves it in doubt":            {"create -> send a", "a connects, a lost -> return a lost in doubt"},
		"so does one that this client dropped":            {"create -> send a", "a connects, a dropped -> return a dropped in doubt"},
		"so does a 5xx":                                   {"create -> send a", "a connects, a 500 -> return a 500 in doubt"},
		"a 429 is left to client-go":                      {"create -> send a", "a connects, a 429 -> return a 429"},
		"a slow or suspect server gets to finish":         {"create -> send a", "a connects, wait 1m, a is suspect, wait 1m", "a 200 -> return a 200"},
		"one without etcd does not":                       {"create -> send a", "a connects, a is etcdless -> cut a", "a lost -> return a lost in doubt"},
		"it does not wait long for a connection":          {"create -> send a", "wait 1m -> cut a at 1s", "a unsent -> repeat b"},
		"nor at all for a suspect's":                      {"create -> send a", "a is suspect -> cut a", "a unsent -> repeat b"},
		"a cut that came too late leaves it in doubt":     {"create -> send a", "wait 1s -> cut a at 1s", "a connects, a lost -> return a lost in doubt"},
		"a server that was slow to connect gets a last, patient try": {
			"only a b, create -> send a", "wait 1s -> cut a at 1s", "a unsent, b refused -> repeat b, repeat a", "wait 1m",
		},
	}.run(t)
}

func TestConditionalWrites(t *testing.T) {
	const copied = "update, a connects, wait 500ms, b connects -> send a, copy b at 500ms"
	rows{
		"a late one is copied, and the first success is the answer": {copied, "b 200 -> return b 200 outrunning a", "budget left -> 4"},
		"one that has not been sent is moved, and not copied":       {"update -> send a", "wait 1s -> cut a at 1s", "a unsent -> repeat b"},
		"a verdict sends the copy at once, for free":                {"budget spent, update -> send a", "a connects, wait 1m", "a is suspect -> copy b"},
		"a broken one is copied":                                    {"update -> send a", "a connects, a lost -> copy b", "b 200 -> return b 200"},
		"a 5xx is not":                                              {"update -> send a", "a connects, a 500 -> return a 500 in doubt"},
		"the first explains the copy's conflict":                    {copied, "b 409, wait 1m", "a 200 -> return a 200"},
		"if it is lost, the outcome is unknown":                     {copied, "b 409", "a lost -> return a lost in doubt"},
		"the copy may explain the first's conflict":                 {copied, "a 409", "b 200 -> return b 200"},
		"two conflicts are one":                                     {copied, "b 409", "a 409 -> return a 409"},
		"a copy that is turned away goes on":                        {copied, "b 429 -> copy c"},
		"one that proves unconditional is not copied again":         {"update, a connects, a lost -> send a, copy b", "b unsent last -> return a lost in doubt"},
		"one that proves unconditional still moves if it never arrived": {
			"update, a connects, a is suspect -> send a, copy b", "b unsent last", "a refused -> repeat b",
		},
		"one that proves unconditional still has its denial checked": {
			"update, a connects, wait 500ms -> send a, copy b at 500ms", "b unsent last", "a 401 -> recheck b",
		},
		"a copy does not wait long for a connection": {"only a b, update, a connects, a lost -> send a, copy b", "wait 1m -> cut b at 1s"},
	}.run(t)
}

func TestDeniedWrites(t *testing.T) {
	rows{
		"a denial is checked":                      {"create, a 401 -> send a, recheck b", "b 200 -> return b 200"},
		"not if the body is used up":               {"create -> send a", "a 401 last -> return a 401"},
		"a recheck in doubt is the last":           {"create, a 401 -> send a, recheck b", "b connects, b lost -> return b lost in doubt"},
		"a recheck is not copied while it runs":    {"update, a 401 -> send a, recheck b", "b connects, wait 1m"},
		"a recheck does not wait for a connection": {"only a b, create, a 401 -> send a, recheck b", "wait 1s -> cut b at 1s", "b unsent -> return a 401"},
		"a known denial is put to a server that has since taken a write": {
			"get, a 403 -> send a, return a 403", "wait 1s", "skip a, create, b 200 -> send b, return b 200",
			"get, a 403 -> send a, recheck b", "b 200 -> return b 200", "budget pending -> false",
		},
		"such a recheck is settled when it does not help": {
			"get, a 403 -> send a, return a 403", "wait 1s", "skip a, create, b 200 -> send b, return b 200",
			"get, a 403 -> send a, recheck b", "b 403 -> return a 403", "budget pending -> false",
		},
		// An aggregated API may act and then answer 404. The driver rules that out only before a recheck.
		"a 404 is followed only by a recheck, even while the others catch up": {
			"only a b, skip a, get, b 200 -> send b, return b 200", "b is dead, create, a connects, a 404 -> send a", "wait 250ms -> recheck a at 250ms",
		},
	}.run(t)
}
