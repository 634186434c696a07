package bench

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/imageref"
	"github.com/warren-vm/warren/testkit/simhost"
)

// This file fills the cluster, since a million creates and pulls would take an hour. The API makes one
// running sandbox, one paused sandbox and one image. Their records are the models, and have the number 0.
// Copies 1, 2 and so on have their own IDs, tokens and times, and are added to a Raft snapshot from
// which the nodes restart. The hosts really run the copies' VMs, and the store has their captures.

// seeds is what the copies are made from.
type seeds struct {
	// held counts the models and the copies so far, with those that have since been paused or deleted.
	held holdings
	// running, paused and image each have the records that make up one such thing.
	running, paused, image []*model
	// start is the request that started the running model.
	start hostrpc.StartRequest
}

// name is a kind of random string, which follows from a copy's number.
type name struct {
	stream           uint64
	prefix, alphabet string
	length           int
}

const (
	base32Digits = "abcdefghijklmnopqrstuvwxyz234567"
	hexDigits    = "0123456789abcdef"
)

var (
	runningID     = name{1, "i", base32Digits, 19}
	runningToken  = name{2, "", hexDigits, 40}
	runningTask   = name{3, "", base32Digits, 16}
	pausedID      = name{4, "i", base32Digits, 19}
	pausedToken   = name{5, "", hexDigits, 40}
	pausedTask    = name{6, "", base32Digits, 16}
	captureSuffix = name{7, "", base32Digits, 19}
	imageContent  = name{8, "", base32Digits, 32}
	layerKey      = name{9, "", base32Digits, 32}
	layerProof    = name{10, "", base32Digits, 32}
	layerCapture  = name{11, "b", base32Digits, 19}
	diskCapture   = name{12, "b", base32Digits, 19}
	bootedID      = name{13, "b", base32Digits, 19}
)

func (n name) append(to []byte, i int) []byte {
	random := rand.NewPCG(n.stream, uint64(i))
	to = append(to, n.prefix...)
	var bits uint64
	for at := range n.length {
		if bits >>= 5; at%12 == 0 {
			bits = random.Uint64()
		}
		to = append(to, n.alphabet[int(bits&31)&(len(n.alphabet)-1)])
	}
	return to
}

func (n name) of(i int) string { return string(n.append(nil, i)) }

// appendPausedCapture appends the ID of a paused copy's capture, which holds that of the sandbox.
func appendPausedCapture(to []byte, i int) []byte {
	return captureSuffix.append(pausedID.append(append(to, 'c'), i), i)
}

// vm names the run of a running copy. Its epoch is of the model's term, and above any that the term made.
func (s *seeds) vm(i int) hostrpc.VM {
	return hostrpc.VM{Sandbox: runningID.of(i), Epoch: s.epoch(i)}
}

func (s *seeds) epoch(i int) uint64 { return s.start.Epoch + 1<<30 + uint64(i) }

func (f *fleet) hostOf(i int) *simhost.Host { return f.nodes.hosts.all[i%f.Hosts] }

// makeModels has the cluster write the records that are copied.
func (f *fleet) makeModels(ctx context.Context) error {
	api, ref := f.nodes.api, catalogImage(0)
	digest := func(s string) string { return "sha256:" + strings.Repeat(s, 64) }
	f.nodes.hosts.store.Publish(ref.String(), simhost.Published{Image: hostrpc.Image{Digest: digest("0"), Layers: []hostrpc.ImageLayer{
		{Digest: digest("1"), DiffID: digest("2")}, {Digest: digest("3"), DiffID: digest("4")},
	}}})
	var made [3]client.Sandbox
	for i, source := range []string{"base", "base", ref.String()} {
		var err error
		if made[i], err = api.CreateSandbox(ctx, client.CreateSandboxRequest{
			Template: source, TimeoutSeconds: 48 * 3600, Metadata: map[string]string{"task": runningTask.of(0)},
		}); err != nil {
			return err
		}
	}
	if err := errors.Join(f.pause(ctx, &made[1].ID), f.delete(ctx, &made[2].ID)); err != nil {
		return err
	}
	for _, h := range f.nodes.hosts.all {
		for _, guest := range h.Guests() {
			if guest.Sandbox == made[0].ID {
				f.seeds.start = guest.StartRequest
			}
		}
	}
	_, snapshot, err := f.takeSnapshot(ctx)
	if err != nil {
		return err
	}
	records := &storedRecords{lines: snapshot}
	f.seeds.held = holdings{1, 1, 1}
	f.seeds.running = f.sandboxModels(records, made[0].ID, runningID, runningToken, runningTask)
	f.seeds.paused = f.sandboxModels(records, made[1].ID, pausedID, pausedToken, pausedTask)
	f.seeds.image = imageModels(records, imageref.RecordID(defaultTeam, ref))
	return records.err
}

// storedRecords finds records in a snapshot, and keeps the first error.
type storedRecords struct {
	lines []byte
	err   error
}

// storedRecord is a line of a snapshot, with those fields of any table that differ between copies.
type storedRecord struct {
	table string
	line  []byte

	ID, Key, Host, Capture, Content, Layer string
	AccessToken                            string `json:"access_token"`
	CreatedAt                              string `json:"created_at"`
	PausedAt                               string `json:"paused_at"`
	Deadline                               string
	Epoch, Checked, Used                   json.Number
	Proofs                                 []string
	Lineage                                []struct{ Since json.Number }
}

// find returns the table's first record whose field has that value.
func (s *storedRecords) find(table, field, value string) storedRecord {
	for line := range bytes.Lines(s.lines) {
		if tableOf(line) == table && bytes.Contains(line, fmt.Appendf(nil, "%q:%q", field, value)) {
			parsed := backupLine[storedRecord]{Record: storedRecord{table: table, line: line}}
			s.err = errors.Join(s.err, json.Unmarshal(line, &parsed))
			return parsed.Record
		}
	}
	s.err = errors.Join(s.err, fmt.Errorf("the Raft snapshot has no %s whose %s is %q", table, field, value))
	return storedRecord{}
}

// scatter spreads the copies evenly over a span of time, in another order than that of their numbers.
func scatter(i int, span time.Duration) time.Duration {
	return time.Duration(rand.NewPCG(0, uint64(i)).Uint64() % uint64(span))
}

// earlier changes a time to one from two to six hours before it, by the same amount for all times of a copy.
func earlier(stored string) change {
	at, _ := time.Parse(time.RFC3339Nano, stored) // an empty one changes nothing
	return change{stored, func(to []byte, i int) []byte {
		return at.Add(-2*time.Hour-scatter(i, 4*time.Hour)).AppendFormat(to, time.RFC3339Nano)
	}}
}

// recently changes a Unix time to one in the half hour before it, so that no create has to note a new use.
func recently(stored json.Number, unit time.Duration) change {
	at, _ := stored.Int64() // an empty one changes nothing
	return change{string(stored), func(to []byte, i int) []byte {
		return strconv.AppendInt(to, at-int64(scatter(i, 30*time.Minute)/unit), 10)
	}}
}

func (f *fleet) sandboxModels(records *storedRecords, sandbox string, id, token, task name) []*model {
	sb := records.find("sandbox", "id", sandbox)
	epoch := func(to []byte, i int) []byte { return strconv.AppendUint(to, f.seeds.epoch(i), 10) }
	changes := []change{
		{sb.ID, id.append}, {sb.AccessToken, token.append}, {runningTask.of(0), task.append}, {string(sb.Epoch), epoch},
		{sb.Host, func(to []byte, i int) []byte { return append(to, f.hostOf(i).ID()...) }},
		earlier(sb.CreatedAt), earlier(sb.Deadline),
	}
	for _, ancestor := range sb.Lineage {
		changes = append(changes, change{string(ancestor.Since), epoch})
	}
	if sb.PausedAt == "" {
		return newModels(changes, sb)
	}
	changes = append(changes, earlier(sb.PausedAt), change{sb.Capture, appendPausedCapture})
	return newModels(changes, sb, records.find("capture", "id", sb.Capture))
}

// imageModels gives each image its own top layer, disk and booted machine, which are three captures.
func imageModels(records *storedRecords, id string) []*model {
	image := records.find("image", "id", id)
	layer, disk := records.find("image_layer", "key", image.Layer), records.find("capture", "image", image.Content)
	top, booted := records.find("capture", "id", layer.Capture), records.find("capture", "size_of", disk.ID)
	changes := []change{
		{image.ID, func(to []byte, i int) []byte { return append(to, imageref.RecordID(defaultTeam, catalogImage(i))...) }},
		{image.Content, imageContent.append}, {layer.Key, layerKey.append},
		{top.ID, layerCapture.append}, {disk.ID, diskCapture.append}, {booted.ID, bootedID.append},
		recently(image.Checked, time.Millisecond), recently(image.Used, time.Second), recently(booted.Used, time.Second),
		earlier(top.CreatedAt), earlier(disk.CreatedAt), earlier(booted.CreatedAt),
	}
	for _, proof := range layer.Proofs {
		changes = append(changes, change{proof, layerProof.append})
	}
	return newModels(changes, image, layer, top, disk, booted)
}

// seed restarts the nodes with as many more copies as it takes to reach those counts.
func (f *fleet) seed(ctx context.Context, want holdings) error {
	s, nodes, copies := &f.seeds, f.nodes, copySet{}
	copies.add(s.running, s.held.Running, want.Running)
	copies.add(s.paused, s.held.Paused, want.Paused)
	copies.add(s.image, s.held.Images, want.Images)
	for _, c := range copies["capture"] {
		nodes.hosts.store.Copy(c.model.storedID, c.id)
	}
	meta, snapshot, err := f.takeSnapshot(ctx)
	if err != nil {
		return err
	}
	draft := filepath.Join(nodes.dir, "seed")
	size, err := writeSnapshot(draft, meta, snapshot, copies)
	if err != nil {
		return fmt.Errorf("write the Raft snapshot: %w", err)
	}
	f.say("  restarting the nodes from a Raft snapshot of %d MiB", size>>20)
	nodes.notePeakMemory()
	for _, n := range nodes.all {
		n.kill()
	}
	if err := installSnapshot(draft, nodes.all); err != nil {
		return err
	}
	if err := f.seedVMs(s.held.Running, want.Running); err != nil {
		return err
	}
	s.held = want
	began := time.Now()
	if err := f.restartNodes(ctx); err != nil {
		return err
	}
	f.report.add("seeded_snapshot", unitMiB, float64(size)/(1<<20))
	f.report.addTime("seeded_start", time.Since(began))
	return f.awaitTakeover(ctx)
}

// seedVMs starts the VMs of the running copies in that range. It goes host by host, so that each host's lie together in memory.
func (f *fleet) seedVMs(from, to int) error {
	for first := from; first < from+f.Hosts; first++ {
		for i := first; i < to; i += f.Hosts {
			start := f.seeds.start
			start.VM = f.seeds.vm(i)
			if err := f.hostOf(i).Seed(start); err != nil {
				return err
			}
		}
	}
	return nil
}

// restartNodes starts all the nodes again at their cluster addresses. Collection will not keep garbage
// for its usual hour.
func (f *fleet) restartNodes(ctx context.Context) error {
	for _, n := range f.nodes.all {
		// They outlast this step, and end with the run.
		if err := n.spawn(context.WithoutCancel(ctx), "--cluster-listen", n.at.Cluster, "--collect-grace", "1s"); err != nil {
			return err
		}
	}
	for _, n := range f.nodes.all {
		if err := f.nodes.awaitReady(ctx, n); err != nil {
			return err
		}
	}
	return f.findLeader(ctx)
}
