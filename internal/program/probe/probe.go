// Package probe answers /livez and /readyz as kube-apiserver does.
package probe

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
)

// Check is one condition of readiness.
type Check struct {
	Name string
	OK   func() bool
}

// Routes serves /readyz from the checks. /livez and /healthz cover only the
// process, so that an outage of the cluster never restarts it.
func Routes(ready ...Check) *http.ServeMux {
	ping := Check{"ping", func() bool { return true }}
	mux := http.NewServeMux()
	mux.Handle("GET /livez", handler("livez", ping))
	mux.Handle("GET /healthz", handler("healthz", ping))
	mux.Handle("GET /readyz", handler("readyz", append([]Check{ping}, ready...)...))
	return mux
}

func handler(name string, checks ...Check) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var report strings.Builder
		passed := true
		for _, c := range checks {
			switch {
			case slices.Contains(r.URL.Query()["exclude"], c.Name):
				fmt.Fprintf(&report, "[+]%s excluded: ok\n", c.Name)
			case c.OK():
				fmt.Fprintf(&report, "[+]%s ok\n", c.Name)
			default:
				passed = false
				fmt.Fprintf(&report, "[-]%s failed\n", c.Name)
			}
		}
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
		switch {
		case !passed:
			http.Error(w, report.String()+name+" check failed", http.StatusInternalServerError)
		case r.URL.Query().Has("verbose"):
			fmt.Fprintf(w, "%s%s check passed\n", report.String(), name)
		default:
			fmt.Fprint(w, "ok")
		}
	}
}
