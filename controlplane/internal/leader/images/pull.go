package images

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/warren-vm/warren/controlplane/internal/fleet"
	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/leader/hostwork"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/imageref"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Every layer is converted once per cluster, under a lock.
//
// A manifest can claim any diff ID, and its registry can claim to have any blob. So a pull is given
// a layer that another has converted only if it downloads and verifies the blob itself, or if the
// same blob was once verified from the same registry, and that registry shows it to this login.

const (
	// pullTimeout bounds a whole pull. A registry that stalls is given up on much sooner.
	pullTimeout      = 12 * time.Hour
	progressInterval = 2 * time.Second
)

// Pulled is an image whose disk is in the store.
type Pulled struct {
	// Capture is the disk, with the image's ENV, USER and WORKDIR as its defaults.
	Capture state.Capture
	hostrpc.Image
}

// pull is one resolving and converting of an image.
type pull struct {
	*Owner
	team     string
	ref      imageref.Ref
	source   hostrpc.ImageSource
	progress func(line string)

	host        fleet.Status
	releaseHost func()
	image       hostrpc.Image
	checked     time.Time
	// keys has the empty disk's key, and then one for each layer.
	keys []string
}

// Pull asks the registry what a reference means now, and converts what the cluster lacks. The
// result's capture lives at least until release. Without a login it uses the team's, if there is
// one. The reference "scratch" is the empty file system. progress may be nil.
func (o *Owner) Pull(ctx context.Context, team, ref string, login *hostrpc.RegistryLogin, progress func(line string),
) (img Pulled, release func(), err error) {
	p, err := o.newPull(team, ref, login, progress)
	if err != nil {
		return img, nil, err
	}
	defer p.close()
	if err := p.resolve(ctx); err != nil {
		return img, nil, err
	}
	// The record under the digest holds the disk even if the tag moves meanwhile.
	held := imageref.RecordID(team, p.ref.At(p.image.Digest))
	release = o.pin(held)
	if img.Capture, err = p.convert(ctx, held, imageref.RecordID(team, p.ref)); err != nil {
		release()
		return img, nil, err
	}
	img.Image = p.image
	return img, release, nil
}

func (o *Owner) newPull(team, ref string, login *hostrpc.RegistryLogin, progress func(string)) (*pull, error) {
	parsed, err := imageref.Parse(ref)
	if err != nil {
		return nil, rpc.Errorf(rpc.Invalid, "%v", err)
	}
	if login == nil {
		stored, _ := o.term.View().Images().Login(team, parsed.Registry)
		login = new(hostrpc.RegistryLogin)
		if *login, err = o.term.Keys.OpenLogin(stored); err != nil {
			return nil, err
		}
	}
	if progress == nil {
		progress = func(string) {}
	}
	p := &pull{Owner: o, team: team, ref: parsed, source: hostrpc.ImageSource{Ref: parsed.String(), Login: *login, Team: team}, progress: progress}
	if ref == hostrpc.Scratch {
		p.source = hostrpc.ImageSource{Ref: ref}
	}
	return p, nil
}

// close ends the pull's share in its host's work.
func (p *pull) close() {
	if p.releaseHost != nil {
		p.releaseHost()
	}
}

func (p *pull) resolve(ctx context.Context) (err error) {
	p.progress("resolving " + p.source.Ref)
	waiting, cancel := context.WithTimeout(ctx, hostwork.HostTimeout)
	defer cancel()
	if p.host, p.releaseHost, err = p.takeHost(waiting); err != nil {
		return rpc.Errorf(rpc.Unavailable, "image %s: no host is ready to pull it", p.source.Ref)
	}
	p.checked = term.Now()
	req := hostrpc.ResolveRequest{ImageSource: p.source, Manifests: p.manifests.get(p.source.Ref)}
	if p.image, err = fleet.Repeat(ctx, p.term.Fleet, p.host.ID, hostrpc.ResolveImage, req); err != nil {
		return p.explain("", err)
	}
	p.manifests.put(p.source.Ref, p.image.Manifests)
	p.keys = []string{imageref.Hash("empty", p.image.Converter)}
	for i, layer := range p.image.Layers {
		p.keys = append(p.keys, imageref.Hash(p.keys[i], layer.DiffID))
	}
	return nil
}

// explain words a host's error for the user. A refused login is the caller's mistake, and must not
// look like a wrong API key.
func (p *pull) explain(step string, err error) error {
	code := rpc.Unavailable // if the call broke
	if errors.As(err, &code); code == rpc.Denied {
		code = rpc.Invalid
	}
	return rpc.Errorf(code, "image %s: %s%v", p.source.Ref, step, err)
}

// convert makes the image's disk, and records the image under the given IDs.
func (p *pull) convert(ctx context.Context, records ...string) (disk state.Capture, err error) {
	ctx, cancel := context.WithTimeout(ctx, pullTimeout)
	defer cancel()
	unpin := p.pin(p.keys...)
	unused := slices.Clone(p.keys)
	for _, id := range records {
		if old, ok := p.term.View().Images().Get(id); ok {
			unused = append(unused, old.Layer)
		}
	}
	defer func() {
		// After an outage the next try goes on from the layers that are there.
		if unpin(); !errors.Is(err, rpc.Unavailable) {
			p.evictLayers(unused)
		}
	}()
	for i := range p.keys {
		if err := p.ensureLayer(ctx, i); err != nil {
			return disk, err
		}
	}
	return p.record(ctx, records)
}

// ensureLayer returns once the pull may use the layer with the key at i.
func (p *pull) ensureLayer(ctx context.Context, i int) error {
	put, step := state.PutImageLayer{Key: p.keys[i]}, ""
	req := hostrpc.ConvertRequest{Converter: p.image.Converter}
	if i > 0 {
		parent, _ := p.term.View().Images().Layer(p.keys[i-1])
		req.Parent, req.LayerSource = parent.Capture, hostrpc.LayerSource{ImageSource: p.source, Layer: p.image.Layers[i-1]}
		put.Parent, put.Proof = parent.Key, imageref.Hash(p.ref.Registry, req.Layer.Digest)
		step = fmt.Sprintf("layer %d of %d: ", i, len(p.image.Layers))
	}
	say := func(what string) {
		if i > 0 {
			p.progress(step + what)
		}
	}
	look := func() (converted, proven bool) {
		layer, converted := p.term.View().Images().Layer(put.Key)
		return converted, converted && (i == 0 || slices.Contains(layer.Proofs, put.Proof))
	}
	if _, proven := look(); proven {
		say("already converted")
		return nil
	}
	say("waiting for " + humanize.IBytes(uint64(req.Layer.Bytes)))
	// Each registry has its own lock, so that a slow one cannot hold up the users of another.
	unlock, err := p.locks.Lock(ctx, p.term, "layer "+put.Key+" "+put.Proof)
	if err != nil {
		return err
	}
	defer unlock()
	switch converted, proven := look(); {
	case proven:
	case converted:
		if _, err := fleet.Repeat(ctx, p.term.Fleet, p.host.ID, hostrpc.VerifyLayer, req.LayerSource); err != nil {
			return p.explain(step, err)
		}
		err = p.term.Log.Apply(put)
	default:
		// A try that hostd did not survive may have used its capture's ID, so each has its own. The
		// next waits for a report, since a process that is dying still accepts connections.
		for try := 1; put.Capture.ID == ""; try++ {
			var done func()
			req.Capture, done = p.newCapture()
			defer done()
			stop := p.watch(ctx, req, say)
			result, failed := fleet.Call(ctx, p.term.Fleet, p.host.ID, hostrpc.ConvertLayer, req)
			if stop(); failed == nil {
				put.Capture = p.diskCapture(req.Capture, state.SystemTeam, result)
			} else if !fleet.Broken(failed) || try == fleet.MaxTries || !p.term.Fleet.AwaitReport(ctx, p.host.ID, time.Now()) {
				return p.explain(step, failed)
			}
		}
		err = p.term.Log.Apply(put)
	}
	if err == nil {
		say("converted")
	}
	return err
}

// newCapture returns an ID that the host is not told to forget before done.
func (p *pull) newCapture() (id string, done func()) {
	id = ids.New(ids.Built)
	return id, p.work.Expect(p.host.ID, id)
}

func (p *pull) diskCapture(id, team string, made hostrpc.ConvertResult) state.Capture {
	return state.Capture{
		ID: id, Team: team, Class: hostrpc.Class{Arch: p.host.Class.Arch}, Machine: hostrpc.Machine{DiskMiB: made.DiskMiB}, DiskOnly: true, CreatedAt: term.Now(),
	}
}

// watch reports a conversion's progress until stop returns.
func (p *pull) watch(ctx context.Context, req hostrpc.ConvertRequest, say func(string)) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var wg sync.WaitGroup
	wg.Go(func() {
		for last := ""; ; {
			if !await.Sleep(ctx, progressInterval) {
				return
			}
			s, err := fleet.Call(ctx, p.term.Fleet, p.host.ID, hostrpc.InspectConversion, hostrpc.CaptureRef{Capture: req.Capture})
			doing, done := "downloading", s.Downloaded
			if s.Unpacked > 0 {
				doing, done = "unpacking", s.Unpacked
			}
			// In steps, so that a large layer does not flood a build's log.
			line := fmt.Sprintf("%s %s, %d%%", doing, humanize.IBytes(uint64(req.Layer.Bytes)), 20*done/max(1, req.Layer.Bytes)*5)
			if err == nil && line != last {
				say(line)
				last = line
			}
		}
	})
	return func() { cancel(); wg.Wait() }
}

// record gives the top layer the image's settings, unless the team has that disk already.
func (p *pull) record(ctx context.Context, records []string) (state.Capture, error) {
	top, _ := p.term.View().Images().Layer(p.keys[len(p.keys)-1])
	config := p.image.Config
	content := p.linkedContent(imageref.Hash(p.team, p.host.Class.Arch, top.Key, config.Env, config.User, config.Workdir, config.Entrypoint, config.Cmd))
	unlock, err := p.locks.Lock(ctx, p.term, "image disk "+content)
	if err != nil {
		return state.Capture{}, err
	}
	defer unlock()
	var put state.PutImage
	for _, id := range records {
		put.Images = append(put.Images, state.Image{ID: id, Team: p.team, Content: content, Layer: top.Key, Checked: p.checked.UnixMilli(), Used: term.Now().Unix()})
	}
	disk, _ := p.term.View().Images().Captures(content)
	if disk.ID == "" {
		id, done := p.newCapture()
		defer done()
		result, err := p.makeDisk(ctx, id, top.Capture)
		if err != nil {
			return disk, p.explain("", err)
		}
		disk = p.diskCapture(id, p.team, result)
		disk.Image, disk.Links = content, p.links()
		put.Disk = disk
		p.term.Fleet.Remember(p.host.ID, id)
	}
	return disk, p.term.Log.Apply(put)
}
