package etcdmember

import "testing"

var endpoints = map[string]Endpoint{
	"HTTPS://Etcd-1:2379/": {HostPort: "etcd-1:2379"},
	"http://[::1]:2379":    {HostPort: "[::1]:2379", Plaintext: true},
	"portforward://etcd-cp1.example.com.kube-system.pod:1": {Name: "etcd-cp1.example.com", Namespace: "kube-system", Port: 1},
	"PortForward://etcd.default.Service:2379/":             {Name: "etcd", Namespace: "default", Service: true, Port: 2379},
	"etcd-1":                                    {},
	"portforward://etcd.pod:2379":               {},
	"portforward://etcd.default.pod":            {},
	"portforward://../secrets.default.pod:2379": {},
}

func TestParseEndpoint(t *testing.T) {
	for text, want := range endpoints {
		if got, err := ParseEndpoint(text); got != want || (err != nil) != (want == Endpoint{}) {
			t.Errorf("%q: got %+v, %v", text, got, err)
		}
	}
}

func FuzzParseEndpoint(f *testing.F) {
	for text := range endpoints {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if e, err := ParseEndpoint(text); err == nil && e.Name != "" {
			if again, err := ParseEndpoint(e.String()); again != e || err != nil {
				t.Errorf("%+v came back as %+v, %v", e, again, err)
			}
		}
	})
}
