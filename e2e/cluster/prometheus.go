package cluster

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"github.com/apilb/apilb/e2e/programs"
)

// Prometheus is a running Prometheus.
type Prometheus struct {
	*Process
	address string
}

// StartPrometheus scrapes the targets and evaluates the rules twice a second. The targets need not be up.
func StartPrometheus(t T, rules string, targets ...string) *Prometheus {
	t.Helper()
	config := fmt.Sprintf("global: {scrape_interval: 500ms, scrape_timeout: 500ms, evaluation_interval: 500ms}\nrule_files: [%q]\n"+
		"scrape_configs: [{job_name: apilb, static_configs: [{targets: ['%s']}]}]\n", File(t, "rules.yaml", []byte(rules)), strings.Join(targets, "', '"))
	p := &Prometheus{address: Address(IP(4))}
	p.Process = Spawn(t, "prometheus", Program(t, programs.Prometheus),
		"--config.file="+File(t, "prometheus.yaml", []byte(config)), "--storage.tsdb.path="+Dir(t), "--web.listen-address="+p.address)
	p.AwaitData(t, fmt.Sprint("count(up) == ", len(targets)))
	return p
}

// Query returns the labels of each series that an expression has now.
func (p *Prometheus) Query(t T, expression string) ([]map[string]string, error) {
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+p.address+"/api/v1/query?query="+url.QueryEscape(expression), nil)
	Must(t, err)
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	var answer struct {
		Error string
		Data  struct {
			Result []struct{ Metric map[string]string }
		}
	}
	if err := json.NewDecoder(resp.Body).Decode(&answer); err != nil {
		return nil, err
	}
	var series []map[string]string
	for _, r := range answer.Data.Result {
		series = append(series, r.Metric)
	}
	return series, Expect(answer.Error == "", "%s", answer.Error)
}

// AwaitData waits until an expression has a series.
func (p *Prometheus) AwaitData(t T, expression string) {
	t.Helper()
	p.Await(t, "has data for "+expression, func() error {
		series, err := p.Query(t, expression)
		return Expect(len(series) > 0, "it has none (%v)", err)
	})
}
