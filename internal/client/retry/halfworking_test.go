package retry_test

import "testing"

func TestAWriteThatMetAnObstacle(t *testing.T) {
	rows{
		"it goes elsewhere, and the token comes back": {"create -> send a", "a connects, a webhook -> repeat b", "b connects, b 200 -> return b 200", "budget left -> 4"},
		"so does a session":                           {"exec, a connects, a webhook -> send a, repeat b"},
		"if all fail, it is not in doubt":             {"create, a connects, a webhook, b connects, b webhook -> send a, repeat b, repeat c", "c connects, c webhook -> return a webhook", "budget left -> 2"},
		"it needs the budget":                         {"budget spent, create -> send a", "a connects, a webhook -> return a webhook"},
		"it waits for a refund that may come":         {"budget lent, create, a connects, a webhook -> send a", "budget refunded, wait 1s -> repeat b at 25ms"},
		"an answer ends the search":                   {"create, a connects, a webhook -> send a, repeat b", "b connects, b 409 -> return b 409"},
		"so does a doubt":                             {"create, a connects, a webhook -> send a, repeat b", "b connects, b 500 -> return b 500 in doubt"},
		"a copy's obstacle clears no doubt":           {"only a b, update, a connects, a lost -> send a, copy b", "b connects, b webhook -> return a lost in doubt"},
	}.run(t)
}

func TestLeavingAServerThatHalfWorks(t *testing.T) {
	const (
		helped = "create, a connects, a webhook, b connects, b 200 -> send a, repeat b, return b 200"
		left   = helped + ", leave a (webhook: create pods)"
		read   = "get, a 500, b 200 -> send a, repeat b, return b 200"
		two    = "get, a 500, b 500, c 200 -> send a, repeat b, repeat c, return c 200"
		all    = "get, a 500, b 500, c 500 -> send a, repeat b, repeat c, return a 500"
	)
	rows{
		"three in a row move the caller":       {helped, helped, left, "get -> send b"},
		"so do reads":                          {read, read, read + ", leave a (failing: get pods)"},
		"other kinds of request do not count":  {helped, read, "get, a 200 -> send a, return a 200", helped, left},
		"a success of that kind does":          {read, read, "get, a 200 -> send a, return a 200", read, read},
		"two may be left together":             {two, two, two + ", leave a (failing: get pods), leave b (failing: get pods)"},
		"a server that failed too is no proof": {all, read, read, read, "wait 5m", read, read, read + ", leave a (failing: get pods)"},
		"one failure on its return is enough, and doubles the time": {
			helped, helped, left, "wait 30s", left, "wait 59s, get, b 200 -> send b at 59s, return b 200 at 59s", "wait 1s", left,
		},
		"a restart clears it": {helped, helped, left, "a restarts", helped},
	}.run(t)
}
