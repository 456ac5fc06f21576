package tlsfiles

import (
	"bytes"
	"crypto/tls"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/apilb/apilb/internal/testutil/testpki"
)

func TestClient(t *testing.T) {
	dir, ca := t.TempDir(), testpki.NewCA("ca")
	caFile, caKey := ca.Write(dir, "ca")
	own := ca.Issue("client")
	own.Cert = append([]byte("\ufeff"), bytes.ReplaceAll(own.Cert, []byte("\n"), []byte("\r\n"))...)
	cert, key := own.Write(dir, "client")
	config, err := Files{caFile, cert, key}.Client("name")
	if err != nil || !config.RootCAs.Equal(ca.Config(nil).RootCAs) || len(config.Certificates) != 1 || config.ServerName != "name" {
		t.Errorf("got %+v, %v", config, err)
	}
	for want, files := range map[string]Files{
		"no PEM certificate":   {CA: key},
		"given together":       {Cert: cert},
		key + ".gone":          {Cert: cert, Key: key + ".gone"},
		cert + " and " + caKey: {Cert: cert, Key: caKey},
	} {
		if _, err := files.Client(""); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestAServerFollowsItsFilesAndKeepsTheLastGoodOnes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir, ca, failures := t.TempDir(), testpki.NewCA("ca"), 0
		var files Files
		files.CA, _ = ca.Write(dir, "ca")
		files.Cert, files.Key = ca.Issue("old").Write(dir, "server")
		config, err := files.Server(nil, func(error) { failures++ })
		if err != nil {
			t.Fatal(err)
		}
		expect := func(after time.Duration, name string, wantFailures int) {
			t.Helper()
			time.Sleep(after)
			c, _ := config.GetConfigForClient(nil)
			if got := c.Certificates[0].Leaf.Subject.CommonName; got != name || failures != wantFailures || c.ClientAuth != tls.VerifyClientCertIfGiven {
				t.Errorf("got %q with %d failures and %v, want %q", got, failures, c.ClientAuth, name)
			}
		}
		ca.Issue("new").Write(dir, "server")
		expect(0, "old", 0)
		expect(reloadEvery, "new", 0)
		if err := os.Remove(files.Key); err != nil {
			t.Fatal(err)
		}
		expect(reloadEvery, "new", 1)
		expect(0, "new", 1)
	})
}
