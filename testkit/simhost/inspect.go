package simhost

import (
	"net/http"
	"time"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// inspector is the part of a host that tells what its guests use, have run and have changed.
type inspector struct{ host *Host }

func (in inspector) handle(mux *http.ServeMux) {
	locked(in.host, mux, hostrpc.Diff, in.diff)
	locked(in.host, mux, hostrpc.LatestSamples, in.latestSamples)
	locked(in.host, mux, hostrpc.Metrics, in.metrics)
	locked(in.host, mux, hostrpc.Journal, in.journal)
}

// metrics has a sample from an hour ago, and one from now in which the guest's memory is in use.
func (in inspector) metrics(id hostrpc.VM) ([]hostrpc.Sample, error) {
	v, err := in.host.running(id)
	if err != nil {
		return nil, err
	}
	return []hostrpc.Sample{{At: time.Now().Add(-time.Hour)}, {At: time.Now(), MemoryUsedBytes: int64(len(v.Memory))}}, nil
}

// journal says that the guest has just run its memory as a command, which failed.
func (in inspector) journal(id hostrpc.VM) ([]hostrpc.Event, error) {
	v, err := in.host.running(id)
	if err != nil {
		return nil, err
	}
	return []hostrpc.Event{{At: time.Now(), PID: 7, Command: v.Memory}, {At: time.Now(), PID: 7, Exit: &hostrpc.Exit{Code: 1}}}, nil
}

func (in inspector) latestSamples(vms []hostrpc.VM) ([]hostrpc.LatestSample, error) {
	latest := make([]hostrpc.LatestSample, len(vms))
	for i, vm := range vms {
		if samples, err := in.metrics(vm); err != nil {
			latest[i].Error = err.Error()
		} else {
			latest[i].Sample = &samples[len(samples)-1]
		}
	}
	return latest, nil
}

// diff takes a guest's disk for the one file at the path. A template has no such file.
func (in inspector) diff(req hostrpc.DiffRequest) (result hostrpc.DiffResult, _ error) {
	var after, before image
	var err error
	if req.Capture != "" {
		after, err = in.host.open(req.Capture)
	} else if v, notRunning := in.host.running(req.VM); notRunning != nil {
		err = notRunning
	} else {
		after.disk = v.Disk
	}
	change := hostrpc.FileAdded
	if err == nil && req.Base != "" {
		change = hostrpc.FileChanged
		before, err = in.host.open(req.Base)
	}
	if before.disk != after.disk {
		result.Changes = []hostrpc.FileChange{{Path: []byte(req.Path), Change: change, Type: hostrpc.TypeFile, Size: int64(len(after.disk))}}
	}
	return result, err
}
