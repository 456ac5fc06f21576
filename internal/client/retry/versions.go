package retry

import (
	"time"

	"github.com/apilb/apilb/internal/client/session"
)

// PassOver is for an attempt that has found its server too old, in a session that tolerates that. It reports whether
// the attempt is to be cancelled for the sake of a newer server. The call comes back to the older one if that fails.
func (m *Machine) PassOver(now time.Time, a *Attempt) bool {
	m.now = now
	// A write behind one in doubt may go to no other server.
	if len(m.ahead()) > 0 || !m.hasNewer(a.Server) {
		return false
	}
	a.cut, a.yielded = true, true
	return true
}

// hasNewer reports whether this call can do without an older server. A watch that is only being rebalanced can stay where
// it is, and one that a newer server declines to resume can be listed again there.
func (m *Machine) hasNewer(older session.Server) bool {
	return m.session.HasNewer(m.now, older, func(s session.Server) bool {
		a := m.latestOn(s)
		return m.Goal != Rebalance && a != nil && !a.past && a.Outcome != Running && a.Outcome != Declined && a.Outcome < Denied
	})
}
