package bench

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/warren-vm/warren/cli/dev"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/floorrpc"
	"github.com/warren-vm/warren/internal/machine/assetdir"
	"github.com/warren-vm/warren/internal/trace"
	"github.com/warren-vm/warren/testkit/imagetest"
)

const (
	coldName       = "cold"
	coldImageBytes = 2 << 30
	coldCommand    = "python3 -c 'import json, ssl' && echo done"
	// coldDelay is added to each request to the store, to imitate a cloud's latency.
	coldDelay = 20 * time.Millisecond
)

// useS3 gives the cluster a bucket of the benchmark's own, whatever the environment said about AWS.
func (r *run) useS3() (stop func(), err error) {
	r.objects = &objectServer{dir: filepath.Join(r.dataDir, "bucket")}
	if err := os.Mkdir(r.objects.dir, 0o700); err != nil {
		return nil, err
	}
	server := httptest.NewServer(r.objects)
	err = setAWS([]string{
		"AWS_ENDPOINT_URL=" + server.URL, "AWS_ACCESS_KEY_ID=bench", "AWS_SECRET_ACCESS_KEY=bench",
		"AWS_EC2_METADATA_DISABLED=true", "AWS_CONFIG_FILE=" + os.DevNull, "AWS_SHARED_CREDENTIALS_FILE=" + os.DevNull,
	})
	if r.config.Store = "s3://bench/store"; err != nil {
		server.Close()
	}
	return server.Close, err
}

// setAWS replaces all the variables of AWS that the cluster will inherit.
func setAWS(env []string) (err error) {
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(name, "AWS_") {
			err = errors.Join(err, os.Unsetenv(name))
		}
	}
	for _, entry := range env {
		name, value, _ := strings.Cut(entry, "=")
		err = errors.Join(err, os.Setenv(name, value))
	}
	return err
}

// coldBench times first reads on a host whose cache is empty.
type coldBench struct{ *run }

func measureCold(ctx context.Context, r *run) error {
	b := coldBench{r}
	if err := b.pullLargeImage(ctx); err != nil {
		return fmt.Errorf("prepare the image: %w", err)
	}
	drive, err := b.storeDrive(ctx)
	if err != nil {
		return fmt.Errorf("prepare the drive: %w", err)
	}
	near := func(ctx context.Context, keep record) error { return b.timeCold(ctx, keep, "cold", 0) }
	far := func(ctx context.Context, keep record) error {
		if err := b.timeCold(ctx, keep, "cold_delayed", coldDelay); err != nil {
			return err
		}
		// The host has just lost its cache, and no sandbox has this drive.
		rate, err := b.timeSequential(ctx, drive)
		if err == nil && len(r.report.series("cold_delayed").Values) > 0 { // not the warm-up
			r.report.add("sequential", "MiB/s", rate)
		}
		return err
	}
	if err := r.alternate(ctx, "round", near, far); err != nil {
		return err
	}
	r.report.addMedian("fetched_mib", "fetched")
	r.report.addMedian("sequential_mib_per_second", "sequential")
	r.report.addMedian("cold_ms", "cold")
	r.report.addMedian("cold_delayed_ms", "cold_delayed")
	r.report.compare("cold_overhead_ms", medianDifference, "cold", "warm")
	return nil
}

// pullLargeImage makes the run's template of Debian, with incompressible data to fill 2 GiB.
func (b coldBench) pullLargeImage(ctx context.Context) error {
	debian, err := imagetest.TarOfDisk(assetdir.DebianIn(cmp.Or(b.HostFlags["assets-dir"], assetdir.Default)).BaseImage())
	if err != nil {
		return err
	}
	fill := b.size(1<<20, coldImageBytes-len(debian))
	b.say("converting an image of %d MiB", (len(debian)+fill)>>20)
	filler, _ := imagetest.Filler("data", int64(fill))
	var elapsed time.Duration
	b.template, elapsed, err = b.buildImage(ctx, client.TemplateSpec{Name: "cold"}, []imagetest.Layer{imagetest.Plain(debian), filler})
	b.report.addTime("pull", elapsed)
	return err
}

// timeCold times a first sandbox on a host that has lost all its local data, and then a second one.
// The bytes are all that the store has sent since the host's start.
func (b coldBench) timeCold(ctx context.Context, keep record, series string, delay time.Duration) error {
	err := b.restart(ctx, func() error {
		b.objects.sentBytes.Store(0)
		b.objects.requests.Store(0)
		return os.RemoveAll(filepath.Join(b.dataDir, "host", "volumes"))
	})
	if err != nil {
		return err
	}
	timed := func(series string) error {
		began := b.settle(ctx)
		ctx := trace.Start(ctx)
		return b.withSandbox(ctx, coldCommand, func(client.Sandbox) error {
			keep.traced(ctx, series, time.Since(began))
			return nil
		})
	}
	b.objects.delay.Store(int64(delay))
	err = timed(series)
	if b.objects.delay.Store(0); err != nil || delay > 0 {
		return err
	}
	if len(b.report.series(series).Values) > 0 { // not the warm-up
		b.report.add("fetched", unitMiB, float64(b.objects.sentBytes.Load())/(1<<20))
		b.report.add("requests", "requests", float64(b.objects.requests.Load()))
	}
	return timed("warm")
}

const sequentialBytes = 256 << 20

// storedDrive is a drive of incompressible data in the store.
type storedDrive struct {
	capture string
	bytes   int64
	crc     uint32
}

func (b coldBench) storeDrive(ctx context.Context) (storedDrive, error) {
	d := storedDrive{bytes: int64(b.size(4<<20, sequentialBytes))}
	f, err := os.Create(filepath.Join(b.dataDir, "sequential.img"))
	if err != nil {
		return d, err
	}
	defer os.Remove(f.Name())
	sum := crc32.NewIEEE()
	_, err = io.CopyN(io.MultiWriter(f, sum), rand.NewChaCha8([32]byte{}), d.bytes)
	if err := errors.Join(err, f.Close()); err != nil {
		return d, err
	}
	d.crc = sum.Sum32()
	b.objects.hiding.Store(true) // the control plane does not know the capture
	defer b.objects.hiding.Store(false)
	err = b.runSequential(ctx, &d.capture, "store", f.Name())
	return d, err
}

// timeSequential returns the MiB per second at which the host reads a drive that is only in the store.
func (b coldBench) timeSequential(ctx context.Context, d storedDrive) (float64, error) {
	b.settle(ctx)
	b.objects.delay.Store(int64(coldDelay))
	defer b.objects.delay.Store(0)
	before := b.objects.sentBytes.Load()
	var read floorrpc.SequentialRead
	if err := b.runSequential(ctx, &read, "read", d.capture); err != nil {
		return 0, err
	}
	if read.Bytes != d.bytes || read.CRC != d.crc {
		return 0, fmt.Errorf("a drive of %d bytes with CRC %08x was read as %d bytes with CRC %08x", d.bytes, d.crc, read.Bytes, read.CRC)
	}
	if sent := b.objects.sentBytes.Load() - before; sent < d.bytes {
		return 0, fmt.Errorf("the store sent only %d of the drive's %d bytes, so the read was not cold", sent, d.bytes)
	}
	return float64(d.bytes) / (1 << 20) / read.Elapsed.Seconds(), nil
}

// runSequential runs `warren-hostd sequential`, and decodes what it prints.
func (b coldBench) runSequential(ctx context.Context, result any, action, argument string) error {
	hostd, err := dev.FindHostd()
	if err != nil {
		return err
	}
	cmd := exec.CommandContext(ctx, hostd, "sequential", action, argument,
		"--data-dir", dev.HostDir(b.dataDir), "--block", cmp.Or(b.HostFlags["block"], "auto"))
	var stderr tail
	cmd.SysProcAttr, cmd.Stderr = dev.ChildAttr(syscall.SIGTERM), &stderr
	out, err := cmd.Output()
	if err != nil {
		return fmt.Errorf("%s the drive: %w: %s", action, err, stderr.String())
	}
	return json.Unmarshal(out, result)
}
