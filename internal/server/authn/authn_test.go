package authn

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/internal/testutil/testpki"
)

type cluster struct {
	down, hung, revoked bool
	reviews             int
}

func (c *cluster) Create(ctx context.Context, r *authenticationv1.TokenReview, _ metav1.CreateOptions) (*authenticationv1.TokenReview, error) {
	c.reviews++
	if c.hung {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	if c.down {
		return nil, errors.New("down")
	}
	r.Status.Authenticated, r.Status.Audiences = !c.revoked, r.Spec.Audiences
	r.Status.User.Username = "owner of " + r.Spec.Token
	return r, nil
}

func TestAnOutageLocksOutOnlyStrangers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := &cluster{}
		a := New(c, "apilb", nil, func(error) {})
		claims := base64.RawURLEncoding.EncodeToString(fmt.Appendf(nil, `{"exp":%d}`, time.Now().Add(time.Hour).Unix()))
		expect := func(token string, want error, reviews int) {
			t.Helper()
			user, err := a.Check(t.Context(), Request{Authorization: "Bearer " + token})
			if !errors.Is(err, want) || c.reviews != reviews || (err == nil) != (user.Username == "owner of "+token) {
				t.Errorf("got %v, %v after %d reviews, want %v after %d", user, err, c.reviews, want, reviews)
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
		a := New(c, "apilb", nil, func(error) {})
		check := func(host, token string) error {
			_, err := a.Check(t.Context(), Request{Host: host, Authorization: "Bearer " + token})
			return err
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

func TestAKnownTokenDoesNotWaitOutApiserversThatHang(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := &cluster{}
		a, request := New(c, "apilb", nil, func(error) {}), Request{Authorization: "Bearer known"}
		_, first := a.Check(t.Context(), request)
		time.Sleep(reviewEvery)
		c.hung = true
		began := time.Now()
		if user, err := a.Check(t.Context(), request); first != nil || err != nil || user.Username != "owner of known" || time.Since(began) >= reviewTimeout {
			t.Errorf("got %v, then %v, %v after %v", first, user, err, time.Since(began))
		}
		time.Sleep(reviewTimeout)
	})
}

func TestOnlyTheClustersCANamesTheClustersUsers(t *testing.T) {
	// The two have one name, so only the signature tells them apart.
	own, other := testpki.NewCA("kubernetes"), testpki.NewCA("kubernetes")
	parse := func(p *testpki.Pair) *x509.Certificate {
		pair, err := tls.X509KeyPair(p.Cert, p.Key)
		if err != nil {
			t.Fatal(err)
		}
		return pair.Leaf
	}
	pool := x509.NewCertPool()
	pool.AddCert(parse(own))
	const foreign = "apilb:certificate:ann [apilb:certificate:system:masters]"
	for _, test := range []struct {
		signer     *testpki.Pair
		clusterCAs *x509.CertPool
		name, want string
	}{
		{own, pool, "ann", "ann [system:masters system:authenticated]"},
		{other, pool, "ann", foreign},
		{own, nil, "ann", foreign},
		{own, pool, "", "apilb:certificate: [apilb:certificate:system:masters]"},
	} {
		chain := []*x509.Certificate{parse(test.signer.IssueUser(test.name, "system:masters")), parse(test.signer)}
		a := New(nil, "", func() *x509.CertPool { return test.clusterCAs }, nil)
		user, err := a.Check(t.Context(), Request{TLS: &tls.ConnectionState{VerifiedChains: [][]*x509.Certificate{chain}}})
		if got := fmt.Sprint(user.Username, " ", user.Groups); err != nil || got != test.want || !user.Expires.Equal(chain[0].NotAfter) {
			t.Errorf("got %v, %v, want %s", user, err, test.want)
		}
	}
}
