package cluster

import (
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"strings"
	"sync"
)

// keyring has a key for each set of servers, which exactly those lack. An apiserver looks for new keys
// only once a minute, so a rotation that misses some servers is made by writing with the key that they never had.
type keyring struct {
	// keys is indexed by a set, with a bit for each server's position.
	keys [][]byte
	// kms is the key that all the KMS plugins share.
	kms []byte

	mu sync.Mutex
	// lacking is the set that lacks the newest key.
	lacking int
	// secrets has each Secret's JSON, by its key in etcd.
	secrets map[string][]byte
}

func newKeyring(servers int) *keyring {
	k := &keyring{kms: newKey(), secrets: map[string][]byte{}}
	for range 1 << servers {
		k.keys = append(k.keys, newKey())
	}
	return k
}

func newKey() []byte {
	key := make([]byte, 32)
	rand.Read(key)
	return key
}

// aesGCM puts the nonce before the ciphertext, as the apiserver's provider does.
func aesGCM(t T, key []byte) cipher.AEAD {
	return Value(cipher.NewGCMWithRandomNonce(Value(aes.NewCipher(key))(t)))(t)
}

// config returns one server's EncryptionConfiguration. It writes with the first key, which all have.
func (k *keyring) config(position int, kmsSocket string) []byte {
	var keys []string
	for set, key := range k.keys {
		if set&(1<<position) == 0 {
			keys = append(keys, fmt.Sprintf("{name: key%d, secret: %q}", set, base64.StdEncoding.EncodeToString(key)))
		}
	}
	return fmt.Appendf(nil, `apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
- {resources: [secrets], providers: [{aesgcm: {keys: [%s]}}]}
- {resources: [podtemplates], providers: [{kms: {apiVersion: v2, name: test, endpoint: "unix://%s"}}]}
`, strings.Join(keys, ", "), kmsSocket)
}

// EncryptedSecret makes a Secret that is always encrypted with the newest key, so that a server with LackKey cannot read it.
func (c *Cluster) EncryptedSecret(t T, namespace, name string) {
	t.Helper()
	Must(t, Expect(c.keys != nil, "encryption needs a cluster from StartWithDependencies"))
	c.rewriteSecrets(t, func(k *keyring) {
		k.secrets["/registry/secrets/"+namespace+"/"+name] = fmt.Appendf(nil,
			`{"apiVersion":"v1","kind":"Secret","metadata":{"name":%q,"namespace":%q,"uid":%q},"type":"Opaque"}`, name, namespace, rand.Text())
	})
}

func (c *Cluster) rotateKeyWithout(t T, position int) (heal func()) {
	c.rewriteSecrets(t, func(k *keyring) {
		Must(t, Expect(len(k.secrets) > 0, "no Secret would get the new key: call EncryptedSecret first"))
		Must(t, Expect(1<<position < len(k.keys), "a server that joined later has every key"))
		k.lacking |= 1 << position
	})
	return func() { c.rewriteSecrets(t, func(k *keyring) { k.lacking &^= 1 << position }) }
}

// rewriteSecrets changes the keyring, and stores its Secrets as an apiserver with the newest key would.
func (c *Cluster) rewriteSecrets(t T, change func(*keyring)) {
	k := c.keys
	k.mu.Lock()
	defer k.mu.Unlock()
	change(k)
	// A cleanup calls this after the test's context has ended.
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	for path, secret := range k.secrets {
		stored := aesGCM(t, k.keys[k.lacking]).Seal(fmt.Appendf(nil, "k8s:enc:aesgcm:v1:key%d:", k.lacking), nil, secret, []byte(path))
		Value(c.Etcd.Members[0].Client.Put(ctx, path, string(stored)))(t)
	}
}
