package cli_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
)

func TestRegistryLoginSendsAWholeKeyFileAndShowsAWarning(t *testing.T) {
	const keyFile = "{\n  \"private_key\": \"a\\nb\"\n}"
	var sent client.RegistryCredentials
	serve(t, func(w http.ResponseWriter, r *http.Request) {
		_ = json.NewDecoder(r.Body).Decode(&sent)
		fmt.Fprint(w, `{"host":"r.test","warning":"it expires"}`)
	})
	o := warren(t, keyFile+"\n", "registry", "login", "r.test", "-u", "_json_key")
	if sent.Password != keyFile || o.code != 0 || o.stdout != "r.test\n" || !strings.Contains(o.stderr, "it expires") {
		t.Errorf("it sent %q, and gives %+v", sent.Password, o)
	}
}
