package authn

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

type cluster struct {
	down, revoked bool
	reviews       int
}

func (c *cluster) Create(_ context.Context, r *authenticationv1.TokenReview, _ metav1.CreateOptions) (*authenticationv1.TokenReview, error) {
	c.reviews++
	if c.down {
		return nil, errors.New("down")
	}
	r.Status.Authenticated, r.Status.Audiences = !c.revoked, r.Spec.Audiences
	return r, nil
}

func TestAnOutageLocksOutOnlyStrangers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := &cluster{}
		a := New(c, "apilb", func(error) {})
		claims := base64.RawURLEncoding.EncodeToString(fmt.Appendf(nil, `{"exp":%d}`, time.Now().Add(time.Hour).Unix()))
		expect := func(token string, want error, reviews int) {
			t.Helper()
			if err := a.Check(t.Context(), Request{Authorization: "Bearer " + token}); !errors.Is(err, want) || c.reviews != reviews {
				t.Errorf("got %v after %d reviews, want %v after %d", err, c.reviews, want, reviews)
			}
		}
		expiring := "a." + claims + ".c"
		expect(expiring, nil, 1)
		expect(expiring, nil, 1)
		expect("lasting", nil, 2)
		c.down = true
		time.Sleep(30 * time.Minute)
		expect(expiring, nil, 3)
		expect("stranger", ErrUnavailable, 4)
		time.Sleep(31 * time.Minute)
		expect(expiring, ErrRejected, 4)
		c.down, c.revoked = false, true
		expect("lasting", ErrRejected, 5)
	})
}

func TestJunkLocksOutOnlyItsSender(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := &cluster{}
		a := New(c, "apilb", func(error) {})
		check := func(host, token string) error {
			return a.Check(t.Context(), Request{Host: host, Authorization: "Bearer " + token})
		}
		known := check("evil", "known")
		time.Sleep(reviewEvery)
		c.revoked = true
		for i := range 1000 {
			_ = check("evil", fmt.Sprint(i))
		}
		revoked := check("evil", "known")
		c.revoked = false
		if fresh := check("good", "fresh"); known != nil || fresh != nil || !errors.Is(revoked, ErrRejected) || c.reviews > 260 {
			t.Errorf("known: %v, revoked: %v, fresh: %v, after %d reviews", known, revoked, fresh, c.reviews)
		}
	})
}
