package e2e

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/apilb/apilb/e2e/cluster"
)

const scrapeEvery = 15 * time.Second

// scrape is what Prometheus finds at one moment: values by a series' name and labels, as in "up job=a".
type scrape map[string]float64

// healthyScrape has two replicas, three apiservers and a proxy.
func healthyScrape() scrape {
	s := scrape{}
	s.replicas("apilb_xds_clients", 1)
	s.replicas("process_start_time_seconds", 1)
	for _, server := range []string{"a", "b", "c"} {
		s.health(server, 1, 0)
		s.server("apilb_server_draining", server, 0)
		s.proxy("apilb_client_server_healthy server="+server, 1)
	}
	s.proxy("up", 1)
	s.proxy("apilb_client_xds_connected", 1)
	s.proxy("apilb_proxy_connections_refused_total", 0)
	s.proxy("apilb_client_outcomes_unknown_total", 0)
	return s
}

func (s scrape) replicas(series string, value float64) {
	s[series+" job=xds instance=x1"], s[series+" job=xds instance=x2"] = value, value
}

func (s scrape) proxy(series string, value float64) {
	s[series+" job=apilb-proxy instance=node"] = value
}

func (s scrape) server(series, server string, value float64) {
	s.replicas(series+" xds_cluster=kube-apiserver server="+server, value)
}

func (s scrape) health(server string, healthy float64, since time.Duration) {
	s.server("apilb_server_healthy", server, healthy)
	s.server("apilb_server_health_changed_timestamp_seconds", server, 1e9+since.Seconds())
}

// falls takes a server down for a time at each start.
func (s scrape) falls(now time.Duration, server string, lasting time.Duration, starts ...time.Duration) {
	for _, start := range starts {
		if now >= start+lasting {
			s.health(server, 1, start+lasting)
		} else if now >= start {
			s.health(server, 0, start)
		}
	}
}

// story is a stretch of time, and the alerts that it must raise.
type story struct {
	name  string
	lasts time.Duration
	// tell changes a healthy scrape into that of a moment.
	tell func(s scrape, now time.Duration)
	// want has each alert, with its server and kind, and the time by which it must fire. No other may.
	want map[string]time.Duration
}

func stories() []story {
	const second, minute, hour = time.Second, time.Minute, time.Hour
	// The worst moment for a fault is just after a scrape.
	const fault = minute + second
	type alerts = map[string]time.Duration
	return []story{
		{"an outage", 4 * minute, func(s scrape, now time.Duration) {
			for _, server := range []string{"a", "b", "c"} {
				s.falls(now, server, hour, fault)
				s.proxy("apilb_client_server_healthy server="+server, s["apilb_server_healthy xds_cluster=kube-apiserver server=a job=xds instance=x1"])
			}
		}, alerts{"ApilbOutage": fault + 45*second}},
		{"a stall of all for ten seconds", 4 * minute, func(s scrape, now time.Duration) {
			for _, server := range []string{"a", "b", "c"} {
				s.falls(now, server, 10*second, minute)
			}
		}, nil},
		{"one replica is cut off", 4 * minute, func(s scrape, _ time.Duration) {
			for _, server := range []string{"a", "b", "c"} {
				s["apilb_server_healthy xds_cluster=kube-apiserver server="+server+" job=xds instance=x1"] = 0
			}
		}, nil},
		{"one server is left for 33 s", 4 * minute, func(s scrape, now time.Duration) {
			s.falls(now, "a", minute, fault)
			s.falls(now, "b", minute, fault+27*second)
		}, alerts{"ApilbMostServersDown": fault + 72*second}},
		{"two falls", 10 * minute, func(s scrape, now time.Duration) { s.falls(now, "a", minute, fault, 5*minute) }, nil},
		{
			"a third fall", 10 * minute, func(s scrape, now time.Duration) { s.falls(now, "a", 2*minute, fault, 4*minute, 6*minute+fault) },
			alerts{"ApilbServerFlapping a": 6*minute + fault + 30*second},
		},
		{
			"three falls that no scrape sees", 5 * minute, func(s scrape, now time.Duration) { s.falls(now, "a", 3*second, fault, fault+minute, fault+2*minute) },
			alerts{"ApilbServerFlapping a": fault + 2*minute + 30*second},
		},
		{"xds-server keeps restarting", 10 * minute, func(s scrape, now time.Duration) {
			s.replicas("process_start_time_seconds", now.Truncate(minute).Seconds())
			s.health("a", 1, now.Truncate(minute))
		}, nil},
		{"three rolls", 14 * minute, func(s scrape, now time.Duration) {
			for i, server := range []string{"a", "b", "c"} {
				turn := time.Duration(i+1) * minute
				s.falls(now, server, 30*second, turn, turn+4*minute, turn+8*minute)
				if (now % (4 * minute)).Truncate(minute) == turn {
					s.server("apilb_server_draining", server, 1)
				}
			}
		}, nil},
		{"servers half work", 3 * minute, func(s scrape, _ time.Duration) {
			for _, kind := range []string{"handshake", "aggregated_api", "credentials"} {
				s.server("apilb_server_problem kind="+kind, "a", 1)
			}
			s.server("apilb_server_problem kind=check", "b", 1)
			s["apilb_server_problem kind=reported xds_cluster=kube-apiserver server=b job=xds instance=x2"] = 1
			s.server("apilb_server_problem kind=handshake", "b", 0)
			s.server("apilb_server_problem kind=check", "c", 1)
			s.server("apilb_server_draining", "c", 1)
		}, alerts{
			"ApilbServerHalfWorking a handshake": minute, "ApilbServerHalfWorking a aggregated_api": minute, "ApilbServerHalfWorking a credentials": minute,
			"ApilbServerHalfWorking b check": minute, "ApilbServerHalfWorking b reported": minute,
		}},
		{"etcd is full", 3 * minute, func(s scrape, _ time.Duration) {
			s.server("apilb_server_problem kind=etcd_full", "a", 1)
			s.server("apilb_server_problem kind=etcd_full", "b", 1)
		}, alerts{"ApilbEtcdFull": 0}},
		{"certificates expire", 11 * minute, func(s scrape, _ time.Duration) {
			s.server("apilb_server_certificate_expiry_timestamp_seconds", "a", 1)
			// The stories begin a week ago, so this one has a few days left.
			s.server("apilb_server_certificate_expiry_timestamp_seconds", "b", float64(time.Now().AddDate(0, 0, -4).Unix()))
			s.server("apilb_server_problem kind=certificate_expiring", "c", 1)
		}, alerts{"ApilbServerCertificateExpiring a": 10 * minute, "ApilbServerCertificateExpiring c": 10 * minute}},
		{"servers differ", 16 * minute, func(s scrape, _ time.Duration) {
			s.server("apilb_server_differs kind=service_account_keys", "a", 1)
			s.server("apilb_server_differs kind=api_groups", "b", 1)
		}, alerts{"ApilbServerDiffers a service_account_keys": 15 * minute, "ApilbServerDiffers b api_groups": 15 * minute}},
		{"an upgrade brings a wrong key", 30 * minute, func(s scrape, _ time.Duration) {
			for _, kind := range []string{"version", "api_groups", "service_account_keys"} {
				s.server("apilb_server_differs kind="+kind, "a", 1)
			}
		}, alerts{"ApilbServerDiffers a service_account_keys": 15 * minute}},
		{"a proxy is down", 6 * minute, func(s scrape, _ time.Duration) {
			maps.DeleteFunc(s, func(series string, _ float64) bool { return strings.Contains(series, "job=apilb-proxy") })
			s.proxy("up", 0)
		}, alerts{"ApilbProxyDown": 5 * minute}},
		{"a proxy is cut off", 11 * minute, func(s scrape, now time.Duration) {
			for _, server := range []string{"a", "b", "c"} {
				s.proxy("apilb_client_server_healthy server="+server, 0)
			}
			s.proxy("apilb_client_xds_connected", 0)
			s.proxy("apilb_proxy_connections_refused_total", now.Seconds())
		}, alerts{"ApilbProxyHasNoServer": minute, "ApilbProxyDisconnected": 10 * minute}},
		{"no xds-server runs", 11 * minute, func(s scrape, _ time.Duration) {
			maps.DeleteFunc(s, func(series string, _ float64) bool { return strings.Contains(series, "job=xds") })
			s.proxy("apilb_client_xds_connected", 0)
		}, alerts{"ApilbControlPlaneDown": 5 * minute}},
		{"a proxy fails its callers once", 20 * minute, func(s scrape, now time.Duration) {
			if now > fault {
				s.proxy("apilb_proxy_connections_refused_total", 5)
				s.proxy("apilb_client_outcomes_unknown_total", 5)
			}
		}, nil},
		{"a proxy keeps failing its callers", 20 * minute, func(s scrape, now time.Duration) {
			s.proxy("apilb_proxy_connections_refused_total", float64(now/minute))
			s.proxy("apilb_client_outcomes_unknown_total", float64(now/minute))
		}, alerts{"ApilbProxyRefusingConnections": 6 * minute, "ApilbProxyOutcomesUnknown": 16 * minute}},
		{"a Go program is no proxy", 20 * minute, func(s scrape, now time.Duration) {
			s["apilb_client_xds_connected job=operator instance=o"] = 0
			s["apilb_client_outcomes_unknown_total job=operator instance=o"] = now.Seconds()
		}, nil},
		{"an upgrade stops half way", 25 * hour, func(s scrape, now time.Duration) {
			odd := map[bool]string{true: "a", false: "c"}[now < 12*hour]
			s.server("apilb_server_differs kind=version", odd, 1)
			s.server("apilb_server_differs kind=api_groups", odd, 1)
		}, alerts{"ApilbUpgradeUnfinished": 24 * hour}},
	}
}

// write stores a story's scrapes an hour at a time, since Prometheus takes no sample that is much older than its newest.
func (s story) write(t *testing.T, prometheus *cluster.Prometheus, start time.Time) {
	var before scrape
	batch := map[string]map[time.Time]float64{}
	for now := time.Duration(0); now <= s.lasts; now += scrapeEvery {
		found := healthyScrape()
		s.tell(found, now)
		values := scrape{}
		for series := range before {
			values[series] = cluster.Stale
		}
		maps.Copy(values, found)
		before = found
		for series, value := range values {
			if batch[series] == nil {
				batch[series] = map[time.Time]float64{}
			}
			batch[series][start.Add(now)] = value
		}
		if now%time.Hour != 0 && now != s.lasts {
			continue
		}
		var all []cluster.Series
		for series, values := range batch {
			labels := map[string]string{}
			for pair := range strings.FieldsSeq("__name__=" + series) {
				name, value, _ := strings.Cut(pair, "=")
				labels[name] = value
			}
			all = append(all, cluster.Series{Labels: labels, Values: values})
		}
		prometheus.Write(t, all)
		clear(batch)
	}
}

type ruleGroup struct {
	Interval metav1.Duration
	Rules    []struct {
		Alert, Expr string
		For         metav1.Duration
	}
}

func ruleGroups(t *testing.T) []ruleGroup {
	var file struct{ Groups []ruleGroup }
	cluster.Must(t, yaml.Unmarshal(read(t, "deploy/monitoring/alerts.yaml"), &file))
	return file.Groups
}

// firstFirings returns when each alert first fires: once its expression has held at every evaluation for the rule's wait.
func firstFirings(t *testing.T, prometheus *cluster.Prometheus, start time.Time, lasts time.Duration) map[string]time.Duration {
	fired := map[string]time.Duration{}
	for _, group := range ruleGroups(t) {
		step := cmp.Or(group.Interval.Duration, time.Minute)
		for _, rule := range group.Rules {
			for _, series := range prometheus.QueryRange(t, rule.Expr, start, start.Add(lasts), step) {
				var since, last time.Time
				for _, at := range slices.SortedFunc(maps.Keys(series.Values), time.Time.Compare) {
					if at.Sub(last) > step {
						since = at
					}
					if last = at; at.Sub(since) >= rule.For.Duration {
						fired[strings.TrimSpace(fmt.Sprintln(rule.Alert, series.Labels["server"], series.Labels["kind"]))] = at.Sub(start)
						break
					}
				}
			}
		}
	}
	return fired
}

// The rules run with the waits that they are shipped with, on series that are written into Prometheus's past.
func TestTheAlertsOfEachStory(t *testing.T) {
	prometheus := cluster.RunPrometheus(t, "groups: []", "")
	start := time.Now().AddDate(0, 0, -7).Truncate(time.Hour)
	for _, s := range stories() {
		s.write(t, prometheus, start)
		fired := firstFirings(t, prometheus, start, s.lasts)
		if !maps.EqualFunc(fired, s.want, func(at, limit time.Duration) bool { return at <= limit }) {
			t.Errorf("%s: got %v, want %v", s.name, fired, s.want)
		}
		// No rule looks back this far.
		start = start.Add(s.lasts + 20*time.Minute)
	}
}

// toldOf reports whether a story raises the alert.
func toldOf(alert string) bool {
	return slices.ContainsFunc(stories(), func(s story) bool {
		return slices.ContainsFunc(slices.Collect(maps.Keys(s.want)), func(want string) bool { return strings.Fields(want)[0] == alert })
	})
}
