package cluster

import (
	"os"
	"strings"
	"sync"
)

// Lines collects a log.
type Lines struct {
	mu    sync.Mutex
	lines []string
}

// Journal returns a log that is shown if the test fails, or if APILB_E2E_VERBOSE is set.
func Journal(t T) *Lines {
	l := &Lines{}
	t.Cleanup(func() {
		if text := l.String(); text != "" && (t.Failed() || os.Getenv("APILB_E2E_VERBOSE") != "") {
			t.Logf("%s", text)
		}
	})
	return l
}

// Add takes a line, as funcr gives it.
func (l *Lines) Add(prefix, args string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lines = append(l.lines, prefix+" "+args)
}

func (l *Lines) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return strings.Join(l.lines, "\n")
}
