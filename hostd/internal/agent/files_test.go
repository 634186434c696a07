package agent_test

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/hostd/internal/agentapi"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/testkit/ensure"
)

func TestStatSpeaksTheWireFormat(t *testing.T) {
	g := newGuest(t)
	write(t, g.path("f"), "12345")
	ensure.NoError(t, os.Chmod(g.path("f"), 0o640))
	ensure.NoError(t, os.Chtimes(g.path("f"), time.Time{}, time.Unix(1700000000, 0)))
	res := g.open("POST", envd.PathStat, strings.NewReader(`{"path":"f"}`), "Content-Type", "application/json; charset=utf-8")
	equal(t, text(t, res.Body), `{"entry":{"name":"f","path":"`+g.path("f")+`","type":"FILE_TYPE_FILE","size":"5","mode":416,`+
		`"permissions":"-rw-r-----","owner":"me","group":"us","modifiedTime":"2023-11-14T22:13:20Z"}}`+"\n")

	res = g.open("POST", envd.PathStat, strings.NewReader(`{"path":"f/under-a-file"}`), "Content-Type", "application/json")
	equal(t, res.StatusCode, 404)
	contains(t, text(t, res.Body), `"code":"not_found"`)
}

func TestSymlinkIsDescribedByItsTarget(t *testing.T) {
	g := newGuest(t)
	g.output(sh("mkdir -m 750 dir; ln -s dir one; ln -s one two; ln -s nowhere dangling"))
	link, err := g.Stat(g.ctx, "", "two")
	ensure.NoError(t, err)
	equal(t, fmt.Sprintln(link.Type, link.Mode, link.IsSymlink, link.SymlinkTarget), fmt.Sprintln(envd.TypeDirectory, 0o750, true, g.path("dir")))
	link, err = g.Stat(g.ctx, "", "dangling")
	ensure.NoError(t, err)
	equal(t, fmt.Sprintln(link.Type, link.SymlinkTarget), fmt.Sprintln(envd.TypeSymlink, "nowhere"))
}

func TestOnlyTheEmptyPathMeansTheWorkdir(t *testing.T) {
	g := newGuest(t)
	write(t, g.path("work/x"), "")
	g.setDefaults(agentapi.Defaults{User: "me", Workdir: g.path("work")})
	for path, want := range map[string]string{"": g.path("work"), ".": g.home, "~": g.home, "~/work/x": g.path("work/x"), "work/../work/": g.path("work")} {
		entry, err := g.Stat(g.ctx, "", path)
		ensure.NoError(t, err)
		equal(t, entry.Path, want)
	}
	_, err := g.Stat(g.ctx, "stranger", ".")
	wantCode(t, err, envd.Unauthenticated)
	g.refuses(envd.InvalidArgument, envd.PathStat, envd.PathRequest{Path: "a\x00b"})
}

func TestListDirGoesDepthFirstInNameOrder(t *testing.T) {
	g := newGuest(t)
	g.output(sh("mkdir -p a/b empty; touch a/b/c a/z a.txt; ln -s . loop"))
	for depth, want := range map[uint32]string{0: "a a.txt empty loop", 2: "a a/b a/z a.txt empty loop", 99: "a a/b a/b/c a/z a.txt empty loop"} {
		var got []string
		for _, entry := range call[envd.ListDirResponse](g, envd.PathListDir, envd.ListDirRequest{Path: ".", Depth: depth}).Entries {
			got = append(got, strings.TrimPrefix(entry.Path, g.home+"/"))
		}
		equal(t, strings.Join(got, " "), want)
	}
	equal(t, call[envd.ListDirResponse](g, envd.PathListDir, envd.ListDirRequest{Path: "empty"}).Entries != nil, true)
	g.refuses(envd.InvalidArgument, envd.PathListDir, envd.ListDirRequest{Path: "a.txt"})
	g.refuses(envd.NotFound, envd.PathListDir, envd.ListDirRequest{Path: "missing"})
}

func TestMakeDirMoveAndRemove(t *testing.T) {
	g := newGuest(t)
	equal(t, call[envd.EntryResponse](g, envd.PathMakeDir, envd.PathRequest{Path: "a/b"}).Entry.Type, envd.TypeDirectory)
	g.refuses(envd.AlreadyExists, envd.PathMakeDir, envd.PathRequest{Path: "a/b"})
	write(t, g.path("a/b/f"), "kept")
	g.refuses(envd.InvalidArgument, envd.PathMakeDir, envd.PathRequest{Path: "a/b/f"})

	equal(t, call[envd.EntryResponse](g, envd.PathMove, envd.MoveRequest{Source: "a", Destination: "new/parent/a"}).Entry.Path, g.path("new/parent/a"))
	g.refuses(envd.NotFound, envd.PathMove, envd.MoveRequest{Source: "a", Destination: "unmade/a"})
	g.refuses(envd.NotFound, envd.PathStat, envd.PathRequest{Path: "unmade"})
	g.refuses(envd.InvalidArgument, envd.PathRemove, envd.PathRequest{})
	equal(t, read(t, g.path("new/parent/a/b/f")), "kept")

	for range 2 {
		call[envd.Empty](g, envd.PathRemove, envd.PathRequest{Path: "new"})
	}
	g.refuses(envd.NotFound, envd.PathStat, envd.PathRequest{Path: "new"})
}

func (g *guest) events(w envd.Watcher) string {
	g.t.Helper()
	var got []string
	for _, event := range call[envd.WatcherEvents](g, envd.PathGetWatcherEvents, w).Events {
		got = append(got, strings.TrimPrefix(string(event.Type), "EVENT_TYPE_")+" "+event.Name)
	}
	return strings.Join(got, ", ")
}

func TestWatcherReportsEveryEarlierChangeOnce(t *testing.T) {
	g := newGuest(t)
	write(t, g.path("sub/old"), "")
	w := call[envd.Watcher](g, envd.PathCreateWatcher, envd.WatchRequest{Path: "."})
	g.output(sh("echo x > f; chmod 600 f; mv f g; rm g; echo x > sub/unseen"))
	equal(t, g.events(w), "CREATE f, WRITE f, CHMOD f, RENAME f, CREATE g, REMOVE g")
	equal(t, g.events(w), "")
	call[envd.Empty](g, envd.PathRemoveWatcher, w)
	g.refuses(envd.NotFound, envd.PathGetWatcherEvents, w)
	g.refuses(envd.NotFound, envd.PathCreateWatcher, envd.WatchRequest{Path: "missing"})
	g.refuses(envd.InvalidArgument, envd.PathCreateWatcher, envd.WatchRequest{Path: "sub/old"})
}

func TestRecursiveWatcherFollowsNewAndMovedDirectories(t *testing.T) {
	g := newGuest(t)
	ensure.NoError(t, os.Mkdir(g.path("root"), 0o755))
	w := call[envd.Watcher](g, envd.PathCreateWatcher, envd.WatchRequest{Path: "root", Recursive: true})
	write(t, g.path("root/a/b/f"), "x")
	got := g.events(w)
	for _, want := range []string{"CREATE a,", "CREATE a/b,", "CREATE a/b/f", "WRITE a/b/f"} {
		contains(t, got, want)
	}
	g.output(sh("mv root/a root/c"))
	equal(t, g.events(w), "RENAME a, CREATE c")
	g.output(sh("rm root/c/b/f; mv root/c outside; touch outside/b/unseen"))
	equal(t, g.events(w), "REMOVE c/b/f, RENAME c")
}

func TestWatchStreamStartsOnceArmed(t *testing.T) {
	g := newGuest(t)
	next := g.stream(envd.PathWatchDir, []any{envd.WatchRequest{Path: ".", IncludeEntry: true}})
	equal(t, next(), `{"start":{}}`)
	ensure.NoError(t, os.Mkdir(g.path("d"), 0o755))
	contains(t, next(), `{"filesystem":{"name":"d","type":"EVENT_TYPE_CREATE","entry":{"name":"d","path":"`+g.path("d"))
	ensure.NoError(t, os.Remove(g.path("d")))
	equal(t, next(), `{"filesystem":{"name":"d","type":"EVENT_TYPE_REMOVE"}}`)
}
