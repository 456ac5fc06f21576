package authn

import (
	"context"
	"crypto/x509"
	"slices"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
)

// ForeignPrefix begins the user name and each group of a certificate that the cluster's CA did not sign.
// Whoever runs another CA could otherwise call anyone an administrator of the cluster.
const ForeignPrefix = "apilb:certificate:"

// User is who a caller has proved to be, in the terms of the cluster's RBAC.
type User struct {
	authenticationv1.UserInfo
	// Expires is when the caller's credential does. It is zero if the credential does not say.
	Expires time.Time
}

// certificateUser reads a verified chain as an apiserver would: the common name is the user, and the organizations are its groups.
func certificateUser(chain []*x509.Certificate, clusterCAs *x509.CertPool) User {
	leaf := chain[0]
	user := User{Expires: leaf.NotAfter}
	if leaf.Subject.CommonName != "" && signedBy(chain, clusterCAs) {
		user.Username, user.Groups = leaf.Subject.CommonName, slices.Concat(leaf.Subject.Organization, []string{"system:authenticated"})
		return user
	}
	user.Username = ForeignPrefix + leaf.Subject.CommonName
	for _, group := range leaf.Subject.Organization {
		user.Groups = append(user.Groups, ForeignPrefix+group)
	}
	return user
}

func signedBy(chain []*x509.Certificate, cas *x509.CertPool) bool {
	if cas == nil {
		// Verify would take the system's CAs in their place.
		return false
	}
	intermediates := x509.NewCertPool()
	for _, cert := range chain[1:] {
		intermediates.AddCert(cert)
	}
	_, err := chain[0].Verify(x509.VerifyOptions{Roots: cas, Intermediates: intermediates, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}})
	return err == nil
}

type userKey struct{}

// WithUser returns the context of a call that a user has made.
func WithUser(ctx context.Context, user User) context.Context {
	return context.WithValue(ctx, userKey{}, user)
}

// UserFrom returns who made a call. Without WithUser, it is a user with no name and no groups.
func UserFrom(ctx context.Context) User {
	user, _ := ctx.Value(userKey{}).(User)
	return user
}
