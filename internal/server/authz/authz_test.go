package authz

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/apilb/apilb/internal/server/authn"
)

// state is how the cluster behaves. With none of it set, the cluster lets the group "operators" get Status.
type state struct{ unhealthy, hung, forbidden, revoked bool }

type rig struct {
	t          *testing.T
	authorizer *Authorizer

	mu      sync.Mutex
	state   state
	reviews int
}

func run(t *testing.T, test func(*rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t}
		r.authorizer = New(Config{Reviews: r, AlwaysAllow: []string{"system:masters"}, OnError: func(error) {}, Healthy: func() bool {
			now, _ := r.look()
			return !now.unhealthy
		}})
		go r.authorizer.Run(t.Context())
		synctest.Wait()
		test(r)
		time.Sleep(reviewTimeout)
	})
}

func (r *rig) look() (state, int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.state, r.reviews
}

// become changes the cluster, and lets some time pass.
func (r *rig) become(s state, d time.Duration) {
	r.mu.Lock()
	r.state = s
	r.mu.Unlock()
	time.Sleep(d)
	synctest.Wait()
}

func (r *rig) Create(ctx context.Context, review *authorizationv1.SubjectAccessReview, _ metav1.CreateOptions) (*authorizationv1.SubjectAccessReview, error) {
	r.mu.Lock()
	r.reviews++
	now := r.state
	r.mu.Unlock()
	switch {
	case now.hung:
		<-ctx.Done()
		return nil, ctx.Err()
	case now.forbidden:
		return nil, apierrors.NewForbidden(schema.GroupResource{}, "", errors.New("no"))
	}
	review.Status.Allowed = !now.revoked && fmt.Sprint(review.Spec.Groups) == "[operators]" && len(review.Spec.Extra["scopes"]) == 0 &&
		*review.Spec.NonResourceAttributes == authorizationv1.NonResourceAttributes{Verb: "get", Path: "/apilb/status"}
	return review, nil
}

func user(name string, groups ...string) authn.User {
	return authn.User{UserInfo: authenticationv1.UserInfo{Username: name, Groups: groups}}
}

func (r *rig) check(u authn.User) error {
	return r.authorizer.Check(authn.WithUser(r.t.Context(), u), Status)
}

func (r *rig) expect(u authn.User, want error) {
	r.t.Helper()
	if err := r.check(u); !errors.Is(err, want) {
		r.t.Errorf("%s: got %v, want %v", u.Username, err, want)
	}
}

var ann, pod = user("ann", "operators"), user("pod")

func TestAGrantCoversOnlyWhatWasAsked(t *testing.T) {
	run(t, func(r *rig) {
		r.expect(ann, nil)
		r.expect(user("ann"), ErrDenied)
		scoped := ann
		scoped.Extra = map[string]authenticationv1.ExtraValue{"scopes": {"none"}}
		r.expect(scoped, ErrDenied)
		if err := r.authorizer.Check(authn.WithUser(r.t.Context(), ann), Metrics); !errors.Is(err, ErrDenied) {
			r.t.Errorf("another path: got %v", err)
		}
		if err := r.check(pod); err == nil || !strings.Contains(err.Error(), `--clusterrole=apilb-status --user="pod"`) {
			r.t.Errorf("got %v", err)
		}
	})
}

func TestAnOutageKeepsTheClustersLastWord(t *testing.T) {
	for name, outage := range map[string]state{
		"hung":                       {unhealthy: true, hung: true},
		"started without etcd":       {unhealthy: true, forbidden: true},
		"says no with no roles read": {unhealthy: true, revoked: true},
		"only reviews hang":          {hung: true},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, func(r *rig) {
				r.expect(ann, nil)
				r.expect(pod, ErrDenied)
				// She has not looked for days when it begins.
				r.become(state{}, 3*maxTrust)
				r.become(outage, maxTrust-time.Hour)
				began := time.Now()
				r.expect(ann, nil)
				r.expect(user("root", "system:masters"), nil)
				if r.check(pod) == nil || r.check(user("bob", "operators")) == nil {
					r.t.Error("a caller who was never allowed got in")
				}
				if took := time.Since(began); outage.unhealthy && took > 2*outageWait {
					r.t.Errorf("they waited for %v", took)
				}
				r.become(outage, 2*time.Hour)
				if r.check(ann) == nil {
					r.t.Error("a grant has outlasted maxTrust")
				}
				r.become(state{}, reviewTimeout+refuseFor)
				r.expect(ann, nil)
			})
		})
	}
}

func TestAnOutageDoesNotBringBackARevokedRight(t *testing.T) {
	run(t, func(r *rig) {
		r.expect(ann, nil)
		r.become(state{revoked: true}, confirmEvery)
		r.become(state{unhealthy: true, hung: true}, time.Second)
		r.expect(ann, ErrUndecided)
	})
}

func TestWithoutTheRightToAskItFailsClosed(t *testing.T) {
	run(t, func(r *rig) {
		r.expect(ann, nil)
		r.become(state{forbidden: true}, confirmEvery)
		r.expect(ann, errMayNotAsk)
		r.expect(user("root", "system:masters"), nil)
	})
}

func TestCallersCauseBoundedLoad(t *testing.T) {
	run(t, func(r *rig) {
		costs := func(what string, most int, do func()) {
			r.t.Helper()
			_, before := r.look()
			do()
			if _, after := r.look(); after-before > most {
				r.t.Errorf("%s cost %d reviews, want at most %d", what, after-before, most)
			}
		}
		thousand := func(each func(i int) authn.User) func() {
			return func() {
				for i := range 1000 {
					_ = r.check(each(i))
				}
			}
		}
		costs("one who is allowed", 1, thousand(func(int) authn.User { return ann }))
		costs("one who is not", 1, thousand(func(int) authn.User { return pod }))
		costs("one with many tokens", userBurst, thousand(func(i int) authn.User { return user("noisy", fmt.Sprint(i)) }))
		r.expect(user("bob", "operators"), nil)
		costs("many users", reviewBurst, thousand(func(i int) authn.User { return user(fmt.Sprint(i)) }))
		r.expect(ann, nil)

		for i := range 2 * maxGrants {
			time.Sleep(time.Second)
			brief := user(fmt.Sprint("brief-", i), "operators")
			brief.Expires = time.Now().Add(time.Hour)
			r.expect(brief, nil)
			r.expect(ann, nil)
		}
		costs("confirming", maxGrants, func() { r.become(state{}, confirmEvery) })
		r.become(state{}, time.Hour)
		costs("confirming, once the credentials have expired", 1, func() { r.become(state{}, confirmEvery) })
		r.become(state{unhealthy: true, hung: true}, time.Second)
		r.expect(ann, nil)
	})
}
