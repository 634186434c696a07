package provider_test

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"regexp"
	"sync"
	"testing"

	"github.com/hashicorp/terraform-plugin-testing/helper/resource"
	"github.com/hashicorp/terraform-plugin-testing/terraform"

	"github.com/warren-vm/warren/controlplane/client"
)

func TestAPoolsHostSelectorIsCheckedSentAndCleared(t *testing.T) {
	var mu sync.Mutex
	var pool client.Pool
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		if r.Method == http.MethodPost || r.Method == http.MethodPut {
			pool = client.Pool{ID: "p1"}
			_ = json.NewDecoder(r.Body).Decode(&pool.Spec)
		}
		_ = json.NewEncoder(w).Encode(pool)
	}))
	t.Cleanup(server.Close)
	step := func(selector string, want map[string]string) resource.TestStep {
		return resource.TestStep{
			Config: fmt.Sprintf("resource \"warren_pool\" \"p\" {\nname = \"p\"\ntemplate_id = \"t1\"\nhost_selector = %s\n}", selector),
			Check: func(*terraform.State) error {
				mu.Lock()
				defer mu.Unlock()
				if !maps.Equal(pool.Spec.HostSelector, want) {
					return fmt.Errorf("the server has the selector %v, want %v", pool.Spec.HostSelector, want)
				}
				return nil
			},
		}
	}
	invalid := step(`{ zone = "a b" }`, nil)
	invalid.ExpectError = regexp.MustCompile(`must be 1 to 63`)
	runAt(t, server.URL, "e2b_00", invalid, step(`{ zone = "a" }`, map[string]string{"zone": "a"}), step("null", nil))
}
