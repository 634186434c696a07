package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
	"go.etcd.io/bbolt"
)

// raftFloor is an HTTP handler that makes one synced commit of nothing, on three Raft nodes with
// Warren's log store. It has no TLS and shares the clients' process, which can only make it faster.
type raftFloor struct {
	url     string
	http    *http.Client
	closers []func() error
}

type noOp struct{}

func (noOp) Apply(*raft.Log) any                 { return nil }
func (noOp) Snapshot() (raft.FSMSnapshot, error) { return nil, raft.ErrNothingNewToSnapshot }
func (noOp) Restore(r io.ReadCloser) error       { return r.Close() }

func startRaftFloor(dir string, clients int) (_ *raftFloor, err error) {
	f := &raftFloor{http: keepAlive(clients)}
	defer func() {
		if err != nil {
			f.close()
		}
	}()
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	var nodes []*raft.Raft
	var members raft.Configuration
	for i := range 3 {
		node, member, err := f.startNode(dir, strconv.Itoa(i))
		if err != nil {
			return nil, err
		}
		nodes, members.Servers = append(nodes, node), append(members.Servers, member)
	}
	// The others have no configuration yet, so the first wins the election.
	if err := nodes[0].BootstrapCluster(members).Error(); err != nil {
		return nil, err
	}
	select {
	case <-nodes[0].LeaderCh():
	case <-time.After(readyTimeout):
		return nil, errors.New("it elected no leader")
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		err := raft.ErrNotLeader
		for _, node := range nodes {
			if node.State() == raft.Leader {
				err = node.Apply(nil, 0).Error()
				break
			}
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		}
	}))
	f.url, f.closers = server.URL, append(f.closers, func() error { server.Close(); return nil })
	return f, nil
}

func (f *raftFloor) startNode(dir, name string) (*raft.Raft, raft.Server, error) {
	config := raft.DefaultConfig()
	config.LocalID, config.Logger, config.BatchApplyCh, config.NoLegacyTelemetry = raft.ServerID(name), hclog.NewNullLogger(), true, true
	config.SnapshotThreshold = math.MaxUint64
	// It idles while Warren has the machine, and must not lose its leader then.
	config.HeartbeatTimeout, config.ElectionTimeout, config.LeaderLeaseTimeout = 3*time.Second, 3*time.Second, 3*time.Second
	transport, err := raft.NewTCPTransportWithLogger("127.0.0.1:0", nil, 3, time.Minute, config.Logger)
	if err != nil {
		return nil, raft.Server{}, err
	}
	f.closers = append(f.closers, transport.Close)
	log, err := raftboltdb.New(raftboltdb.Options{
		Path: filepath.Join(dir, name+".db"), BoltOptions: &bbolt.Options{NoFreelistSync: true, FreelistType: bbolt.FreelistMapType},
	})
	if err != nil {
		return nil, raft.Server{}, err
	}
	f.closers = append(f.closers, log.Close)
	cache, _ := raft.NewLogCache(1024, log) // the size is valid
	node, err := raft.NewRaft(config, noOp{}, cache, log, raft.NewDiscardSnapshotStore(), transport)
	if err == nil {
		f.closers = append(f.closers, func() error { return node.Shutdown().Error() })
	}
	return node, raft.Server{ID: config.LocalID, Address: transport.LocalAddr()}, err
}

func (f *raftFloor) commit(ctx context.Context) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, f.url, nil)
	if err != nil {
		return err
	}
	res, err := f.http.Do(req)
	if err != nil {
		return err
	}
	defer res.Body.Close()
	if body, _ := io.ReadAll(res.Body); res.StatusCode != http.StatusOK {
		return fmt.Errorf("the floor's commit failed: %s", body)
	}
	return nil
}

func (f *raftFloor) close() {
	for _, closer := range slices.Backward(f.closers) {
		_ = closer() // its files are about to be removed
	}
}
