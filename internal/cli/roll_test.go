package cli

import (
	"errors"
	"strings"
	"testing"

	"github.com/apilb/apilb/internal/cli/maintain"
)

func TestMaintenanceRefusesBadFlags(t *testing.T) {
	for _, test := range []struct {
		args []string
		want string
	}{
		{[]string{"roll", "--allow", "keys,batch", "--", "true"}, `--allow: "batch" is not known`},
		{[]string{"roll", "--verify", " ", "--", "true"}, "--verify is empty"},
		{[]string{"roll", "--reason", "two\nlines", "--", "true"}, "--reason must be one line"},
		{[]string{"drain", "a", "--reason", strings.Repeat("é", maxReason+1)}, "at most 200"},
	} {
		if _, err := execute(test.args...); err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("%q: got %v, want %q", test.args, err, test.want)
		}
	}
}

func TestAStoppedRollIsExplainedInPlainText(t *testing.T) {
	worse := &maintain.Worse{Server: "a:1", Regressions: []maintain.Regression{
		{Detail: "fails one", Allow: "problem=check"}, {Detail: "lacks a key", Allow: "keys"}, {Detail: "fails two", Allow: "problem=check"},
	}}
	got := explain(&maintain.Stopped{Err: errors.Join(worse), State: []string{"b:1 is drained by \x1b[2J."}, Left: []string{"a:1", "b:1"}})
	want := `a:1 came back worse than the cluster was before the roll: fails one; lacks a key; fails two
Mend what the command does to it, or if that is intended, add --allow keys,problem=check
"b:1 is drained by \x1b[2J."
To go on from there, run it again with these before the --: a:1 b:1`
	if got.Error() != want {
		t.Errorf("got:\n%v", got)
	}
}
