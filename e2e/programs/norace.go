//go:build !race

package programs

// Race reports whether this process has the race detector.
const Race = false
