package etcdmember

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/apilb/apilb/internal/endpoint/address"
)

const (
	// listTimeout is how long one member has to list the others.
	listTimeout = time.Second
	// A survey waits surveyTimeout for its first answer, and surveyGrace more for the rest.
	surveyTimeout = 5 * time.Second
	surveyGrace   = 500 * time.Millisecond
)

// Refresh reads the member list, and returns the voting members that can be reached.
func (c *Cluster) Refresh(ctx context.Context) ([]Member, error) {
	if err := c.refreshing.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer c.refreshing.Release(1)
	// An address may lead to another member by now, if it is a balancer's or has been reused.
	maps.DeleteFunc(c.proved, func(id uint64, e Endpoint) bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		conn := c.conns[e.String()]
		return conn != nil && conn.member.Load() != 0 && conn.member.Load() != id
	})
	var known []string
	for _, m := range c.Members() {
		if m.Address != "" && !m.Learner {
			known = append(known, m.Address)
		}
	}
	list, err := c.list(ctx, known, true)
	unproved := func(m *pb.Member) bool {
		return c.moved[m.ID] || c.forwarded && m.Name != "" && c.proved[m.ID] == Endpoint{}
	}
	if err != nil || slices.ContainsFunc(list, unproved) {
		found, surveyErr := c.survey(ctx, known, list)
		if err != nil && surveyErr != nil {
			return nil, surveyErr
		}
		if err != nil {
			list, err = c.list(ctx, found, true)
		}
		if err != nil && len(known) == 0 {
			// There is no quorum. A list that may be stale still lets a tool look at the members.
			list, err = c.list(ctx, found, false)
		}
		if err != nil {
			return nil, err
		}
	}

	c.noteMoves(list)
	var members, voters []Member
	for _, m := range list {
		member := Member{ID: m.ID, Name: m.Name, Address: c.addressOf(m, list), Advertised: c.advertised(m), ClientURLs: m.ClientURLs, Learner: m.IsLearner}
		members = append(members, member)
		if member.Address != "" && !member.Learner {
			voters = append(voters, member)
		}
	}
	c.setMembers(members)
	return voters, nil
}

// noteMoves has the next refresh look for the members whose client URL has changed. A pod keeps its name.
func (c *Cluster) noteMoves(list []*pb.Member) {
	for _, m := range list {
		changed := func(was Member) bool { return was.ID == m.ID && was.Advertised != c.advertised(m) }
		if !c.forwarded && c.proved[m.ID] != (Endpoint{}) && slices.ContainsFunc(c.Members(), changed) {
			c.moved[m.ID] = true
		}
	}
}

// list asks one address after another, starting with the one that answered last.
func (c *Cluster) list(ctx context.Context, addresses []string, linearizable bool) ([]*pb.Member, error) {
	problem := errors.New("no member is known")
	first := max(slices.Index(addresses, c.answered), 0)
	for _, hostPort := range slices.Concat(addresses[first:], addresses[:first]) {
		ctx, cancel := context.WithTimeout(ctx, listTimeout)
		conn, err := c.Conn(hostPort)
		if err == nil {
			err = conn.Connect(ctx)
		}
		var resp *pb.MemberListResponse
		if err == nil {
			resp, err = pb.NewClusterClient(conn.ClientConn).MemberList(ctx, &pb.MemberListRequest{Linearizable: linearizable})
		}
		cancel()
		if err == nil {
			c.answered = hostPort
			return resp.Members, nil
		}
		problem = fmt.Errorf("listing the members through %s: %w", hostPort, err)
	}
	return nil, problem
}

// survey asks every candidate who it is, and returns the addresses of ours. The
// first survey decides which cluster that is: the one that most candidates
// belong to, or in a tie the first one's.
func (c *Cluster) survey(ctx context.Context, known []string, listed []*pb.Member) ([]string, error) {
	ctx, cancel := context.WithTimeout(ctx, surveyTimeout)
	defer cancel()
	candidates, problems := c.candidates(ctx, known, listed)
	answers, errs := make([]*pb.StatusResponse, len(candidates)), make([]error, len(candidates))
	var asking sync.WaitGroup
	var grace sync.Once
	for i, e := range candidates {
		asking.Go(func() {
			conn, err := c.Conn(e.String())
			errs[i] = err
			if err == nil {
				answers[i], errs[i] = conn.Status(ctx)
			}
			if errs[i] == nil {
				grace.Do(func() { time.AfterFunc(surveyGrace, cancel) })
			}
		})
	}
	asking.Wait()

	votes, id := map[uint64]int{}, c.id.Load()
	for _, answer := range answers {
		if answer != nil && c.id.Load() == 0 {
			theirs := answer.GetHeader().GetClusterId()
			votes[theirs]++
			if votes[theirs] > votes[id] {
				id = theirs
			}
		}
	}
	c.id.Store(id)
	var ours []string
	for i, answer := range answers {
		if answer != nil && answer.GetHeader().GetClusterId() == id {
			c.proved[answer.GetHeader().GetMemberId()] = candidates[i]
			delete(c.moved, answer.GetHeader().GetMemberId())
			ours = append(ours, candidates[i].String())
		}
	}
	if len(ours) == 0 {
		return nil, errors.Join(slices.Concat([]error{errors.New("no etcd member answered")}, problems, errs)...)
	}
	return ours, nil
}

func (c *Cluster) candidates(ctx context.Context, known []string, listed []*pb.Member) (candidates []Endpoint, problems []error) {
	add := func(endpoints []Endpoint, err error) {
		problems = append(problems, err)
		for _, e := range endpoints {
			e.Plaintext = false
			if !slices.Contains(candidates, e) {
				candidates = append(candidates, e)
			}
		}
	}
	for _, seed := range c.seeds {
		add(seed.expand(ctx, c.core))
	}
	if c.config.Pods != nil {
		add(c.config.Pods.list(ctx, c.core))
	}
	for _, m := range listed {
		if c.moved[m.ID] {
			known = append(known, c.advertised(m))
		}
		known = append(known, c.addressOf(m, listed))
	}
	if c.config.Hints != nil {
		known = append(known, c.config.Hints()...)
	}
	for _, text := range known {
		if e, err := ParseEndpoint(text); err == nil {
			add([]Endpoint{e}, nil)
		}
	}
	return candidates, problems
}

// addressOf prefers where the member has answered, since what it advertises may be out of reach.
func (c *Cluster) addressOf(m *pb.Member, all []*pb.Member) string {
	if e, found := c.proved[m.ID]; found {
		return e.String()
	}
	if c.forwarded {
		return c.guessPod(m.Name, all)
	}
	return c.advertised(m)
}

func (c *Cluster) advertised(m *pb.Member) string {
	var best string
	for _, text := range m.ClientURLs {
		// A member that advertises http must not take a TLS client down to plaintext.
		e, err := ParseEndpoint(text)
		if err == nil && e.HostPort != "" && e.Plaintext == c.plaintext && (best == "" || address.IsLoopback(address.HostOf(best))) {
			best = e.HostPort
		}
	}
	return best
}

// guessPod names a member's pod as a known member's is named: kubeadm calls it
// "etcd-" and the member's name, and a StatefulSet uses the name alone.
func (c *Cluster) guessPod(name string, all []*pb.Member) string {
	for _, m := range all {
		e := c.proved[m.ID]
		if prefix, fits := strings.CutSuffix(e.Name, m.Name); fits && name != "" && m.Name != "" {
			e.Name = prefix + name
			return e.String()
		}
	}
	return ""
}
