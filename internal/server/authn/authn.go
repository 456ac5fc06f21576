// Package authn decides who may use xds-server: anyone with a client
// certificate from its CA, or with a token that the cluster vouches for.
package authn

import (
	"context"
	"crypto/sha256"
	"crypto/tls"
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
	reviews  authenticationclient.TokenReviewInterface
	audience string
	onError  func(error)
	// Bad tokens have their own cache, so that they cannot push out good ones.
	good, bad *lru.Cache
	flights   singleflight.Group
	// limiters holds a *rate.Limiter for each host, so that one that sends junk locks out only itself.
	limiters *lru.Cache
}

// New returns an authenticator. With no audience it takes certificates only.
func New(reviews authenticationclient.TokenReviewInterface, audience string, onError func(error)) *Authenticator {
	return &Authenticator{
		reviews: reviews, audience: audience, onError: onError,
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

// Check returns nil if the client may come in.
func (a *Authenticator) Check(ctx context.Context, r Request) error {
	if state := r.TLS; a == nil || state != nil && len(state.VerifiedChains) > 0 && time.Now().Before(state.VerifiedChains[0][0].NotAfter) {
		return nil
	}
	scheme, token, _ := strings.Cut(r.Authorization, " ")
	if a.audience == "" || !strings.EqualFold(scheme, "Bearer") || token == "" {
		return ErrNoCredentials
	}
	if len(token) > maxToken || expired(token) {
		return ErrRejected
	}
	sum := sha256.Sum256([]byte(token))
	key := string(sum[:])
	if age(a.good, key) < reviewEvery {
		return nil
	}
	if age(a.bad, key) < rejectFor {
		return ErrRejected
	}
	// A known token is always reviewed again, or junk could keep a revoked one alive.
	if age(a.good, key) >= maxTrust && !a.allow(r.Host) {
		return ErrTooMany
	}
	_, err, _ := a.flights.Do(key, func() (any, error) { return nil, a.review(context.WithoutCancel(ctx), key, token) })
	if errors.Is(err, ErrUnavailable) && age(a.good, key) < maxTrust {
		// Clients need the control plane most when the apiservers are in trouble.
		return nil
	}
	return err
}

func (a *Authenticator) allow(host string) bool {
	limiter, found := a.limiters.Get(host)
	if !found {
		limiter = rate.NewLimiter(tokenRate, tokenBurst)
		a.limiters.Add(host, limiter)
	}
	return limiter.(*rate.Limiter).Allow()
}

func age(cache *lru.Cache, key string) time.Duration {
	at, _ := cache.Get(key)
	reviewed, _ := at.(time.Time)
	return time.Since(reviewed)
}

func (a *Authenticator) review(ctx context.Context, key, token string) error {
	ctx, cancel := context.WithTimeout(ctx, reviewTimeout)
	defer cancel()
	review, err := a.reviews.Create(ctx, &authenticationv1.TokenReview{
		Spec: authenticationv1.TokenReviewSpec{Token: token, Audiences: []string{a.audience}},
	}, metav1.CreateOptions{})
	if err != nil {
		a.onError(err)
		return ErrUnavailable
	}
	if !review.Status.Authenticated || !slices.Contains(review.Status.Audiences, a.audience) {
		a.good.Remove(key)
		a.bad.Add(key, time.Now())
		return ErrRejected
	}
	a.good.Add(key, time.Now())
	return nil
}

// expired reads a JWT's expiry without checking its signature. It can only refuse.
func expired(token string) bool {
	parts := strings.Split(token, ".")
	if len(parts) != 3 {
		return false
	}
	var claims struct {
		Expiry float64 `json:"exp"`
	}
	payload, err := base64.RawURLEncoding.DecodeString(parts[1])
	return err == nil && json.Unmarshal(payload, &claims) == nil && claims.Expiry != 0 && float64(time.Now().Unix()) >= claims.Expiry
}
