package storage

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
	"github.com/warren-vm/warren/testkit/imagetest"
	"github.com/warren-vm/warren/testkit/overlaybdtest"
	"github.com/warren-vm/warren/testkit/testnet"
)

// origin is a private registry with one overlaybd image.
type origin struct {
	imagetest.Memory
	image    hostrpc.LinkedImage
	disk     []byte
	blobs    [][]byte
	password atomic.Value
	down     atomic.Bool
	noRanges atomic.Bool
}

func overlaybdLayer(before, after []byte) []byte {
	file := overlaybdtest.LSMT(int64(len(after)), overlaybdtest.Difference(before, after))
	return overlaybdtest.Wrap(overlaybdtest.ZFile(file, overlaybdtest.LZ4, 4096))
}

func startOrigin(t *testing.T) *origin {
	testnet.Require(t)
	lower := slices.Concat(noise(1, 4*mib), make([]byte, mib), noise(2, 1536), make([]byte, mib-1536))
	copy(lower[1080:], "\x53\xef")
	// The upper layer's changes begin and end inside blocks.
	o := &origin{disk: slices.Clone(lower)}
	copy(o.disk[8192+512:], noise(3, 100*512))
	clear(o.disk[mib+1024 : 2*mib+512])
	copy(o.disk[4*mib+4096+3584:], noise(4, 1024))
	o.password.Store("first-secret")
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if o.noRanges.Load() {
			r.Header.Del("Range")
		}
		switch _, password, _ := r.BasicAuth(); {
		case o.down.Load():
			panic(http.ErrAbortHandler)
		case password != o.password.Load():
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
		default:
			o.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(server.Close)
	o.image = hostrpc.LinkedImage{Ref: server.Listener.Addr().String() + "/data:1", Team: "team"}
	o.blobs = [][]byte{overlaybdLayer(nil, lower), overlaybdLayer(lower, o.disk)}
	for i, blob := range o.blobs {
		o.image.Layers = append(o.image.Layers, hostrpc.ImageLayer{Digest: imagetest.Digest(blob), Bytes: int64(len(blob))})
		o.serve(i, blob)
	}
	return o
}

func (o *origin) serve(layer int, blob []byte) {
	o.Set("data/blobs/"+o.image.Layers[layer].Digest, imagetest.Document{Data: blob})
}

// host starts a server, and answers its calls for logins as hostd does.
func (o *origin) host(t *testing.T, options ...func(*host)) *host {
	h := startHost(t, options...)
	var relay sync.WaitGroup
	t.Cleanup(relay.Wait)
	relay.Go(func() {
		for ctx := t.Context(); ctx.Err() == nil; time.Sleep(time.Millisecond) {
			if ref, err := storageapi.AwaitLoginWanted.Call(ctx, h.client, rpc.Empty{}); err == nil && ref.Team == "team" {
				login := hostrpc.RegistryLogin{Username: "user", Password: o.password.Load().(string)}
				_, _ = storageapi.GiveLogin.Call(context.WithoutCancel(ctx), h.client, storageapi.RegistryAccess{LoginRef: ref, Login: login, Allowed: []string{"127.0.0.1"}})
			}
		}
	})
	return h
}

func (o *origin) link(h *host) *snapshot {
	c := &snapshot{id: newID(), disk: o.disk}
	call(h, storageapi.Link, storageapi.LinkRequest{Capture: c.id, Image: o.image})
	return h.waitDurable(c)
}

func (v *vm) wantDisk(from, to int) {
	v.t.Helper()
	got := make([]byte, to-from)
	ensure.Value(v.open("disk0", os.O_RDONLY).ReadAt(got, int64(from)))
	ensure.NoError(v.t, differ(got, v.now.disk[from:to]))
}

func TestALinkedDiskIsReadOnDemandAndLeavesNoDataOrSecretInTheStore(t *testing.T) {
	t.Parallel()
	o := startOrigin(t)
	h := o.host(t)
	image := o.link(h)
	v := h.restore(image)
	v.wantDisk(3*mib, 3*mib+4096)
	if fetched := h.stats().FetchedBytes; fetched < 4096 || fetched > mib/4 {
		t.Errorf("the link and one read fetched %d bytes", fetched)
	}
	v.write(4096+100, []byte("written"))
	child := &snapshot{id: newID(), disk: v.now.disk}
	call(h, storageapi.BeginCapture, storageapi.BeginCaptureRequest{Slot: v.slot, DiskOnly: true})
	call(h, storageapi.Seal, v.slot)
	ensure.NoError(t, v.commit(child))
	v.remove()
	h.forget(h.waitDurable(child), image)
	h.collect(child)
	h.verify(child)

	other := o.host(t, sharing(h), func(h *host) { h.config.CacheBytes = mib })
	v = other.restore(child)
	v.wantDisk(0, 3*mib)
	o.password.Store("second-secret")
	v.wantDisk(0, len(o.disk))
	other.stop()
	other.start()
	other.restore(child).wantDisk(0, len(o.disk))

	if stored := total(files(h.config.Store)); stored > mib/8 {
		t.Errorf("the store has %d bytes", stored)
	}
	for _, dir := range []string{h.config.Store, h.local(""), other.local("")} {
		for name := range files(dir) {
			if data, _ := os.ReadFile(filepath.Join(dir, name)); bytes.Contains(data, []byte("-secret")) {
				t.Errorf("%s holds the password", name)
			}
		}
	}
	h.wantEmpty()
}

func TestARegistrysFaultIsNeverReadAsData(t *testing.T) {
	t.Parallel()
	for want, spoil := range map[string]func(*origin){
		"fails its checksum":            func(o *origin) { o.blobs[0][len(o.blobs[0])*3/4] ^= 1 },
		"has no blob":                   func(o *origin) { o.serve(1, nil) },
		"serves no ranges":              func(o *origin) { o.noRanges.Store(true) },
		"registry has been unavailable": func(o *origin) { o.down.Store(true) },
		"changed since it was pulled": func(o *origin) {
			other := overlaybdLayer(nil, make([]byte, len(o.disk)))
			o.serve(1, append(other, make([]byte, len(o.blobs[1])-len(other))...))
		},
	} {
		t.Run(want, func(t *testing.T) {
			t.Parallel()
			o := startOrigin(t)
			h := o.host(t, outageLimit(time.Second))
			image := o.link(h)
			h.restartCold()
			spoil(o)
			v := h.restore(image)
			read := make(chan error)
			drive := v.open("disk0", os.O_RDONLY)
			go func() {
				_, err := io.CopyN(io.Discard, drive, int64(len(o.disk)))
				read <- err
			}()
			if fault := h.awaitFault(v.slot); !bytes.Contains([]byte(fault), []byte(want)) || !bytes.Contains([]byte(fault), []byte(o.image.Ref)) {
				t.Errorf("the fault is %q", fault)
			}
			if v.remove(); <-read == nil {
				t.Error("the read succeeded")
			}
		})
	}
}

func TestLinkRefusesWhatItCannotBoot(t *testing.T) {
	t.Parallel()
	o := startOrigin(t)
	h := o.host(t)
	upper := o.image
	upper.Layers = upper.Layers[1:]
	fails(h, storageapi.Link, storageapi.LinkRequest{Capture: newID(), Image: upper}, rpc.Invalid, "no ext4")
	o.serve(0, make([]byte, len(o.blobs[0])))
	fails(h, storageapi.Link, storageapi.LinkRequest{Capture: newID(), Image: o.image}, rpc.Invalid, "layer 1: malformed overlaybd")
	o.serve(0, o.blobs[0][:100000])
	fails(h, storageapi.Link, storageapi.LinkRequest{Capture: newID(), Image: o.image}, rpc.Invalid, "wrong digest")
	if held := h.status().Captures; len(held) > 0 {
		t.Errorf("the server holds %v", held)
	}
}
