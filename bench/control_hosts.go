package bench

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/imageref"
	"github.com/warren-vm/warren/testkit/simhost"
)

const parallelJoins = 16

// simulatedHosts have no VMs, but join, report and answer over mutual TLS as hostd does.
type simulatedHosts struct {
	dir   string
	store *simhost.Store
	all   []*simhost.Host
	// servers are the cluster addresses that the hosts are spread over.
	servers atomic.Pointer[[]string]
}

// joinHosts brings up n hosts at a node's cluster address, and keeps their identities in dir.
func joinHosts(ctx context.Context, n int, dir, server, token string) (*simulatedHosts, error) {
	return (&simulatedHosts{dir: dir, store: &simhost.Store{}}).up(ctx, n, server, token)
}

// clone brings up the same hosts again, with a copy of their store, for a second cluster that is
// restored from a backup of theirs.
func (hosts *simulatedHosts) clone(ctx context.Context) (*simulatedHosts, error) {
	return (&simulatedHosts{dir: hosts.dir, store: hosts.store.Clone()}).up(ctx, len(hosts.all), hosts.serverOf(0), "")
}

// reportTo points the hosts at nodes' cluster addresses, an equal share at each.
func (hosts *simulatedHosts) reportTo(servers ...string) { hosts.servers.Store(&servers) }

func (hosts *simulatedHosts) serverOf(host int) string {
	servers := *hosts.servers.Load()
	return servers[host%len(servers)]
}

// mute stops the hosts' reports, or lets them go on.
func (hosts *simulatedHosts) mute(muted bool) {
	for _, h := range hosts.all {
		h.Mute(muted)
	}
}

func (hosts *simulatedHosts) up(ctx context.Context, n int, server, token string) (*simulatedHosts, error) {
	hosts.reportTo(server)
	var mu sync.Mutex
	g, ctx := errgroup.WithContext(ctx)
	g.SetLimit(parallelJoins)
	began := time.Now()
	for i := range n {
		// This spreads the hosts' reports over their interval.
		time.Sleep(time.Until(began.Add(hostrpc.ReportInterval * time.Duration(i) / time.Duration(n))))
		g.Go(func() error {
			h, err := simhost.Join(ctx, simhost.Config{
				Dir: filepath.Join(hosts.dir, strconv.Itoa(i)), Server: func() string { return hosts.serverOf(i) }, Token: token,
				Store: hosts.store, ReportInterval: hostrpc.ReportInterval,
			})
			if err == nil {
				mu.Lock()
				defer mu.Unlock()
				hosts.all = append(hosts.all, h)
			}
			return err
		})
	}
	if err := g.Wait(); err != nil {
		hosts.close()
		return nil, err
	}
	return hosts, nil
}

// close stops the hosts.
func (hosts *simulatedHosts) close() {
	for _, h := range hosts.all {
		h.Down()
	}
	hosts.all = nil
}

// This file adds images to a backup, since pulling millions would take days. It knows the control
// plane only by that file's format, which is versioned.

const (
	systemTeam  = "warren"
	defaultTeam = "default"
)

// catalogMachine is the size that a create of an image gets by default.
var catalogMachine = map[string]int{"cpus": 2, "memory_mib": 4096, "disk_mib": 8192}

// backupLine is one record of a backup.
type backupLine[Record any] struct {
	Table  string `json:"table"`
	Record Record `json:"record"`
}

func catalogImage(i int) imageref.Ref {
	return imageref.Ref{Registry: "registry.invalid", Repository: "tasks/" + strconv.Itoa(i), Tag: "1"}
}

// addCatalog copies the backup of a cluster that has built its base template and has no images, and
// adds images that the default team has used by name. They share that many contents, each of which
// has a layer, a disk and a booted machine of its own. Those captures appear in the hosts' store.
func (hosts *simulatedHosts) addCatalog(to io.Writer, backup io.Reader, images, contents int) error {
	unpacked, err := gzip.NewReader(backup)
	if err != nil {
		return err
	}
	old, err := io.ReadAll(unpacked)
	if err != nil {
		return err
	}
	model, err := bootedCapture(old)
	if err != nil {
		return err
	}
	packed, _ := gzip.NewWriterLevel(to, gzip.NoCompression) // the level is valid
	w := bufio.NewWriterSize(packed, 256<<10)
	end := bytes.LastIndexByte(old[:len(old)-1], '\n') + 1
	_, _ = w.Write(old[:end]) // Flush returns the first error
	hosts.writeCatalog(json.NewEncoder(w), images, min(contents, images), model)
	_, _ = w.Write(old[end:])
	return errors.Join(w.Flush(), packed.Close())
}

// bootedCapture returns the first record of a capture that has memory.
func bootedCapture(backup []byte) (map[string]any, error) {
	for text := range bytes.Lines(backup) {
		var line backupLine[map[string]any]
		if json.Unmarshal(text, &line) == nil && line.Table == "capture" && line.Record["disk_only"] != true {
			return line.Record, nil
		}
	}
	return nil, errors.New("the backup has no built base template")
}

func (hosts *simulatedHosts) writeCatalog(enc *json.Encoder, images, contents int, model map[string]any) {
	write := func(table string, record any) { _ = enc.Encode(backupLine[any]{table, record}) } // the writer keeps its error
	now := time.Now()
	capture := func(team string, fields map[string]any, i int) string {
		made, id := maps.Clone(model), "b"+imageref.Hash(team, fields["disk_only"] == true, i)[:19]
		made["id"], made["team"] = id, team
		maps.Copy(made, fields)
		hosts.store.Copy(fmt.Sprint(model["id"]), id)
		write("capture", made)
		return id
	}
	content, layer := make([]string, contents), make([]string, contents)
	for i := range contents {
		content[i], layer[i] = imageref.Hash("content", i), imageref.Hash("layer", i)
		write("image_layer", map[string]string{"key": layer[i], "team": systemTeam, "capture": capture(systemTeam, map[string]any{"disk_only": true}, i)})
		disk := capture(defaultTeam, map[string]any{"disk_only": true, "image": content[i]}, i)
		capture(defaultTeam, map[string]any{"size_of": disk, "used": now.Unix(), "machine": catalogMachine}, i)
	}
	ids := make([]string, images)
	for i := range ids {
		ids[i] = imageref.RecordID(defaultTeam, catalogImage(i))
	}
	slices.Sort(ids)
	for i, id := range ids {
		// All were used in the last half hour, so that no create has to note a new use.
		write("image", struct {
			ID      string `json:"id"`
			Team    string `json:"team"`
			Content string `json:"content"`
			Layer   string `json:"layer"`
			Checked int64  `json:"checked"`
			Used    int64  `json:"used"`
		}{id, defaultTeam, content[i%contents], layer[i%contents], now.UnixMilli(), now.Unix() - int64(i%1800)})
	}
}
