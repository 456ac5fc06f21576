// Package authn decides who may use xds-server, and finds out who they are: anyone with
// a client certificate from its CA, or with a token that the cluster vouches for.
package authn

import (
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/singleflight"
	"golang.org/x/time/rate"
	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	authenticationclient "k8s.io/client-go/kubernetes/typed/authentication/v1"
	"k8s.io/utils/lru"
)

const (
	// reviewEvery is how long a good review is trusted while the cluster answers.
	reviewEvery = 5 * time.Minute
	// maxTrust is how long one is trusted while it does not, if the token lives that long.
	maxTrust = 24 * time.Hour
	// rejectFor is how long a bad review is remembered.
	rejectFor     = 10 * time.Second
	reviewTimeout = 2 * time.Second
	// knownWait is how long a known token waits for its next review, which goes on without it.
	// Apiservers that hang must not make a command give up on this replica.
	knownWait     = 400 * time.Millisecond
	maxToken      = 16 << 10
	maxRemembered = 50_000
	tokenRate     = 10
	tokenBurst    = 250
)

// What a client is told. None of these repeats the credential.
var (
	ErrNoCredentials = errors.New("no credentials: present a client certificate, or a token if this xds-server takes them")
	ErrRejected      = errors.New("the token is expired, invalid or for another audience")
	ErrUnavailable   = errors.New("the token cannot be reviewed just now; try again")
	// ErrTooMany is an ErrUnavailable.
	ErrTooMany = fmt.Errorf("a host may present %d new tokens a second, after a burst of %d, so %w", tokenRate, tokenBurst, ErrUnavailable)
)

// Authenticator is safe for concurrent use. A nil *Authenticator lets everyone in.
type Authenticator struct {
	reviews    authenticationclient.TokenReviewInterface
	audience   string
	clusterCAs func() *x509.CertPool
	onError    func(error)
	// Bad tokens have their own cache, so that they cannot push out good ones.
	good, bad *lru.Cache
	flights   singleflight.Group
	// limiters holds a *rate.Limiter for each host, so that one that sends junk locks out only itself.
	limiters *lru.Cache
}

// New returns an authenticator. With no audience it takes certificates only.
// A certificate names a user of the cluster only if one of clusterCAs signed it.
func New(reviews authenticationclient.TokenReviewInterface, audience string, clusterCAs func() *x509.CertPool, onError func(error)) *Authenticator {
	return &Authenticator{
		reviews: reviews, audience: audience, clusterCAs: clusterCAs, onError: onError,
		good: lru.New(maxRemembered), bad: lru.New(maxRemembered), limiters: lru.New(maxRemembered),
	}
}

// Request is what a client presented, and from where.
type Request struct {
	Host string
	// TLS is nil for plaintext.
	TLS           *tls.ConnectionState
	Authorization string
}

// Check returns who the client is, if it may come in.
func (a *Authenticator) Check(ctx context.Context, r Request) (User, error) {
	if a == nil {
		return User{}, nil
	}
	if state := r.TLS; state != nil && len(state.VerifiedChains) > 0 && time.Now().Before(state.VerifiedChains[0][0].NotAfter) {
		return certificateUser(state.VerifiedChains[0], a.clusterCAs()), nil
	}
	scheme, token, _ := strings.Cut(r.Authorization, " ")
	if a.audience == "" || !strings.EqualFold(scheme, "Bearer") || token == "" {
		return User{}, ErrNoCredentials
	}
	if len(token) > maxToken {
		return User{}, ErrRejected
	}
	if expires := expiry(token); !expires.IsZero() && !time.Now().Before(expires) {
		return User{}, ErrRejected
	}
	sum := sha256.Sum256([]byte(token))
	key := string(sum[:])
	last, age := recall(a.good, key)
	if age < reviewEvery {
		return last, nil
	}
	if _, age := recall(a.bad, key); age < rejectFor {
		return User{}, ErrRejected
	}
	// A known token is always reviewed again, or junk could keep a revoked one alive.
	known := age < maxTrust
	if !known && !a.allow(r.Host) {
		return User{}, ErrTooMany
	}
	answer := a.flights.DoChan(key, func() (any, error) { return a.review(context.WithoutCancel(ctx), key, token) })
	var giveUp <-chan time.Time
	if known {
		giveUp = time.After(knownWait)
	}
	select {
	case result := <-answer:
		if !known || !errors.Is(result.Err, ErrUnavailable) {
			return result.Val.(User), result.Err
		}
	case <-giveUp:
	}
	// Clients need the control plane most when the apiservers are in trouble.
	return last, nil
}

func (a *Authenticator) allow(host string) bool {
	limiter, found := a.limiters.Get(host)
	if !found {
		limiter = rate.NewLimiter(tokenRate, tokenBurst)
		a.limiters.Add(host, limiter)
	}
	return limiter.(*rate.Limiter).Allow()
}

// reviewed is what the caches hold. A bad token has no user.
type reviewed struct {
	user User
	at   time.Time
}

// recall returns a token's last review and its age, which is very great if there is none.
func recall(cache *lru.Cache, key string) (User, time.Duration) {
	entry, _ := cache.Get(key)
	last, _ := entry.(reviewed)
	return last.user, time.Since(last.at)
}

func (a *Authenticator) review(ctx context.Context, key, token string) (User, error) {
	ctx, cancel := context.WithTimeout(ctx, reviewTimeout)
	defer cancel()
	review, err := a.reviews.Create(ctx, &authenticationv1.TokenReview{
		Spec: authenticationv1.TokenReviewSpec{Token: token, Audiences: []string{a.audience}},
	}, metav1.CreateOptions{})
	if err != nil {
		a.onError(err)
		return User{}, ErrUnavailable
	}
	if !review.Status.Authenticated || !slices.Contains(review.Status.Audiences, a.audience) {
		a.good.Remove(key)
		a.bad.Add(key, reviewed{at: time.Now()})
		return User{}, ErrRejected
	}
	user := User{review.Status.User, expiry(token)}
	a.good.Add(key, reviewed{user, time.Now()})
	return user, nil
}

// expiry reads a JWT's expiry without checking its signature, so it can only refuse. It returns zero if there is none.
func expiry(token string) time.Time {
	parts := strings.Split(token, ".")
	if len(parts) != 3 {
		return time.Time{}
	}
	var claims struct {
		Expiry float64 `json:"exp"`
	}
	payload, err := base64.RawURLEncoding.DecodeString(parts[1])
	if err != nil || json.Unmarshal(payload, &claims) != nil || claims.Expiry == 0 {
		return time.Time{}
	}
	return time.Unix(int64(claims.Expiry), 0)
}
