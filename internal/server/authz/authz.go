// Package authz decides who may see more of xds-server than a client needs. It asks the
// cluster with a SubjectAccessReview, as Kubernetes' components do for their own endpoints.
//
// The authorizer in k8s.io/apiserver refuses everyone once its cache has expired in an outage,
// which is when the status is wanted most. This one keeps each grant current while the cluster
// answers, so that it has the cluster's last word when it does not.
package authz

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
	"golang.org/x/time/rate"
	authorizationv1 "k8s.io/api/authorization/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	authorizationclient "k8s.io/client-go/kubernetes/typed/authorization/v1"
	"k8s.io/utils/lru"

	"github.com/apilb/apilb/internal/server/authn"
)

// Path is a non-resource URL, on which a caller needs the verb "get".
type Path string

const (
	// Status covers the clients, the history and the status page.
	Status Path = "/apilb/status"
	// Metrics is the path that Prometheus's usual role already has.
	Metrics Path = "/metrics"
	// Profiles matches the usual rule for "/debug/pprof/*".
	Profiles Path = "/debug/pprof/"
)

const (
	// confirmEvery is how often each grant is reviewed again, and so how soon a revocation counts.
	confirmEvery = time.Minute
	// maxTrust is how long a grant stands while the cluster cannot confirm it.
	maxTrust = 24 * time.Hour
	// maxGrants also bounds the load of confirming them.
	maxGrants = 256
	// refuseFor is how long a refusal is repeated without a review.
	refuseFor     = 5 * time.Second
	maxRemembered = 4096
	reviewTimeout = 2 * time.Second
	// outageWait is how long a caller waits for a review while no apiserver is healthy. One that has only
	// lost etcd answers at once, and one that hangs must not make apilb status give up on this replica.
	outageWait = 400 * time.Millisecond
	// These bound the reviews of callers with no grant. A user has its own limit, so that it cannot use up everyone's.
	reviewRate, reviewBurst = 10, 50
	userRate, userBurst     = 1, 10
)

// Every error of Check is one of these.
var (
	ErrDenied    = errors.New("forbidden")
	ErrUndecided = errors.New("cannot tell what you may see")
)

var (
	errNoAnswer = fmt.Errorf("%w: the cluster cannot be asked just now. Try again, or use a credential that this xds-server has allowed before, "+
		"or one of a group in its --always-allow-groups, which is system:masters by default", ErrUndecided)
	errMayNotAsk = fmt.Errorf("%w: xds-server may not create SubjectAccessReviews. Give it this release's roles: "+
		"apply deploy/base/rbac.yaml, upgrade the chart, or run apilb node install", ErrUndecided)
	errTooMany = fmt.Errorf("%w: too many callers are being reviewed; try again", ErrUndecided)
)

// Config describes an Authorizer.
type Config struct {
	Reviews authorizationclient.SubjectAccessReviewInterface
	// AlwaysAllow lists the groups that need no review.
	AlwaysAllow []string
	// Healthy reports whether any apiserver is.
	Healthy func() bool
	// OnError is told of each review that fails.
	OnError func(error)
}

// Authorizer is safe for concurrent use.
type Authorizer struct {
	config  Config
	flights singleflight.Group
	limiter *rate.Limiter
	// refusals holds a refusal for each question, and limiters a *rate.Limiter for each user name.
	refusals, limiters *lru.Cache

	mu     sync.Mutex
	grants map[string]grant
}

// question is whether a user may get a path.
type question struct {
	user authn.User
	path Path
}

type grant struct {
	question
	confirmed, used time.Time
}

type refusal struct {
	err error
	at  time.Time
}

// New returns an authorizer. The caller must call Run.
func New(config Config) *Authorizer {
	return &Authorizer{
		config: config, limiter: rate.NewLimiter(reviewRate, reviewBurst),
		refusals: lru.New(maxRemembered), limiters: lru.New(maxRemembered), grants: map[string]grant{},
	}
}

// Check returns nil if the user in ctx may get a path. Its error is for that user to read.
func (a *Authorizer) Check(ctx context.Context, path Path) error {
	q := question{authn.UserFrom(ctx), path}
	if slices.ContainsFunc(q.user.Groups, func(group string) bool { return slices.Contains(a.config.AlwaysAllow, group) }) {
		return nil
	}
	key := q.key()
	if a.use(key, q) {
		return nil
	}
	if last, found := a.refusals.Get(key); found && time.Since(last.(refusal).at) < refuseFor {
		return last.(refusal).err
	}
	answer := a.flights.DoChan(key, func() (any, error) { return nil, a.decide(context.WithoutCancel(ctx), key, q) })
	var giveUp <-chan time.Time
	if !a.config.Healthy() {
		giveUp = time.After(outageWait)
	}
	select {
	case result := <-answer:
		return result.Err
	case <-giveUp:
	case <-ctx.Done():
	}
	return errNoAnswer
}

// key covers all that an authorizer is told, since a webhook may go by any of it.
func (q question) key() string {
	text, _ := json.Marshal([]any{q.user.UserInfo, q.path}) // These are all strings.
	sum := sha256.Sum256(text)
	return string(sum[:])
}

// use reports whether a question has a grant that stands.
func (a *Authorizer) use(key string, q question) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	g, found := a.grants[key]
	if !found || time.Since(g.confirmed) >= maxTrust {
		return false
	}
	g.used = time.Now()
	if q.user.Expires.After(g.user.Expires) {
		// The user has a renewed certificate.
		g.user.Expires = q.user.Expires
	}
	a.grants[key] = g
	return true
}

// decide reviews a question that has no grant, and remembers the answer.
func (a *Authorizer) decide(ctx context.Context, key string, q question) error {
	limiter, found := a.limiters.Get(q.user.Username)
	if !found {
		limiter = rate.NewLimiter(userRate, userBurst)
		a.limiters.Add(q.user.Username, limiter)
	}
	if !limiter.(*rate.Limiter).Allow() || !a.limiter.Allow() {
		return errTooMany
	}
	if err := a.review(ctx, q); err != nil {
		a.refusals.Add(key, refusal{err, time.Now()})
		return err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.grants[key] = grant{q, time.Now(), time.Now()}
	if len(a.grants) > maxGrants {
		delete(a.grants, slices.MinFunc(slices.Collect(maps.Keys(a.grants)), func(x, y string) int { return a.grants[x].used.Compare(a.grants[y].used) }))
	}
	return nil
}

// Run keeps the grants current, until ctx ends.
func (a *Authorizer) Run(ctx context.Context) { wait.UntilWithContext(ctx, a.confirm, confirmEvery) }

func (a *Authorizer) confirm(ctx context.Context) {
	a.mu.Lock()
	maps.DeleteFunc(a.grants, func(_ string, g grant) bool { return !g.user.Expires.IsZero() && time.Now().After(g.user.Expires) })
	grants := maps.Clone(a.grants)
	a.mu.Unlock()
	for key, g := range grants {
		if ctx.Err() != nil {
			return
		}
		err := a.review(ctx, g.question)
		// An apiserver that has started without a working etcd knows no roles, and says no to everyone.
		revoked := err != nil && !errors.Is(err, errNoAnswer) && a.config.Healthy()
		a.mu.Lock()
		if current, found := a.grants[key]; found && err == nil {
			current.confirmed = time.Now()
			a.grants[key] = current
		} else if revoked {
			delete(a.grants, key)
		}
		a.mu.Unlock()
	}
}

// review asks the cluster.
func (a *Authorizer) review(ctx context.Context, q question) error {
	ctx, cancel := context.WithTimeout(ctx, reviewTimeout)
	defer cancel()
	spec := authorizationv1.SubjectAccessReviewSpec{
		User: q.user.Username, UID: q.user.UID, Groups: q.user.Groups, Extra: map[string]authorizationv1.ExtraValue{},
		NonResourceAttributes: &authorizationv1.NonResourceAttributes{Verb: "get", Path: string(q.path)},
	}
	for name, values := range q.user.Extra {
		spec.Extra[name] = authorizationv1.ExtraValue(values)
	}
	review, err := a.config.Reviews.Create(ctx, &authorizationv1.SubjectAccessReview{Spec: spec}, metav1.CreateOptions{})
	switch {
	case err != nil:
		a.config.OnError(err)
		if apierrors.IsForbidden(err) && a.config.Healthy() {
			return errMayNotAsk
		}
		return errNoAnswer
	case review.Status.Allowed:
		return nil
	case q.path == Status:
		return fmt.Errorf("%w: user %q may not get %s. An administrator can allow it with: "+
			"kubectl create clusterrolebinding NAME --clusterrole=apilb-status --user=%[2]q "+
			"(where apilb node install runs xds-server, the role is apilb-node-status)", ErrDenied, q.user.Username, q.path)
	default:
		return fmt.Errorf("%w: user %q may not get %s. It needs a ClusterRole with that path among its nonResourceURLs", ErrDenied, q.user.Username, q.path)
	}
}
