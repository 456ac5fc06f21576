package node

import (
	"fmt"
	"os"
	"strings"
	"testing"
)

// findings returns all of the status as text.
func (r *rig) findings() string { return fmt.Sprintf("%+v", must(r.Status(r.t.Context()))) }

func (r *rig) wantText(got string, texts ...string) {
	r.t.Helper()
	for _, text := range texts {
		if !strings.Contains(got, text) {
			r.t.Errorf("want %q in:\n%s", text, got)
		}
	}
}

// unpack puts a release in a folder, from which the next install then runs.
func (r *rig) unpack(dir, release string) {
	for _, name := range programNames {
		r.put(dir+"/"+name, []byte(name+" "+release))
	}
	r.options = Options{APILB: r.path(dir + "/apilb"), Proxy: r.path(dir + "/apilb-proxy"), XDSServer: r.path(dir + "/xds-server")}
}

func TestAPackageComesAndGoesUnderARunningNode(t *testing.T) {
	simulate(t, func(r *rig) {
		r.join(balancer)
		r.unpack("/usr/bin", "1")
		r.want(r.install())
		if entries := must(os.ReadDir(r.path(localBin))); len(entries) > 0 {
			r.t.Errorf("%v would hide the package's next release", entries)
		}
		r.unpack("/usr/bin", "2")
		r.want(r.maintain())
		r.wantRestarts()
		r.wantText(r.findings(), "Part:programs OK:true Warning:true", "/usr/bin/apilb-proxy")
		r.want(r.install())
		r.wantRestarts(maintainUnit, proxyUnit)
		r.wantText(r.findings(), "Part:programs OK:true Warning:false")

		must(0, os.RemoveAll(r.path("/usr/bin")))
		r.want(r.maintain())
		r.wantText(r.text(unitDir+"/"+proxyUnit), "ExecStart="+programDir+"/apilb-proxy ")
		r.wantText(r.text(programDir+"/apilb-proxy"), "apilb-proxy 2")
	})
}

// asEarlierRelease makes an installation look like one of 4076759.
func (r *rig) asEarlierRelease() {
	p := must(r.look())
	for _, name := range programNames {
		must(0, os.Remove(r.path(programDir+"/"+name)))
		delete(p.record.Files, programDir+"/"+name)
	}
	for _, name := range []string{"apilb", "xds-server"} {
		r.want(p.write(localBin+"/"+name, []byte(name+" 0"), 0o755))
	}
	r.put(earlierXDSStateDir+"/state.json.history", []byte("history"))
	r.want(p.save())
}

func TestUpgradeOfANodeWithProgramsInLocalBin(t *testing.T) {
	for from, left := range map[string]string{"/usr/bin": "", localBin: "apilb 2"} {
		t.Run(from, func(t *testing.T) {
			simulate(t, func(r *rig) {
				r.initialize(balancer)
				r.want(r.install())
				r.asEarlierRelease()
				r.unpack(from, "2")
				r.want(r.install())
				r.wantRestarts(maintainUnit, xdsUnit, proxyUnit)
				r.wantText(r.text(xdsStateDir+"/state.json.history"), "history")
				r.wantText(r.findings(), "Part:programs OK:true Warning:false")
				r.want(r.uninstall())
				if got := r.text(localBin + "/apilb"); got != left {
					r.t.Errorf("%s/apilb is %q, want %q", localBin, got, left)
				}
			})
		})
	}
}

func TestAnOlderProgramOfTheUsersIsNamedAndKept(t *testing.T) {
	simulate(t, func(r *rig) {
		r.join(balancer)
		r.put(localBin+"/apilb", []byte("apilb 0"))
		r.unpack("/usr/bin", "2")
		r.wantText(must(r.Install(r.t.Context(), r.options)), "Another release is installed as /usr/local/bin/apilb:")
		r.wantText(r.text(localBin+"/apilb"), "apilb 0")
	})
}

func TestStatusComparesVersions(t *testing.T) {
	simulate(t, func(r *rig) {
		r.join(balancer)
		r.want(r.install())
		r.wantText(r.findings(), "Part:versions OK:true Warning:false")
		r.set(func() { r.versions[first] = "v1.34.9" })
		r.wantText(r.findings(), "Part:versions OK:true Warning:true", first+" (1.34)")
		r.set(func() { r.versions[second] = "v1.34.0" })
		r.want(r.status(), "versions: the kubelet is 1.35, which is newer than every apiserver", second+" (1.34)")
	})
}
