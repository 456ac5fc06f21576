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
	if len(c.seen) == 0 || c.seen[len(c.seen)-1].own == nil {
		return time.Time{}
	}
	return c.seen[len(c.seen)-1].own.Leaf.NotAfter
}
