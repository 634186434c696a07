package cli_test

import (
	"bufio"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/term"

	"github.com/warren-vm/warren/testkit/ensure"
)

// cluster serves those who have the key, and names its one sandbox after it. It leaves the CLI no variables.
func cluster(t *testing.T, key string) string {
	t.Helper()
	server := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if got := r.Header.Get("X-API-Key"); got != key {
			if got != "wrong" {
				t.Errorf("the cluster of %s was sent the key %q", key, got)
			}
			http.Error(w, `{"code":401,"message":"unknown key"}`, http.StatusUnauthorized)
			return
		}
		fmt.Fprintf(w, `{"team":"ml","role":"user","items":[{"id":"of-%s"}]}`, key)
	})
	t.Setenv("WARREN_ENDPOINT", "")
	t.Setenv("WARREN_API_KEY", "")
	return server.URL
}

func newConfig(t *testing.T) string {
	path := filepath.Join(t.TempDir(), "warren", "config.json")
	t.Setenv("WARREN_CONFIG", path)
	return path
}

func (o outcome) wantOutput(t *testing.T, stdout string) {
	t.Helper()
	if o.code != 0 || o.stdout != stdout {
		t.Errorf("got %+v, want %q", o, stdout)
	}
}

func TestContextsAreKeptPrivatelyAndChosenInOrder(t *testing.T) {
	one, two, path := cluster(t, "k1"), cluster(t, "k2"), newConfig(t)
	warren(t, "wrong", "auth", "login", "--endpoint", one).wantFailure(t, 1, "nothing was stored")
	warren(t, "\ufeffk1\r\n", "auth", "login", "one", "--endpoint", one).wantOutput(t, "Using one ("+one+").\n")
	warren(t, "k2", "auth", "login", "two", "--endpoint", two).wantOutput(t, "Using two ("+two+").\n")
	if info, err := os.Stat(path); err != nil || info.Mode() != 0o600 {
		t.Errorf("got %v, %v", info, err)
	}
	if o := warren(t, "", "auth", "list", "-o", "json"); strings.Count(o.stdout, "endpoint") != 2 || strings.Contains(o.stdout, "k1") {
		t.Errorf("got %+v", o)
	}

	warren(t, "", "ls", "-q").wantOutput(t, "of-k2\n")
	warren(t, "", "ls", "-q", "--context", "one").wantOutput(t, "of-k1\n")
	warren(t, "", "ls", "-q", "--endpoint", one).wantFailure(t, 1, "no API key for "+one)
	warren(t, "", "auth", "use", "three").wantFailure(t, 1, "warren auth list")
	warren(t, "", "auth", "use", "one").wantOutput(t, "Using one ("+one+").\n")
	warren(t, "", "auth", "logout").wantOutput(t, "one\n")
	warren(t, "", "ls").wantFailure(t, 1, "warren auth login")

	t.Setenv("WARREN_ENDPOINT", `"`+one+"\"\r")
	t.Setenv("WARREN_API_KEY", "'k1' ")
	warren(t, "", "auth", "use", "two").wantFailure(t, 0, "WARREN_API_KEY is set")
	warren(t, "", "ls", "-q").wantOutput(t, "of-k1\n")
	warren(t, "", "ls", "-q", "--context", "two").wantOutput(t, "of-k2\n")
}

func TestAnEditedConfigWorksOrNamesTheCause(t *testing.T) {
	endpoint, path := cluster(t, "k"), filepath.Join(t.TempDir(), "config.json")
	t.Setenv("WARREN_CONFIG", path)
	clean := fmt.Sprintf("{\n\"version\": 1,\n\"current\": \"c\",\n\"contexts\": {\"c\": {\"endpoint\": %q, \"api_key\": \"k\"}}\n}\n", endpoint)
	for text, cause := range map[string]string{
		"\ufeff" + strings.ReplaceAll(clean, "\n", " \r\n"): "",
		strings.Replace(clean, `"k"`, `"'k' "`, 1):          "",
		strings.Replace(clean, `"c",`, `“c”,`, 1):           "line 3",
		strings.Replace(clean, "api_key", "apikey", 1):      "apikey",
		strings.Replace(clean, ": 1,", ": 2,", 1):           "newer warren",
		strings.Join(strings.Split(clean, ""), "\x00"):      "UTF-16",
	} {
		ensure.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		if cause == "" {
			warren(t, "", "ls", "-q").wantOutput(t, "of-k\n")
			continue
		}
		warren(t, "", "ls", "-q").wantFailure(t, 1, cause)
		warren(t, "k", "auth", "login", "--endpoint", endpoint).wantFailure(t, 1, cause) // and does not overwrite it
	}
	ensure.NoError(t, os.Chmod(path, 0o644))
	warren(t, "", "ls").wantFailure(t, 1, "chmod 600")
}

func TestLoginPromptsWithoutShowingTheKey(t *testing.T) {
	endpoint := cluster(t, "s3cret")
	newConfig(t)
	for _, tc := range []struct {
		keys string
		code int
	}{{"s3c\x03", 130}, {"s3crex\x7ft\r", 0}} {
		cmd, keyboard, tty := onTerminal(t, "auth", "login")
		before, _ := term.GetState(int(tty.Fd()))
		ensure.NoError(t, cmd.Start())
		screen := bufio.NewReader(keyboard)
		expect(t, screen, "Endpoint [http://127.0.0.1:8000]: ")
		fmt.Fprint(keyboard, endpoint+"\r")
		expect(t, screen, "API key: ")
		fmt.Fprint(keyboard, tc.keys)
		if err := cmd.Wait(); cmd.ProcessState.ExitCode() != tc.code {
			t.Fatalf("%q: got %v", tc.keys, err)
		}
		fmt.Fprint(tty, "\x00")
		if shown, err := screen.ReadString(0); err != nil || strings.Contains(shown, "s3c") {
			t.Errorf("the screen shows %q, %v", shown, err)
		}
		if after, _ := term.GetState(int(tty.Fd())); !reflect.DeepEqual(before, after) {
			t.Error("the terminal was not restored")
		}
	}
	warren(t, "", "ls", "-q").wantOutput(t, "of-s3cret\n")
}
