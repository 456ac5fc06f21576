package watch

import "testing"

func TestAQuietWatchIsCompared(t *testing.T) {
	const (
		start = "comparing, watch reflector"
		asked = start + ", wait 66s -> compare b from 5 at 1m6s"
	)
	rows{
		"it moves to a server that has an event": {asked, "fetched MODIFIED 7, wait 2s -> reopen [b] from 5 at 1s", "opened b, MODIFIED 7 -> deliver 7, release a", "wait 25s"},
		"not if its own is only a little late":   {asked, "fetched MODIFIED 7, wait 900ms", "MODIFIED 7 -> deliver 7", "wait 1m"},
		"nor if its caller has yet to read it":   {asked, "fetched MODIFIED 7, unread, wait 1m", "MODIFIED 7 -> deliver 7", "read"},
		"an old bookmark does not save it":       {asked, "BOOKMARK 6 -> deliver 6", "fetched MODIFIED 7, wait 2s -> reopen [b] from 6 at 1s"},
		"a new leg is not held to account":       {asked, "lost, opened c, wait 1s -> reopen [a,b,c] from 5, release a at 250ms", "fetched MODIFIED 7, wait 2s"},
		"the others take turns":                  {asked, "fetched ERROR 410, wait 66s -> compare c from 5 at 1m6s", "fetched ERROR 410, wait 66s -> compare b from 5 at 1m6s"},
		"their bookmark keeps its version young": {asked, "fetched BOOKMARK 9 -> deliver 9", "BOOKMARK 8", "wait 66s -> compare c from 9 at 1m6s"},
		"it stays away if the others are no better": {
			"b is slow, c is slow, " + asked, "fetched MODIFIED 7, wait 2s -> reopen [b] from 5 at 1s", "opened b, wait 25s -> release a at 250ms",
		},
		"none is made on a bad server":      {"b is suspect, c is dead, " + start, "wait 1h"},
		"nor with no other":                 {"alone, " + start, "wait 1h"},
		"nor with no version to go on with": {"comparing, watch present, ADDED 9 -> deliver 9", "wait 1h"},
	}.run(t)
}

func TestWatchesOfOneResourceShareWhatTheyLearn(t *testing.T) {
	const start = "comparing, watch reflector"
	rows{
		"a cache that moves on needs no comparison": {
			start, "wait 30s, neighbour gets 6, wait 30s, neighbour gets 7, wait 30s, neighbour gets 8", "wait 1m -> compare b from 5 at 36s",
		},
		"a bookmark that repeats itself shows nothing":  {start, "wait 30s, neighbour gets 6, wait 30s, neighbour gets 6", "wait 1m -> compare b from 5 at 6s"},
		"one comparison serves all who are as far":      {start, "wait 62s, neighbour compares, wait 3s, neighbour finds 5", "wait 66s -> compare c from 5 at 1m6s"},
		"those who are not wait for it, and then go on": {start, "wait 62s, neighbour compares, wait 3s, neighbour finds 9", "wait 1m -> compare c from 5 at 5s"},
	}.run(t)
}

func TestABusyWatchIsComparedEarly(t *testing.T) {
	busy := func(gap string, then ...string) []string {
		return append([]string{
			"comparing, watch plain, ADDED 6 -> deliver 6", "wait " + gap, "ADDED 7 -> deliver 7", "wait " + gap, "ADDED 8 -> deliver 8",
		}, then...)
	}
	rows{
		"after a second's silence":    busy("200ms", "wait 1250ms -> compare b from 8 at 1.25s", "fetched ADDED 9, wait 2s -> reopen [b] from 8 at 1s"),
		"or four of its usual gaps":   busy("2s", "wait 1m -> compare b from 8 at 10s"),
		"once for each silence":       busy("200ms", "wait 1250ms -> compare b from 8 at 1.25s", "fetched BOOKMARK 8, wait 1m"),
		"if the caller can afford it": busy("200ms", "neighbour spends 0, wait 1m"),
	}.run(t)
}
