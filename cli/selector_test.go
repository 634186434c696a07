package cli_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/creack/pty"
	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/cli"
	"github.com/warren-vm/warren/controlplane"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/simhost"
	"github.com/warren-vm/warren/testkit/testsize"
)

func TestAMistakenSelectorMakesNoCall(t *testing.T) {
	serve(t, func(_ http.ResponseWriter, r *http.Request) { t.Errorf("got %s", r.URL) })
	for _, command := range []string{"delete", "snapshot delete"} {
		for args, message := range map[string]string{
			"--yes":                               "is missing",
			"--yes --metadata=":                   "KEY=VALUE",
			"--yes --metadata =7":                 "KEY=VALUE",
			"--yes --metadata job=":               "job= has no value",
			"--metadata --yes":                    "KEY=VALUE",
			"--yes --metadata a=1 --metadata a=2": "both values",
			"--yes --older-than=":                 "a second or more",
			"--yes --older-than 7":                "with its unit",
			"--yes --older-than d":                "a second or more",
			"--yes --older-than 0d":               "a second or more",
			"--yes --older-than -1h":              "a second or more",
			"--yes --older-than 1h s1":            "not both",
			"--yes --older-than 1h --all-teams":   "unknown flag",
		} {
			warren(t, "", strings.Fields(command+" "+args)...).wantFailure(t, 2, message)
		}
	}
	warren(t, "", "delete", "--yes", "--state", "paused").wantFailure(t, 2, "is missing")
	warren(t, "", "delete", "--yes", "--template=").wantFailure(t, 2, "--template is empty")
	warren(t, "", "delete", "").wantFailure(t, 1, "not an ID")
}

// The first release lists everything in answer to a parameter that it does not know.
func TestAServerThatIgnoresTheSelectorSelectsNothing(t *testing.T) {
	serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodGet {
			t.Errorf("got %s %s", r.Method, r.URL)
		}
		fmt.Fprint(w, `{"items":[{"id":"s1"}]}`)
	})
	for _, args := range []string{
		"delete --yes --older-than 7d", "snapshot delete --yes --older-than 7d", "snapshot delete --yes --metadata job=7",
		"ls -q --older-than 1h", "ls --all-teams", "snapshot list --team other",
	} {
		o := warren(t, "", strings.Fields(args)...)
		if o.wantFailure(t, 1, "ignored the selector"); o.stdout != "" {
			t.Errorf("%s printed %q", args, o.stdout)
		}
	}
}

// serveJob lists the sandboxes a, b and c, and one more on each later listing. It returns what was deleted.
func serveJob(t *testing.T, failures map[string]int) (deleted func() string) {
	var mu sync.Mutex
	var removed []string
	ids := []string{"a", "b", "c"}
	serve(t, func(w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		switch id := path.Base(r.URL.Path); {
		case r.Method == http.MethodGet:
			var page client.Page[client.Sandbox]
			for _, id := range ids {
				page.Items = append(page.Items, client.Sandbox{ID: id, Metadata: map[string]string{"job": "7"}})
			}
			ids = append(ids, "later")
			_ = json.NewEncoder(w).Encode(page)
		case failures[id] != 0:
			http.Error(w, fmt.Sprintf(`{"code":%d,"message":"it failed"}`, failures[id]), failures[id])
		default:
			removed = append(removed, id)
		}
	})
	return func() string {
		mu.Lock()
		defer mu.Unlock()
		return strings.Join(slices.Sorted(slices.Values(removed)), " ")
	}
}

func TestABulkDeleteAsksAndDeletesWhatItCounted(t *testing.T) {
	deleted := serveJob(t, nil)
	warren(t, "y\n", "delete", "--metadata", "job=7").wantFailure(t, 1, "would delete 3 sandboxes; give --yes")
	if deleted() != "" {
		t.Errorf("without a terminal it deleted %s", deleted())
	}
	for typed, want := range map[string]string{"": "", "n": "", "yes": "a b c"} {
		deleted := serveJob(t, nil)
		keyboard, terminal, err := pty.Open()
		ensure.NoError(t, err)
		ensure.Value(keyboard.WriteString(typed + "\r"))
		var asked strings.Builder
		code := cli.Run(t.Context(), []string{"delete", "--metadata", "job=7"}, terminal, io.Discard, &asked)
		keyboard.Close()
		terminal.Close()
		if deleted() != want || (code == 0) != (want != "") || !strings.Contains(asked.String(), "Delete 3 sandboxes for good?") {
			t.Errorf("the answer %q deleted %q, with the code %d and the messages %q", typed, deleted(), code, asked.String())
		}
	}
}

func TestABulkDeleteReportsEachFailure(t *testing.T) {
	serveJob(t, map[string]int{"a": http.StatusInternalServerError, "b": http.StatusNotFound})
	o := warren(t, "", "delete", "--metadata", "job=7", "--yes")
	for _, message := range []string{"delete a: it failed", "1 sandbox had already gone", "1 of 3 sandboxes may be left"} {
		o.wantFailure(t, 1, message)
	}
	if o.stdout != "c\n" {
		t.Errorf("it printed %q", o.stdout)
	}
}

func TestTopSortsAndSaysWhatItLeavesOut(t *testing.T) {
	answer(t, http.StatusOK, `{"next_token":"more","items":[
		{"sandbox":{"id":"silent"},"error":"no answer \u001b"},
		{"sandbox":{"id":"small","cpu_count":1,"metadata":{"job":"7"}},"sample":{"cpu_percent":90,"memory_used_bytes":2097152}},
		{"sandbox":{"id":"large","cpu_count":4},"sample":{"cpu_percent":50}}]}`)
	for sort, want := range map[string][]string{"cpu": {"2.00/4", "job=7", `no answer \x1b`}, "memory": {"small", "large", "silent"}} {
		o := warren(t, "", "top", "--sort", sort, "--limit", "3")
		o.wantFailure(t, 0, "the newest 3 of more")
		if !slices.EqualFunc(strings.Split(strings.TrimSpace(o.stdout), "\n")[1:], want, strings.Contains) {
			t.Errorf("by %s it shows:\n%s", sort, o.stdout)
		}
	}
}

// serveCluster points the CLI at a real control plane with two simulated hosts.
func serveCluster(t *testing.T) *client.Client {
	dir := t.TempDir()
	var server errgroup.Group
	ctx, stop := context.WithCancel(context.Background())
	server.Go(func() error {
		return controlplane.Run(ctx, controlplane.Config{DataDir: dir, Listen: "127.0.0.1:0", ClusterListen: "127.0.0.1:0", Logger: slog.New(slog.DiscardHandler)})
	})
	t.Cleanup(func() { stop(); ensure.NoError(t, server.Wait()) })
	var at struct{ API, Cluster string }
	ensure.Eventually(t, "the server writes its addresses", func() bool {
		data, err := os.ReadFile(filepath.Join(dir, "addresses.json"))
		return err == nil && json.Unmarshal(data, &at) == nil
	})
	read := func(name string) string {
		return strings.TrimSpace(string(ensure.Value(os.ReadFile(filepath.Join(dir, name)))))
	}
	store := &simhost.Store{}
	for range 2 {
		cfg := simhost.Config{Dir: t.TempDir(), Server: func() string { return at.Cluster }, Token: read("join.token"), Store: store}
		t.Cleanup(ensure.Value(simhost.Join(ctx, cfg)).Down)
	}
	t.Setenv("WARREN_ENDPOINT", at.API)
	t.Setenv("WARREN_API_KEY", read("admin.key"))
	api := ensure.Value(client.New(client.Config{Endpoint: at.API, APIKey: read("admin.key")}))
	ensure.Eventually(t, "the cluster is healthy", func() bool { return api.Health(ctx) == nil })
	return api
}

func TestOneCommandDeletesAJobsThousandSandboxesAndOneItsSnapshots(t *testing.T) {
	testsize.OnlyFull(t, "it makes 1,100 sandboxes and as many snapshots")
	api := serveCluster(t)
	others := []map[string]string{nil, {"job": "70"}, {"job": "8"}, {"Job": "7"}, {"parent": "7"}}
	var g errgroup.Group
	g.SetLimit(32)
	for i := range 1100 {
		metadata := map[string]string{"job": "7", "n": fmt.Sprint(i)}
		if i%11 == 0 {
			metadata = others[i%len(others)]
		}
		g.Go(func() error {
			sb, err := api.CreateSandbox(t.Context(), client.CreateSandboxRequest{Metadata: metadata, TimeoutSeconds: 3600})
			if err == nil {
				_, err = api.CreateSnapshot(t.Context(), sb.ID, client.CreateSnapshotRequest{})
			}
			if err == nil && i%10 == 0 {
				_, err = api.Pause(t.Context(), sb.ID, client.PauseRequest{})
			}
			return err
		})
	}
	ensure.NoError(t, g.Wait())

	for _, kind := range []struct{ list, remove, plural string }{{"ls", "delete", "sandboxes"}, {"snapshot list", "snapshot delete", "snapshots"}} {
		listOthers := func() (ids []string, all int) {
			var items []struct {
				ID       string
				Metadata map[string]string
			}
			ensure.NoError(t, json.Unmarshal([]byte(warren(t, "", strings.Fields(kind.list+" -o json")...).stdout), &items))
			for _, item := range items {
				if item.Metadata["job"] != "7" {
					ids = append(ids, item.ID)
				}
			}
			return ids, len(items)
		}
		before, _ := listOthers()
		warren(t, "", strings.Fields(kind.remove+" --metadata job=7 --older-than 1h --yes")...).wantFailure(t, 0, "matches")
		o := warren(t, "", strings.Fields(kind.remove+" --metadata job=7 --yes")...)
		o.wantFailure(t, 0, "Deleting 1000 "+kind.plural)
		if after, all := listOthers(); strings.Count(o.stdout, "\n") != 1000 || all != 100 || !slices.Equal(before, after) {
			t.Errorf("%s left %d, of which %d are other jobs'; these had %d", kind.remove, all, len(after), len(before))
		}
	}
}
