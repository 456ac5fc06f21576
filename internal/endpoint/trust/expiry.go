package trust

import "time"

// Expiry returns when the newest client certificate expires, or zero if there is none.
func (c *Credentials) Expiry() time.Time {
	if c == nil {
		return time.Time{}
	}
	c.generation()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.newest.own == nil {
		return time.Time{}
	}
	return c.newest.own.Leaf.NotAfter
}
