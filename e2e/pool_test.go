package e2e

import (
	"errors"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
)

func TestPoolIsClaimedRefilledHiddenAndBounded(t *testing.T) {
	d := harness.Shared(t)
	tpl := servedTemplate(t, d)
	spec := client.PoolSpec{Name: "claims", TemplateID: tpl.ID, Warm: 1, MaxSandboxes: 3}
	pool := d.Pool(t, spec)
	if ids := listed(t, d); len(ids) > 0 {
		t.Errorf("warm sandboxes are listed: %v", ids)
	}
	if status, body := callAPI(t, d, http.MethodGet, "/v2/sandboxes", ""); status != http.StatusOK || strings.TrimSpace(body) != "[]" {
		t.Errorf("E2B's listing: %d %s", status, body)
	}

	// The claim takes a guest that ran before its caller was known, and gives it the caller's settings.
	earlier := guestPackets(d)
	first := d.Create(t, client.CreateSandboxRequest{Template: tpl.Spec.Name, Env: map[string]string{"CALLER": "first"}})
	wantEqual(t, "the pool", first.PoolID, pool.ID)
	wantEqual(t, "the variables", first.Sh(t, "echo $CALLER $FROM_TEMPLATE $E2B_SANDBOX_ID"), "first yes "+first.ID)
	if earlier[vmmOf(t, d, first).PID] == 0 {
		t.Error("the sandbox was restored for the request, though one was warm")
	}
	d.AwaitPool(t, pool.ID, client.PoolStatus{Ready: 1, InUse: 1})

	// More than the pool holds.
	second, third := createServed(t, d), createServed(t, d)
	for _, sb := range []*harness.Sandbox{second, third} {
		wantEqual(t, "the server", serverIdentity(t, sb), serverIdentity(t, first))
		wantEqual(t, "the variables", sb.Sh(t, "echo $CALLER $E2B_SANDBOX_ID"), sb.ID)
	}
	if got, want := listed(t, d), []string{third.ID, second.ID, first.ID}; !slices.Equal(got, want) {
		t.Errorf("listed %v, want %v", got, want)
	}

	impatient, err := client.New(client.Config{Endpoint: d.Endpoint, APIKey: d.APIKey, MaxRetries: -1})
	must(t, err)
	if _, err := impatient.CreateSandbox(harness.Context(t), client.CreateSandboxRequest{Template: tpl.Spec.Name}); !errors.Is(err, client.ErrBusy) {
		t.Errorf("beyond max_sandboxes: got %v, want ErrBusy", err)
	}
	second.Delete(t)
	third.Delete(t)
	d.AwaitPool(t, pool.ID, client.PoolStatus{Ready: 1, InUse: 1})
	createServed(t, d).Delete(t)

	must(t, d.Client.DeletePool(harness.Context(t), pool.ID))
	serverIdentity(t, first) // a claimed sandbox outlives its pool
	awaitRunningVMs(t, d, 1)
}
