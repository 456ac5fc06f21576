package clientlb_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"k8s.io/client-go/discovery"
	"k8s.io/client-go/rest"

	"github.com/apilb/apilb/clientlb"
)

// The config's own server is down, and the client does not notice. In a real
// cluster, Options.Bootstrap takes the place of the fixed list.
func ExampleNew() {
	down := httptest.NewServer(nil)
	down.Close()
	up := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, `{"gitVersion":"v1.34.3"}`) }))
	defer up.Close()

	lb, err := clientlb.New(context.Background(), &rest.Config{Host: down.URL}, clientlb.Options{Servers: []string{down.URL, up.URL}})
	if err != nil {
		log.Print(err)
		return
	}
	defer lb.Close()

	fmt.Println(discovery.NewDiscoveryClientForConfigOrDie(lb.Config()).ServerVersion())
	// Output: v1.34.3 <nil>
}
