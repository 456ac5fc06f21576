package lease

import (
	_ "embed"
	"fmt"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/internal/server/discovery"
)

func TestExpiry(t *testing.T) {
	var tr tracker
	now, version := time.Unix(1e9, 0), 0
	// The writers' clocks are decades off, either way.
	leases := []*coordinationv1.Lease{
		{ObjectMeta: metav1.ObjectMeta{Name: "a"}, Spec: coordinationv1.LeaseSpec{RenewTime: &metav1.MicroTime{}}},
		{ObjectMeta: metav1.ObjectMeta{Name: "b"}, Spec: coordinationv1.LeaseSpec{RenewTime: new(metav1.NowMicro())}},
	}
	renew := func(i int, after time.Duration) int {
		now, version = now.Add(after), version+1
		leases[i].ResourceVersion = fmt.Sprint(version)
		return len(tr.live(leases, now))
	}
	renew(0, 0)
	renew(1, time.Second)
	if live := renew(0, time.Hour); live != 2 {
		t.Errorf("%d live after an outage of etcd, want both", live)
	}
	renew(1, time.Second)
	for i, want := range []int{2, 2, 2, 2, 2, 1} {
		if live := renew(0, renewEvery); live != want {
			t.Errorf("%d live after %d lone renewals, want %d", live, i+1, want)
		}
	}
	if live := renew(1, time.Second); live != 2 {
		t.Errorf("%d live after its return", live)
	}
}

func parse(text string) (discovery.Member, error) {
	return Parse(&coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{"apilb.apilb.github.io/member": text}}})
}

// version1 must open in every later release.
//
//go:embed testdata/version1.json
var version1 string

func TestFormat(t *testing.T) {
	want := discovery.Member{Address: "10.0.0.1:6443", Node: "cp-1", Zone: "a", Weight: 50}
	if got, err := parse(version1); got != want || err != nil || Annotation(want) != version1 {
		t.Errorf("got %+v, %v, and %s", got, err, Annotation(want))
	}
}

func FuzzParse(f *testing.F) {
	f.Add(version1)
	f.Fuzz(func(t *testing.T, text string) {
		if m, err := parse(text); err == nil {
			if again, err := parse(Annotation(m)); again != m || err != nil {
				t.Errorf("%+v came back as %+v, %v", m, again, err)
			}
		}
	})
}
