package check

import (
	"errors"
	"slices"
	"strings"

	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

type problemCheck struct {
	kind apilbv1.ProblemKind
	name string
	// own is the outcome unless every server has the problem, and shared if so.
	own, shared Outcome
	remedy      string
}

var problemChecks = []problemCheck{
	{
		apilbv1.ProblemKind_PROBLEM_KIND_HANDSHAKE, "the apiservers take new connections", Fail, Fail,
		"renew its certificate, as with kubeadm certs renew apiserver, and check the clocks; if the certificate is good, look at the firewall before it",
	},
	{
		// One that none reaches is the fault of its own pods.
		apilbv1.ProblemKind_PROBLEM_KIND_AGGREGATED_API, "the apiservers reach the aggregated APIs", Fail, Warn,
		"mend the way from the apiserver's machine to the pod network; if no apiserver reaches the API, look at the pods of its Service",
	},
	{
		apilbv1.ProblemKind_PROBLEM_KIND_CREDENTIALS, "the apiservers accept xds-server's credentials", Fail, Fail,
		"give them all the same authentication flags and keys; if all reject the credentials, renew those",
	},
	{
		apilbv1.ProblemKind_PROBLEM_KIND_CHECK, "the apiservers pass their checks of KMS, and those in --checks-file", Fail, Fail,
		"read the apiserver's log, and its KMS plugin's; if all fail one of your checks, see that its path exists and that xds-server may use it",
	},
	{
		apilbv1.ProblemKind_PROBLEM_KIND_REPORTED, "no client reports what one apiserver cannot do", Warn, Warn,
		"read the apiserver's log, and check its way to webhooks, kubelets and etcd, and its encryption keys; apilb drain moves the clients that cannot tell",
	},
	{
		apilbv1.ProblemKind_PROBLEM_KIND_CERTIFICATE_EXPIRING, "no apiserver's certificate is about to expire", Warn, Warn,
		"renew it, as with kubeadm certs renew apiserver",
	},
	{
		apilbv1.ProblemKind_PROBLEM_KIND_ETCD_FULL, "etcd has space", Fail, Fail,
		"free space with etcdctl compact and etcdctl defrag, or raise etcd's --quota-backend-bytes; then run etcdctl alarm disarm",
	},
}

// problems tells what xds-server has found that the servers cannot do.
func (c *Checker) problems(servers []*apilbv1.ServerStatus) {
	before := len(c.results)
	for _, check := range problemChecks {
		c.problemsOf(servers, check, func(kind apilbv1.ProblemKind) bool { return kind == check.kind })
	}
	c.problemsOf(servers, problemCheck{name: "the apiservers have no other problem", own: Warn, shared: Warn, remedy: "upgrade apilb, which is older than xds-server"},
		func(kind apilbv1.ProblemKind) bool {
			return !slices.ContainsFunc(problemChecks, func(check problemCheck) bool { return check.kind == kind })
		})
	// An xds-server that looks for problems also tells of certificates.
	if len(c.results) == before && slices.ContainsFunc(servers, func(s *apilbv1.ServerStatus) bool { return s.GetCertificateExpiry() != nil }) {
		c.expect("xds-server finds no apiserver that half works", nil, Pass, "")
	}
}

func (c *Checker) problemsOf(servers []*apilbv1.ServerStatus, check problemCheck, matches func(apilbv1.ProblemKind) bool) {
	var causes []string
	outcome := check.shared
	for _, s := range servers {
		for _, p := range s.GetProblems() {
			if matches(p.GetKind()) {
				causes = append(causes, c.AddressMap.Apply(s.GetAddress())+" "+p.GetDetail())
				if !p.GetShared() {
					outcome = check.own
				}
			}
		}
	}
	if len(causes) > 0 {
		c.expect(check.name, errors.New(strings.Join(causes, "; ")), outcome, check.remedy)
	}
}

// outForProblem reports whether a problem is all that is held against a server's health.
func outForProblem(s *apilbv1.ServerStatus) bool {
	return slices.ContainsFunc(s.GetProblems(), func(p *apilbv1.Problem) bool { return p.GetDetail() == s.GetReason() })
}
