package provider_test

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"regexp"
	"sync"
	"testing"

	"github.com/hashicorp/terraform-plugin-testing/helper/resource"

	"github.com/warren-vm/warren/controlplane/client"
)

func poolWith(lines string) string {
	return "resource \"warren_pool\" \"p\" {\nname = \"p\"\ntemplate_id = \"t\"\n" + lines + "\n}\n"
}

func TestABadNumberIsTheUsersError(t *testing.T) {
	var steps []resource.TestStep
	for config, want := range map[string]string{
		poolWith("warm = 1.5\nmax_sandboxes = 2"):                            "warm is 1.5, and must be a whole number",
		template("memory_mb = 1e30"):                                         "memory_mb is 1e+30, and is out of range",
		"resource \"warren_volume\" \"v\" {\nname = \"v\"\nsize_mb = 0.5\n}": "size_mb is 0.5, and must be a whole number",
	} {
		// The diagnostic must be the only one.
		only := regexp.MustCompile(`^[^│]*?exit status 1\s+Error: Invalid number(?s:.*)` + says(want).String() + `\.\s*$`)
		steps = append(steps, resource.TestStep{Config: config, PlanOnly: true, ExpectError: only})
	}
	run(t, &faultyAPI{}, steps...)
}

func TestAllowOutAloneStopsOnlyAChange(t *testing.T) {
	var mu sync.Mutex
	pool := client.Pool{ID: "p1"}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		if r.Method == http.MethodPost || r.Method == http.MethodPut {
			_ = json.NewDecoder(r.Body).Decode(&pool.Spec)
		}
		_ = json.NewEncoder(w).Encode(pool)
	}))
	t.Cleanup(server.Close)
	const alone = "allow_out = [\"203.0.113.11\"]\n"
	refused := says("only makes exceptions to deny_out")
	runAt(t, server.URL, "e2b_00",
		resource.TestStep{Config: poolWith(alone), PlanOnly: true, ExpectError: refused},
		resource.TestStep{Config: poolWith(alone + `deny_out = ["0.0.0.0/0"]`)},
		resource.TestStep{
			// This is a pool as the first release could store it.
			PreConfig: func() { mu.Lock(); defer mu.Unlock(); pool.Spec.DenyOut = nil },
			Config:    poolWith(alone + "warm = 1"), PlanOnly: true, ExpectError: refused,
		},
		resource.TestStep{Config: poolWith(alone)},
	)
}
