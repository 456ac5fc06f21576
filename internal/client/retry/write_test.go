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
		"one with no connection is hedged":                {"create -> send a", "wait 300ms -> hedge b at 250ms", "b connects -> cut a", "a unsent, b 200 -> return b 200"},
		"at once, if its server is a suspect":             {"create -> send a", "a is suspect -> hedge b"},
		"only the first to connect is sent":               {"create, wait 250ms -> send a, hedge b at 250ms", "a connects -> cut b", "b connects -> deny b"},
		"a session does not wait long for a connection":   {"exec -> send a", "wait 1m -> cut a at 1s", "a unsent -> repeat b"},
		"nor at all for a suspect's":                      {"exec -> send a", "a is suspect -> cut a", "a unsent -> repeat b"},
		"a server that was slow to connect gets a last, patient try": {
			"only a b, exec -> send a", "wait 1s -> cut a at 1s", "a unsent, b refused -> repeat b, repeat a", "wait 1m",
		},
	}.run(t)
}

func TestWithheldWrites(t *testing.T) {
	const ask = "a always, b always, c always, "
	rows{
		"the first server to ask gets the body":                                        {ask + "patch -> send a", "wait 250ms -> hedge b at 250ms", "b asks -> cut a", "a asks -> deny a", "a unsent, b 200 -> return b 200", "budget left -> 4"},
		"a degraded one is not asked on a hunch":                                       {ask + "b is slow, c is slow, patch -> send a", "wait 1s"},
		"a third is asked if two are silent":                                           {ask + "patch -> send a", "wait 1s -> hedge b at 250ms, hedge c at 600ms"},
		"a hedge needs the budget or a verdict":                                        {ask + "budget spent, patch -> send a", "wait 1s", "a is suspect -> hedge b"},
		"once it has the body, no other is asked":                                      {ask + "patch, a asks -> send a", "wait 1m, a is suspect", "a lost -> return a lost in doubt"},
		"a 5xx before the body is repeated":                                            {ask + "patch -> send a", "a 500 -> repeat b"},
		"any other answer before it is final":                                          {ask + "patch, wait 250ms -> send a, hedge b at 250ms", "a 409 -> cut b", "b unsent -> return a 409"},
		"a 429 leaves the hedge to run":                                                {ask + "patch, wait 250ms -> send a, hedge b at 250ms", "a 429, b asks, b 200 -> return b 200"},
		"a server with a new verdict gets no body":                                     {ask + "patch, a is slow -> send a, hedge b", "a asks -> deny a", "a unsent, b asks, b 200 -> return b 200"},
		"unless no other is left":                                                      {ask + "only a b, patch, a is slow -> send a, hedge b", "b refused, a asks, a 200 -> return a 200"},
		"nothing is withheld from the only server":                                     {"only a, patch, a connects -> send a"},
		"nor from the only one that works":                                             {"b is dead, c is dead, patch, a connects -> send a"},
		"nor from one that never asks":                                                 {"a never, patch, a connects -> send a"},
		"one that has never asked is probed early, but the first time after the hedge": {"patch -> send a", "wait 400ms -> hedge b at 250ms, probe a at 375ms", "patch -> send a", "wait 200ms -> probe a at 125ms"},
		"any other, only after a long wait":                                            {ask + "budget spent, patch -> send a", "wait 3s -> probe a at 1.5s, probe a at 3s"},
		"a server that yielded can have the copy": {
			ask + "renew, wait 250ms -> send a, hedge b at 250ms", "a asks -> cut b", "b unsent, wait 250ms -> copy b at 250ms",
		},
		"writes avoid a server on which one is late": {ask + "patch, a asks, wait 500ms -> send a", "patch -> send b", "get -> send a"},
		"until it answers from storage":              {ask + "patch, a asks, wait 500ms -> send a", "a stores, patch -> send a"},
		"unless the others are worse":                {ask + "patch, a asks, wait 500ms -> send a", "b is slow, c is slow, patch -> send a"},
	}.run(t)
}

func TestWritesBehindOneInDoubt(t *testing.T) {
	rows{
		"one waits briefly, and is not sent":                  {"b has unanswered, patch", "wait 1s -> return held behind b at 250ms"},
		"an answer lets it go":                                {"b has unanswered, patch", "b answers -> send a"},
		"so do 45 s":                                          {"b has unanswered, wait 44.9s, patch", "wait 100ms -> send a at 100ms"},
		"another object is not held":                          {"b has unanswered, renew -> send a"},
		"with no answer to come, it follows":                  {"b has lost, b always, patch -> send b", "wait 1s", "b asks, b 200 -> return b 200", "patch -> send a"},
		"and is not put to another after a denial":            {"b has lost, patch -> send b", "b 401 -> return b 401", "patch -> send b"},
		"a refused connection shows that the process is gone": {"b has lost, patch -> send b", "b refused -> repeat a"},
		"no other failure does":                               {"b has lost, patch -> send b", "b unsent, wait 1s -> return held behind b at 250ms"},
		"it does not wait long for a server that is down":     {"b has lost, b always, b is dead, patch -> send b", "wait 1s -> cut b at 250ms", "b unsent -> return held behind b"},
		"nor give it the body":                                {"b has lost, b is etcdless, patch -> send b", "b asks -> deny b"},
		"of two that work, it follows the latest":             {"a has lost, b has lost, patch -> send b"},
		"one that is down must be settled first":              {"a has lost, b has lost, a is dead, patch -> send a", "a refused -> send b"},
		"and else holds it":                                   {"a has lost, b has lost, a is dead, patch -> send a", "a unsent, wait 1s -> return held behind a at 250ms"},
	}.run(t)
}

func TestConditionalWrites(t *testing.T) {
	const copied = "update, a connects, wait 500ms, b connects -> send a, copy b at 500ms"
	rows{
		"a late one is copied, and the first success is the answer": {copied, "b 200 -> return b 200 outrunning a", "budget left -> 4"},
		"one that has not been sent is hedged, and not copied":      {"update -> send a", "wait 250ms -> hedge b at 250ms"},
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
