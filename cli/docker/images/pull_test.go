package images

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/moby/moby/api/pkg/authconfig"
	"github.com/moby/moby/api/types/registry"

	"github.com/warren-vm/warren/cli/docker/engine"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/ensure"
)

func TestAFailedPullHasTheWordsThatClientsLookFor(t *testing.T) {
	cluster := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var req client.PullRequest
		_ = json.NewDecoder(r.Body).Decode(&req) // a look-up has no body
		failure := client.Error{Code: http.StatusNotFound, Message: "not found"}
		switch login := req.RegistryCredentials; {
		case req.Image != "r.test/private:1":
		case login == nil || login.Password != "hush":
			failure = client.Error{Code: http.StatusBadRequest, Message: "login refused"}
		default:
			_ = json.NewEncoder(w).Encode(client.PullEvent{Progress: "layer 1 of 1: unpacking"})
			_ = json.NewEncoder(w).Encode(client.PullEvent{Error: &client.Error{Code: http.StatusBadRequest, Message: "wrong digest"}})
			return
		}
		w.WriteHeader(failure.Code)
		_ = json.NewEncoder(w).Encode(failure)
	}))
	defer cluster.Close()
	endpoint := engine.NewHandler(NewStore(ensure.Value(client.New(client.Config{Endpoint: cluster.URL, APIKey: "k"})), nil).Routes())

	for _, c := range []struct{ query, password, status, want string }{
		{"fromImage=gone&tag=1", "", "404", "No such image: gone:1"},
		{"fromImage=r.test/private:1", "", "404", "repository does not exist"},
		{"fromImage=r.test/private&tag=1", "hush", "200", `{"errorDetail":{"message":"wrong digest"},"error":"wrong digest"}`},
		{"fromImage=r.test/private", "", "400", "all the tags"},
	} {
		w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/images/create?"+c.query, nil)
		r.Header.Set(registry.AuthHeader, ensure.Value(authconfig.Encode(registry.AuthConfig{Username: "ann", Password: c.password})))
		if endpoint.ServeHTTP(w, r); fmt.Sprint(w.Code) != c.status || !strings.Contains(w.Body.String(), c.want) {
			t.Errorf("%s: got %d %s, want %s with %s", c.query, w.Code, w.Body, c.status, c.want)
		}
	}
}
