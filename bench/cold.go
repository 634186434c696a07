package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/machine/assetdir"
	"github.com/warren-vm/warren/internal/trace"
	"github.com/warren-vm/warren/testkit/imagetest"
)

const (
	coldName       = "cold"
	coldImageBytes = 2 << 30
	coldCommand    = "python3 -c 'import json, ssl' && echo done"
	// coldDelay stands for the distance to a cloud's store.
	coldDelay = 20 * time.Millisecond
)

// serve runs a server on loopback until stop returns.
func serve(h http.Handler) (address string, stop func(), err error) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", nil, err
	}
	server := &http.Server{Handler: h, ReadHeaderTimeout: time.Minute}
	var wg sync.WaitGroup
	wg.Go(func() { _ = server.Serve(l) })
	return l.Addr().String(), func() { _ = server.Close(); wg.Wait() }, nil
}

// useS3 gives the cluster a bucket of the benchmark's own, whatever the environment said about AWS.
func (r *run) useS3() (stop func(), err error) {
	r.objects = &objectServer{dir: filepath.Join(r.dataDir, "bucket")}
	if err := os.Mkdir(r.objects.dir, 0o700); err != nil {
		return nil, err
	}
	address, stop, err := serve(r.objects)
	if err != nil {
		return nil, err
	}
	err = setAWS([]string{
		"AWS_ENDPOINT_URL=http://" + address, "AWS_ACCESS_KEY_ID=bench", "AWS_SECRET_ACCESS_KEY=bench",
		"AWS_EC2_METADATA_DISABLED=true", "AWS_CONFIG_FILE=" + os.DevNull, "AWS_SHARED_CREDENTIALS_FILE=" + os.DevNull,
	})
	if r.config.Store = "s3://bench/store"; err != nil {
		stop()
	}
	return stop, err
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

func measureCold(ctx context.Context, r *run) error {
	if err := r.pullLargeImage(ctx); err != nil {
		return fmt.Errorf("prepare the image: %w", err)
	}
	drive, err := r.storeDrive(ctx)
	if err != nil {
		return fmt.Errorf("prepare the drive: %w", err)
	}
	near := func(ctx context.Context, keep record) error { return r.timeCold(ctx, keep, "cold", 0) }
	far := func(ctx context.Context, keep record) error {
		if err := r.timeCold(ctx, keep, "cold_delayed", coldDelay); err != nil {
			return err
		}
		// The host has just lost its cache, and no sandbox has this drive.
		rate, err := r.timeSequential(ctx, drive)
		if err == nil && len(r.report.series("cold_delayed").Values) > 0 { // not the warm-up
			r.report.add("sequential", "MiB/s", rate)
		}
		return err
	}
	if err := r.alternate(ctx, "round", near, far); err != nil {
		return err
	}
	r.report.compare("fetched_mib", medianAlone, "fetched", "fetched")
	r.report.compare("sequential_mib_per_second", medianAlone, "sequential", "sequential")
	r.report.compare("cold_ms", medianAlone, "cold", "cold")
	r.report.compare("cold_delayed_ms", medianAlone, "cold_delayed", "cold_delayed")
	r.report.compare("cold_overhead_ms", medianDifference, "cold", "warm")
	return nil
}

// pullLargeImage makes the run's template of Debian, with incompressible data to fill 2 GiB.
func (r *run) pullLargeImage(ctx context.Context) error {
	debian, err := imagetest.TarOfDisk(assetdir.DebianIn(cmp.Or(r.HostFlags["assets-dir"], assetdir.Default)).BaseImage())
	if err != nil {
		return err
	}
	fill := r.size(1<<20, coldImageBytes-len(debian))
	r.say("converting an image of %d MiB", (len(debian)+fill)>>20)
	filler, _ := imagetest.Filler("data", int64(fill))
	var elapsed time.Duration
	r.template, elapsed, err = r.buildImage(ctx, client.TemplateSpec{Name: "cold"}, []imagetest.Layer{imagetest.Plain(debian), filler})
	r.report.addTime("pull", elapsed)
	return err
}

// timeCold times a first sandbox on a host that has lost all its local data, and then a second one.
// The bytes are all that the store has sent since the host's start.
func (r *run) timeCold(ctx context.Context, keep record, series string, delay time.Duration) error {
	err := r.restart(ctx, func() error {
		r.objects.sentBytes.Store(0)
		r.objects.requests.Store(0)
		return os.RemoveAll(filepath.Join(r.dataDir, "host", "volumes"))
	})
	if err != nil {
		return err
	}
	timed := func(series string) error {
		began := r.settle(ctx)
		ctx := trace.Start(ctx)
		return r.withSandbox(ctx, coldCommand, func(client.Sandbox) error {
			keep.traced(ctx, series, time.Since(began))
			return nil
		})
	}
	r.objects.delay.Store(int64(delay))
	err = timed(series)
	if r.objects.delay.Store(0); err != nil || delay > 0 {
		return err
	}
	if len(r.report.series(series).Values) > 0 { // not the warm-up
		r.report.add("fetched", unitMiB, float64(r.objects.sentBytes.Load())/(1<<20))
		r.report.add("requests", "requests", float64(r.objects.requests.Load()))
	}
	return timed("warm")
}
