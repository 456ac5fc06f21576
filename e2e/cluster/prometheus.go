package cluster

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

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
	p := RunPrometheus(t, rules, fmt.Sprintf("- {job_name: apilb, static_configs: [{targets: ['%s']}]}", strings.Join(targets, "', '")))
	p.AwaitData(t, fmt.Sprint("count(up) == ", len(targets)))
	return p
}

// RunPrometheus is StartPrometheus for a list of scrape configs, in YAML, which may be empty. It waits for no target.
func RunPrometheus(t T, rules, scrapeConfigs string) *Prometheus {
	t.Helper()
	config := fmt.Sprintf("global: {scrape_interval: 500ms, scrape_timeout: 500ms, evaluation_interval: 500ms}\nrule_files: [%q]\nscrape_configs:\n%s\n",
		File(t, "rules.yaml", []byte(rules)), scrapeConfigs)
	p := &Prometheus{address: Address(IP(4))}
	p.Process = Spawn(t, "prometheus", Program(t, programs.Prometheus), "--web.enable-remote-write-receiver",
		"--config.file="+File(t, "prometheus.yaml", []byte(config)), "--storage.tsdb.path="+Dir(t), "--web.listen-address="+p.address)
	p.AwaitData(t, "vector(1)")
	return p
}

// Series is a metric's labels, with its name as __name__, and its values by time.
type Series struct {
	Labels map[string]string
	Values map[time.Time]float64
}

// Query returns the labels of each series that an expression has now.
func (p *Prometheus) Query(t T, expression string) ([]map[string]string, error) {
	results, err := p.ask(t, "query", url.Values{"query": {expression}})
	var series []map[string]string
	for _, r := range results {
		series = append(series, r.Metric)
	}
	return series, err
}

// QueryRange evaluates an expression at each step. Times are in UTC, and whole seconds.
func (p *Prometheus) QueryRange(t T, expression string, start, end time.Time, step time.Duration) []Series {
	t.Helper()
	results, err := p.ask(t, "query_range", url.Values{
		"query": {expression}, "start": {fmt.Sprint(start.Unix())}, "end": {fmt.Sprint(end.Unix())}, "step": {fmt.Sprint(step.Seconds())},
	})
	Must(t, err)
	var all []Series
	for _, r := range results {
		s := Series{r.Metric, map[time.Time]float64{}}
		for _, pair := range r.Values {
			s.Values[time.Unix(Value(pair[0].Int64())(t), 0).UTC()] = Value(pair[1].Float64())(t)
		}
		all = append(all, s)
	}
	return all
}

type queryResult struct {
	Metric map[string]string
	Values [][2]json.Number
}

func (p *Prometheus) ask(t T, path string, query url.Values) ([]queryResult, error) {
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+p.address+"/api/v1/"+path+"?"+query.Encode(), nil)
	Must(t, err)
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	var answer struct {
		Error string
		Data  struct{ Result []queryResult }
	}
	if err := json.NewDecoder(resp.Body).Decode(&answer); err != nil {
		return nil, err
	}
	return answer.Data.Result, Expect(answer.Error == "", "%s", answer.Error)
}

// AwaitData waits until an expression has a series.
func (p *Prometheus) AwaitData(t T, expression string) {
	t.Helper()
	p.Await(t, "has data for "+expression, func() error {
		series, err := p.Query(t, expression)
		return Expect(len(series) > 0, "it has none (%v)", err)
	})
}
