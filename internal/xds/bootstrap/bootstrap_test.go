package bootstrap

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

const clean = "{\n\t\"xds_servers\": [{\"server_uri\": \"xds:18000\", \"channel_creds\": [{\"type\": \"google_default\"}, {\"type\": \"insecure\"}]}],\n\t\"node\": {\"id\": \"n\"}\n}\n"

func load(t *testing.T, text string) (Config, error) {
	path := filepath.Join(t.TempDir(), "b.json")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return Load(path)
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	for _, text := range []string{
		clean, "\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n"), utf16,
		"# Ours\nXDS_Servers:\n- server_uri: ' DNS:///XDS:18000 '\n  channel_creds: [{type: Insecure}]\nnode: {id: 'n'}\nother: 1\n",
	} {
		if got, err := load(t, text); err != nil || !reflect.DeepEqual(got, Config{NodeID: "n", Servers: []Server{{Address: "xds:18000"}}}) {
			t.Errorf("%q: got %+v, %v", text, got, err)
		}
	}
}

func TestErrorsNameTheFileAndTheField(t *testing.T) {
	for want, text := range map[string]string{
		"xds_servers: at least one":   "",
		"line ":                       "{\n\"xds_servers\": [\n",
		"xds_servers: must be a list": `{"xds_servers": "a:1"}`,
		"xds_servers[0].server_uri":   strings.Replace(clean, ":18000", "", 1),
		`"tls" or "insecure"`:         strings.Replace(clean, "insecure", "magic", 1),
		"no-such.crt":                 strings.Replace(clean, `"insecure"`, `"tls", "config": {"ca_certificate_file": "no-such.crt"}`, 1),
		"a token needs":               strings.Replace(clean, `"channel_creds"`, `"call_creds": [{"type": "jwt_token_file"}], "channel_creds"`, 1),
		"larger than the limit":       clean + strings.Repeat(" ", maxFile),
	} {
		if _, err := load(t, text); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "b.json") {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestSiblingsProveTheSameNameAndKeepPlaintextLocal(t *testing.T) {
	if sibling, allowed := (Server{Address: "xds:1", TLS: true}).Sibling("10.0.0.2:1"); !allowed || sibling.Name() != "xds" {
		t.Errorf("got %+v, %t", sibling, allowed)
	}
	if _, allowed := (Server{Address: "127.0.0.1:1"}).Sibling("10.0.0.2:1"); allowed {
		t.Error("plaintext would leave the machine")
	}
}

func FuzzParse(f *testing.F) {
	f.Add([]byte(clean))
	f.Fuzz(func(t *testing.T, text []byte) {
		// A path in the text would be opened.
		if strings.Contains(strings.ToLower(string(text)), "_file") {
			return
		}
		if config, err := Parse(text, "b.json"); err == nil {
			text, _ = config.Marshal()
			if again, err := Parse(text, "b.json"); err != nil || !reflect.DeepEqual(again.Servers, config.Servers) {
				t.Errorf("%+v came back as %+v, %v", config, again, err)
			}
		}
	})
}
