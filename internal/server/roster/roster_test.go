package roster

import (
	"bytes"
	_ "embed"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/client-go/kubernetes/fake"
)

// version1 must open in every later release.
//
//go:embed testdata/version1.json
var version1 []byte

func TestFormat(t *testing.T) {
	if r, err := Parse(version1); err != nil || !bytes.Equal(r.Marshal(), bytes.TrimSpace(version1)) {
		t.Errorf("got %v and %s", err, r.Marshal())
	}
	for _, bad := range []string{`{"version":2}`, `{"version":1,"servers":[{"name":"a b"}]}`, `{"vers`} {
		if _, err := Parse([]byte(bad)); err == nil {
			t.Errorf("%s was read", bad)
		}
	}
}

// replica watches servers that are named by one letter.
type replica struct {
	*Keeper
	now     time.Time
	members map[string]Sighting
	news    []string
}

func newReplica() *replica {
	return &replica{Keeper: NewKeeper(), now: time.Now(), members: map[string]Sighting{}}
}

// play takes steps: "+ab" starts servers, "-a" stops one, "~a" drains and stops one, "!a" crashes one, and a duration passes.
func (r *replica) play(script string) *replica {
	observe := func() {
		news, _ := r.Observe(r.now, slices.Collect(maps.Values(r.members)))
		for _, e := range news {
			r.news = append(r.news, fmt.Sprint(e.Name[:1], e.Stage))
		}
	}
	for step := range strings.FieldsSeq(script) {
		if d, err := time.ParseDuration(step); err == nil {
			r.now = r.now.Add(d)
			observe()
			continue
		}
		r.now = r.now.Add(time.Minute)
		for _, letter := range step[1:] {
			name := string(letter) + ":1"
			if step[0] == '!' {
				r.members[name] = Sighting{Name: name, Failed: r.now.Add(-20 * time.Second), Cause: "refused"}
				observe()
			}
			if step[0] == '~' {
				r.members[name] = Sighting{Name: name, Drained: true}
				observe()
			}
			delete(r.members, name)
			if step[0] == '+' {
				r.members[name] = Sighting{Name: name}
			}
		}
		observe()
	}
	return r
}

func (r *replica) lost() (letters string) {
	for _, e := range r.Lost() {
		letters += e.Name[:1]
	}
	return letters
}

func TestWhoIsLost(t *testing.T) {
	for name, test := range map[string]struct{ script, lost string }{
		"a crash":                         {"+abc !a 1000h", "a"},
		"a graceful stop":                 {"+abc -a", "a"},
		"a return":                        {"+abc !a +a", ""},
		"a return takes no other's place": {"+abc !a !b +a", "b"},
		"old out, then new in":            {"+abc -a +d -b +e !c +f", ""},
		"new in, then old out":            {"+abc +d ~a +e ~b +f ~c +g ~d", ""},
		"a pair is replaced together":     {"+ab +cd ~a ~b", ""},
		"a lone server is replaced":       {"+a +b ~a", ""},
		"one newcomer takes one place":    {"+abc !a !b +d", "a"},
		"a loss after a replacement":      {"+abc +d ~a !b", "b"},
		"a newcomer that dies":            {"+abc +d !d", "d"},
		"a loss long after growth":        {"+abc +d +e 2h !a", "a"},
		"a crash soon after growth":       {"+abc 2h +d +e !a", "a"},
		"a stop soon after growth":        {"+abc 2h +d +e -a", "a"},
		"a drain long after growth":       {"+abc +d 2h ~a", "a"},
		"a drain with no newcomer":        {"+abc ~a", "a"},
		"a loss while being built":        {"+a +b +c -a", "a"},
		"a crash soon after the third":    {"+ab +c !a", "a"},
		"a roll soon after growth":        {"+ab 2h +c -a +a -b", "b"},
		"an address that is used again":   {"+abc +d ~a 2h +a ~b", ""},
	} {
		if got := newReplica().play(test.script).lost(); got != test.lost {
			t.Errorf("%s: %q are lost, want %q", name, got, test.lost)
		}
	}
}

func TestANewcomerReplacesTheServerOfItsOwnNode(t *testing.T) {
	r := newReplica()
	r.members["a:1"] = Sighting{Name: "a:1", Node: "cp-1"}
	r.play("+bc !a !b").members["d:1"] = Sighting{Name: "d:1", Node: "cp-1"}
	if got := r.play("1m").lost(); got != "b" {
		t.Errorf("%q are lost", got)
	}
}

func TestEndlessReplacementsStayBounded(t *testing.T) {
	r := newReplica()
	for i := range maxEntries + 10 {
		r.members[fmt.Sprint("s:", i+1)] = Sighting{Name: fmt.Sprint("s:", i+1), Drained: true}
		r.play("1m")
		delete(r.members, fmt.Sprint("s:", i-2))
		r.play("1m 2h")
	}
	if len(r.Lost()) > 0 || len(r.Roster()) != maxEntries || len(r.told) > maxEntries {
		t.Errorf("%v are lost, of %d", r.Lost(), len(r.Roster()))
	}
}

func TestARestart(t *testing.T) {
	saved := newReplica().play("+abcd !a").Roster()
	r := newReplica()
	r.Restore(saved)
	r.play("10m +cd 10s")
	if r.lost() != "ab" || !slices.Equal(r.news, []string{"b1"}) || r.Lost()[0] != saved["a:1"] {
		t.Errorf("lost: %v, with the news %v", r.Lost(), r.news)
	}

	// A replica that slept through a loss and its end brings back no ghost.
	stale, later := newReplica(), newReplica().play("+abc")
	stale.Restore(later.Roster())
	stale.play("1h +bcd 1m").learn(later.play("!a +d").Roster(), true)
	if got := stale.play("1s").lost(); got != "" {
		t.Errorf("%q are lost", got)
	}

	// One with no saved state sees a member that the Lease has as lost.
	fresh := newReplica().play("1h +abc")
	fresh.learn(newReplica().play("+abc !a +a !a").Roster(), true)
	if got := fresh.play("1s").lost(); got != "" {
		t.Errorf("%q are lost", got)
	}
}

func TestALossThatAnotherReplicaSawFirstIsToldOnce(t *testing.T) {
	r := newReplica().play("+abc")
	r.learn(newReplica().play("+abc -a").Roster(), false)
	r.play("1s -a 1m")
	if !slices.Equal(r.news, []string{"a1"}) {
		t.Errorf("the news is %v", r.news)
	}
}

func TestAServerThatAnotherReplicaMissedWronglyCanStillBeLost(t *testing.T) {
	wrong := newReplica().play("+abc -a +d").Roster()
	r := newReplica().play("+abc")
	r.learn(wrong, false)
	r.play("1h !a")
	if !strings.Contains(r.lost(), "a") || r.Roster()["a:1"].Cause != "refused" {
		t.Errorf("got %+v", r.Roster()["a:1"])
	}

	// One that is merely late to hear of the loss brings back no ghost.
	late := newReplica().play("+abc")
	late.members["a:1"] = Sighting{Name: "a:1", Failed: wrong["a:1"].Failed, Cause: "refused"}
	late.learn(wrong, false)
	if got := late.play("+d 1h -a").lost(); got != "" {
		t.Errorf("%q are lost", got)
	}
}

func TestReplicasSettleWhateverEachSaw(t *testing.T) {
	for seed := range uint64(100) {
		random := rand.New(rand.NewPCG(seed, 0))
		replicas, shared := []*replica{newReplica(), newReplica(), newReplica()}, Roster{}
		sync := func(r *replica) {
			r.learn(shared, false)
			shared = r.play("11s").Roster()
		}
		for range 30 {
			r := replicas[random.IntN(3)].play(fmt.Sprintf("%c%c", "+++-~!"[random.IntN(6)], 'a'+random.IntN(6)))
			if random.IntN(2) == 0 {
				sync(r)
			}
		}
		for range 4 {
			for _, r := range replicas {
				sync(r)
			}
		}
		for _, r := range replicas {
			if before := shared.Marshal(); func() bool { sync(r); return !bytes.Equal(before, shared.Marshal()) }() {
				t.Fatalf("seed %d: the replicas keep writing:\n%s\n%s", seed, before, shared.Marshal())
			}
		}
	}
}

func TestTheLeaseCarriesALossAndItsForgetting(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := fake.NewClientset()
		witness, other := newReplica().play("+abc !a"), newReplica().play("1h +bc")
		for _, r := range []*replica{witness, other} {
			go r.Share(t.Context(), client, "ns")
			time.Sleep(time.Second)
		}
		if got := other.Lost(); len(got) != 1 || got[0].Cause != "refused" {
			t.Fatalf("the other has %v", got)
		}
		for name, want := range map[string]error{"a:1": nil, "b:1": ErrNotLost, "z:1": ErrNotLost} {
			if err := Forget(t.Context(), client, "ns", name); !errors.Is(err, want) {
				t.Errorf("forgetting %s: %v", name, err)
			}
		}
		time.Sleep(2 * soon)
		client.ClearActions()
		time.Sleep(10 * seldom)
		if witness.lost()+other.lost() != "" || len(client.Actions()) > 20 {
			t.Errorf("%q are lost, after %d calls at rest", witness.lost()+other.lost(), len(client.Actions()))
		}
	})
}
