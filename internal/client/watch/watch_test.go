package watch

import "testing"

func TestWhatTheCallerGets(t *testing.T) {
	rows{
		"events and errors":                    {"watch plain", "ADDED 6 -> deliver 6", "ERROR 410 -> deliver ERROR"},
		"bookmarks, if it asked":               {"watch reflector", "BOOKMARK 6 -> deliver 6"},
		"if not, they only move the cursor":    {"watch plain", "BOOKMARK 6", "lost -> reopen [a,b,c] from 6"},
		"a table's columns are asked for anew": {"watch table", "BOOKMARK 6 -> reopen [a,b,c] from 6", "opened a, ADDED 7 -> deliver 7, release a"},
		"nothing once the watch is over":       {"watch plain, a is etcdless, failed -> reopen [b,c] from 5", "ADDED 6", "wait 1m -> end stuck at 1.1s"},
	}.run(t)
}

func TestALegThatEnds(t *testing.T) {
	const busy = "watch plain, ADDED 6 -> deliver 6"
	rows{
		"a broken one is replaced from its last event": {busy, "lost -> reopen [a,b,c] from 6", "opened b", "ADDED 7 -> deliver 7, release a"},
		"a quiet one that lasted costs nothing":        {"watch plain, wait 2s", "reset -> reopen [a,b,c] from 5"},
		"those that break young are counted, until one does not": {
			"watch plain, reset -> reopen [a,b,c] from 5 after a", "opened b, eof -> release a, reopen [a,b,c] from 5 after a after b",
			"opened c, ADDED 6, lost -> deliver 6, release b, reopen [a,b,c] from 6",
		},
		"a leg that lasts until it is moved ends that count too": {
			"watch plain, reset, opened a -> reopen [a,b,c] from 5 after a", "ADDED 6, wait 1h -> deliver 6, release a",
			"a is suspect, opened b, reset -> reopen [b,c] from 6, release a, reopen [a,b,c] from 6 after b",
		},
		"if none opens, the watch ends":               {busy, "lost, failed -> reopen [a,b,c] from 6, end stuck"},
		"not so soon that a reflector would relist":   {"watch reflector, lost, failed -> reopen [a,b,c] from 5 after a", "wait 1m -> end at 1.1s"},
		"a caller with a timeout gets a clean end":    {"watch reflector, ADDED 6 -> deliver 6", "eof -> end"},
		"so does one with no other server":            {"alone, " + busy, "eof -> end"},
		"or whose server is ready":                    {busy, "eof -> check stopping", "ready -> end"},
		"one with no timeout outlasts a stop":         {busy, "eof -> check stopping", "stopping -> reopen [a,b,c] from 6"},
		"a stop that is known needs no check":         {busy, "a is draining, eof -> reopen [a,b,c] from 6"},
		"one that has run out of time is not resumed": {"watch reflector, wait 600s", "lost -> end"},
		"before its initial events it starts again":   {"watch present, wait 2s", "lost -> reopen [a,b,c] from now"},
		"among them it ends":                          {"watch present, ADDED 9 -> deliver 9", "lost -> end stuck"},
	}.run(t)
}

func TestAServerThatCannotResume(t *testing.T) {
	rows{
		"another may": {"watch plain, ERROR 410 -> reopen [b,c] from 5 pinging", "opened b, ADDED 6 -> deliver 6, release a", "lost -> reopen [a,b,c] from 6"},
		"if none can, the caller hears it at once": {
			"watch plain, ERROR 504 -> reopen [b,c] from 5 pinging", "opened b, ERROR 410 -> discard b, reopen [c] from 5 pinging", "failed -> end gone",
		},
		"one that did resume outdates that": {
			"watch plain, ERROR 410, opened b -> reopen [b,c] from 5 pinging", "wait 2s -> release a at 250ms",
			"lost, failed -> reopen [b,c] from 5 pinging, end stuck",
		},
		"it may say so after its trial": {
			"watch plain, a is suspect, opened b -> reopen [b,c] from 5", "wait 3s -> release a at 250ms", "ERROR 504 -> reopen [a,c] from 5 pinging",
		},
		"a watch that still has its leg fetches a bookmark, and moves with that": {
			"watch plain, a is suspect -> reopen [b,c] from 5", "opened b, ERROR 410 -> discard b, reopen [c] from 5",
			"failed -> fetch from 5 for 4s", "fetched BOOKMARK 9 -> reopen [b,c] from 9",
		},
	}.run(t)
}

func TestMoves(t *testing.T) {
	rows{
		"a watch that is at home stays":                {"watch plain, b is dead, wait 1h"},
		"it leaves a suspect at once":                  {"watch plain, c is suspect", "a is suspect -> reopen [b] from 5", "opened b, wait 1m -> release a at 250ms"},
		"it leaves a drain soon":                       {"watch plain, c is slow, a is draining", "wait 1m -> rebalance [b] from 5 at 1s"},
		"and a server that sheds its caller":           {"watch plain, a sheds", "wait 1m -> rebalance [b,c] from 5 at 1s"},
		"it does not leave one that sheds for another": {"watch plain, c sheds, a sheds", "wait 1m -> rebalance [b] from 5 at 1s"},
		"it goes home at leisure": {
			"watch plain, a is suspect, opened b, wait 1s -> reopen [b,c] from 5, release a at 250ms", "a is healthy, wait 1m -> rebalance [a] from 5 at 10s",
		},
		"worse news brings a move forward": {"watch plain, a is draining, wait 500ms", "a is suspect -> reopen [b,c] from 5"},
		"good news calls it off":           {"watch plain, a is draining, wait 500ms", "a is healthy, wait 1h"},
		"it stays when all look bad":       {"a is dead-but-kept, b is unhealthy-but-kept, c is dead-but-kept, watch plain, wait 1h"},
		"a move that fails is tried ever more rarely": {
			"watch plain, a is suspect, failed -> reopen [b,c] from 5", "wait 1m -> reopen [b,c] from 5 at 250ms", "failed, wait 1m -> reopen [b,c] from 5 at 500ms",
		},
		"a watch that may be stale ends instead": {"watch plain, wait 2s", "a is etcdless, failed -> reopen [b,c] from 5, end stuck"},
		"so does one whose token has expired":    {"watch plain, wait 2s", "a is suspect, unauthorized -> reopen [b,c] from 5, end stuck"},
		"one with no events yet starts again":    {"watch present", "a is suspect -> reopen [b,c] from now"},
		"one among its initial events moves as soon as they end": {
			"watch streamed, ADDED 9 -> deliver 9", "a is draining, wait 1100ms", "BOOKMARK 10 -> deliver 10, rebalance [b,c] from 10",
		},
		"if they stop coming, it ends":             {"watch streamed, ADDED 9 -> deliver 9", "a is suspect, wait 1m -> end stuck at 1.75s"},
		"a plain one waits for its first bookmark": {"watch present, ADDED 9 -> deliver 9", "a is draining, wait 69s", "wait 1h -> end stuck at 55.75s"},
	}.run(t)
}

func TestRestores(t *testing.T) {
	const asked = "watch listable, wait 1s -> read revision at 1s"
	rows{
		"a leg that brings something is not compared": {"watch listable, ADDED 6, wait 1h -> deliver 6"},
		"one that etcd has reached goes on":           {asked, "etcd 5, wait 1h"},
		"one that is ahead ends":                      {asked, "etcd 4, wait 1m -> end restored at 100ms"},
		"a read that fails is tried ever more rarely": {asked, "etcd fails, wait 6s -> read revision at 5s", "etcd fails, wait 1m -> read revision at 10s"},
		"one that is forbidden is not":                {asked, "etcd forbidden, wait 1h"},
		"it waits while another watch asks":           {"watch listable, another asks, wait 1m", "etcd forbidden, wait 1m -> read revision at 1s"},
		"a new leg has its own comparison": {
			asked, "wait 1s, lost, opened b -> reopen [a,b,c] from 5 at 1s", "etcd 4, wait 2s -> release a at 250ms, read revision at 1s",
		},
	}.run(t)
}

func TestAQuietConnection(t *testing.T) {
	const pinged = "watch plain, heard, wait 10s -> ping at 10s"
	rows{
		"it is pinged now and then":                  {pinged, "heard, pinged, wait 15s -> ping at 10s"},
		"what it brings puts that off":               {"watch plain, wait 4s, heard, wait 11s -> ping at 14s"},
		"a watch follows a ping that took another":   {pinged, "pinged -> rebalance [a] from 5", "opened a, wait 1s -> release a at 250ms"},
		"it stays if it cannot":                      {pinged, "pinged, failed -> rebalance [a] from 5", "wait 10s -> ping at 10s"},
		"or has no version":                          {"watch present, heard, wait 10s -> ping at 10s", "pinged"},
		"no ping is sent that could not take it":     {"watch plain, wait 1h"},
		"none is sent when there is no other server": {"alone, watch plain, heard, wait 1h"},
		"none is sent to a server that is held bad":  {"a is dead-but-kept, b is dead-but-kept, c is dead-but-kept, watch plain, heard, wait 1h"},
	}.run(t)
}

func TestCachesOfACustomResource(t *testing.T) {
	const warming = "watch custom, ADDED 6 -> warm a,b,c, deliver 6"
	rows{
		"a watch that is past their start needs nothing": {warming, "warmed 6, wait 1h"},
		"one that is not gets one bookmark":              {warming, "warmed 9 -> fetch from 6 for 4s", "fetched BOOKMARK 8, wait 1h", "lost -> reopen [a,b,c] from 8"},
		"an event outdates the bookmark": {
			warming, "warmed 9 -> fetch from 6 for 4s", "ADDED 7, fetched BOOKMARK 9 -> deliver 7", "lost -> reopen [a,b,c] from 7",
		},
		"a fetch that brings an event is dropped": {warming, "warmed 9 -> fetch from 6 for 4s", "fetched ADDED 7", "lost -> reopen [a,b,c] from 6"},
		"a server that restarts is warmed again":  {warming, "warmed 6, b restarts, wait 5s -> warm b at 5s"},
	}.run(t)
}
