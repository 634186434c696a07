// Package consensus replicates the state with hashicorp/raft, on a durable log.
package consensus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	heartbeatTimeout = time.Second
	enqueueTimeout   = 30 * time.Second
	transportTimeout = 10 * time.Second
	dialTimeout      = 3 * time.Second
	logFile          = "log.db"
	termKey          = "CurrentTerm"
	keptSnapshots    = 2
	nodeIDKey        = "WarrenNodeID"

	// pooledConnections is how many idle connections the transport keeps to each member.
	pooledConnections = 3
)

var (
	// ErrNotLeader means that a command was not applied, and that asking again may help.
	ErrNotLeader = rpc.Errorf(rpc.Unavailable, "the control plane has no leader now")
	// ErrUnknownOutcome means that a command may or may not take effect.
	ErrUnknownOutcome = errors.New("the control plane could not confirm the change, which may yet take effect")
)

// Node is one member of the Raft cluster.
type Node struct {
	// ID is made on the node's first start.
	ID string

	raft      *raft.Raft
	fsm       *fsm
	log       *logStore
	transport *raft.NetworkTransport

	// term is nil unless this node leads and has caught up.
	term atomic.Pointer[term]
	// leaderChanged is raised when Leader's result changes, which it last did at changedAt.
	leaderChanged await.Signal
	changedAt     atomic.Pointer[time.Time]
}

// Exists reports whether a node has ever been opened in dir.
func Exists(dir string) bool {
	_, err := os.Stat(filepath.Join(dir, logFile))
	return err == nil
}

func openLog(dir string) (*raftboltdb.BoltStore, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	log, err := raftboltdb.New(raftboltdb.Options{
		Path:        filepath.Join(dir, logFile),
		BoltOptions: &bbolt.Options{Timeout: time.Second, NoFreelistSync: true, FreelistType: bbolt.FreelistMapType},
	})
	if errors.Is(err, bolterrors.ErrTimeout) {
		return nil, fmt.Errorf("%s is in use by another server", dir)
	} else if err != nil {
		return nil, fmt.Errorf("open the Raft log in %s: %w", dir, err)
	}
	return log, nil
}

// Open starts a node whose log is in dir and whose replica is store. A node with no log waits to be
// added to a cluster if the stream has an identity, and otherwise becomes a cluster of one. The node
// owns the stream.
func Open(dir string, store *state.Store, archive Archive, stream *Stream, logger *slog.Logger) (_ *Node, err error) {
	n := &Node{fsm: &fsm{store: store, archive: archive, broken: make(chan struct{}), saved: make(chan struct{}, 1)}}
	n.fsm.large.due = make(chan struct{}, 1)
	if n.log, err = openLogStore(dir); err != nil {
		return nil, err
	}
	config := raft.DefaultConfig()
	config.Logger = newRaftLogger(logger)
	n.transport = raft.NewNetworkTransportWithLogger(stream, pooledConnections, transportTimeout, config.Logger)
	var joinedAs string
	if id := stream.identity.Load(); id != nil {
		joinedAs = id.Name
	}
	if err := n.start(dir, joinedAs, config); err != nil {
		return nil, errors.Join(fmt.Errorf("start Raft in %s: %w", dir, err), n.Close())
	}
	stream.nameAt.Store(new(n.nameAt))
	return n, nil
}

func (n *Node) start(dir, joinedAs string, config *raft.Config) error {
	if err := n.fsm.archive.Open(); err != nil {
		return err
	}
	id, err := n.log.Get([]byte(nodeIDKey))
	if errors.Is(err, raftboltdb.ErrKeyNotFound) {
		id = []byte(cmp.Or(joinedAs, ids.New(ids.Node)))
		err = n.log.Set([]byte(nodeIDKey), id)
	}
	if err != nil {
		return err
	}
	n.ID = string(id)
	config.LocalID = raft.ServerID(id)
	config.BatchApplyCh = true
	config.NoLegacyTelemetry = true
	config.ShutdownOnRemove = false
	// Nothing relies on this lease, and a shorter one only deposes leaders that are busy.
	config.LeaderLeaseTimeout = heartbeatTimeout
	// Lowering the timeout to its real value, below, makes Raft look at its timer at once.
	config.HeartbeatTimeout = heartbeatTimeout + time.Millisecond
	config.ElectionTimeout = config.HeartbeatTimeout

	snapshots, err := raft.NewFileSnapshotStoreWithLogger(dir, keptSnapshots, config.Logger)
	if err != nil {
		return err
	}
	if n.fsm.snapshots = snapshots; joinedAs == "" {
		if err := n.bootstrap(config, snapshots); err != nil {
			return err
		}
	}
	cache := &cachedLog{LogStore: trimmedInBatches{n.log}}
	if n.raft, err = raft.NewRaft(config, n.fsm, cache, n.log, snapshots, n.transport); err != nil {
		return errors.Join(err, n.fsm.failure())
	}
	n.watchLeader()
	if !n.Alone() {
		return nil
	}
	// A node that is alone has no leader to wait for.
	reload := n.raft.ReloadableConfig()
	reload.HeartbeatTimeout = heartbeatTimeout
	return n.raft.ReloadConfig(reload)
}

// bootstrap writes the first configuration into an empty log. raft.BootstrapCluster would do, but a
// crash between its two writes leaves a node that has a term and can never be elected.
func (n *Node) bootstrap(config *raft.Config, snapshots raft.SnapshotStore) error {
	last, err := n.log.LastIndex()
	if err != nil || last > 0 {
		return err
	}
	if saved, err := snapshots.List(); err != nil || len(saved) > 0 {
		return err
	}
	if err := n.log.SetUint64([]byte(termKey), 1); err != nil {
		return err
	}
	alone := raft.Configuration{Servers: []raft.Server{{ID: config.LocalID, Address: n.transport.LocalAddr()}}}
	return n.log.StoreLog(&raft.Log{Index: 1, Term: 1, Type: raft.LogConfiguration, Data: raft.EncodeConfiguration(alone)})
}

// Close stops the node.
func (n *Node) Close() error {
	var err error
	if n.raft != nil {
		err = n.raft.Shutdown().Error()
	}
	return errors.Join(err, n.transport.Close(), n.log.Close())
}

// Apply commits a command and returns its refusal, if any. Once it returns, the local replica
// shows the result. Commands from concurrent callers share their write to disk.
func (n *Node) Apply(c state.Command) error {
	_, err := n.apply(c)
	return err
}

func (n *Node) apply(c state.Command) (any, error) {
	data, err := state.Encode(c)
	if err != nil {
		return nil, err
	}
	future := n.raft.Apply(data, enqueueTimeout)
	if err := outcome(future); err != nil {
		return nil, err
	}
	refusal, _ := future.Response().(error)
	return future.Response(), refusal
}

// outcome waits for an entry to be committed.
func outcome(future raft.Future) error {
	switch err := future.Error(); {
	case errors.Is(err, raft.ErrNotLeader), errors.Is(err, raft.ErrEnqueueTimeout), errors.Is(err, raft.ErrLeadershipTransferInProgress):
		return ErrNotLeader
	case err != nil:
		return fmt.Errorf("%w: %w", ErrUnknownOutcome, err)
	}
	return nil
}

// Barrier commits an empty entry. When it returns, this node was the leader at some instant during
// the call, and its replica holds every command that was committed before that.
func (n *Node) Barrier() error {
	if err := n.raft.Barrier(enqueueTimeout).Error(); err != nil {
		return fmt.Errorf("%w: %w", ErrNotLeader, err)
	}
	return n.fsm.failure()
}

// Lead calls lead each time that this node becomes the leader, once its replica has caught up.
// lead's context ends with the leadership. Lead returns when ctx ends, when lead fails, or when
// the log holds something that this release cannot read.
func (n *Node) Lead(ctx context.Context, lead func(ctx context.Context, term uint64) error) error {
	defer n.keepTrimming(ctx)()
	failed := make(chan error, 1)
	stepDown := func() {}
	defer func() { stepDown() }()
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-n.fsm.broken:
			return n.fsm.failure()
		case err := <-failed:
			return err
		case <-n.fsm.saved:
			if err := n.paceSnapshots(); err != nil {
				return err
			}
		case leading := <-n.raft.LeaderCh():
			// Two gains in a row mean that a loss between them was missed.
			stepDown()
			if !leading {
				continue
			}
			termCtx, cancel := context.WithCancel(ctx)
			done := make(chan struct{})
			stepDown = func() { cancel(); <-done }
			go func() {
				defer close(done)
				if err := n.serveLeadership(termCtx, lead); err != nil {
					select {
					case failed <- err:
					default:
					}
				}
			}()
		}
	}
}

// serveLeadership tries to serve for as long as this node leads. A commit can fail although Raft
// keeps the node as its leader, and then nothing else would make it try again.
func (n *Node) serveLeadership(ctx context.Context, lead func(context.Context, uint64) error) error {
	for {
		if err := n.serveTerm(ctx, lead); !errors.Is(err, ErrNotLeader) && !errors.Is(err, ErrUnknownOutcome) {
			return err
		}
		if !await.Sleep(ctx, heartbeatTimeout/10) {
			return nil
		}
	}
}

func (n *Node) serveTerm(ctx context.Context, lead func(context.Context, uint64) error) error {
	term := n.raft.CurrentTerm()
	if err := n.Barrier(); err != nil {
		return err
	}
	// Epochs are made from the term, so it must be one in which this node was the leader.
	if n.raft.CurrentTerm() != term {
		return ErrNotLeader
	}
	if self, _ := n.Member(n.ID); self.Address != n.Address() {
		if err := n.Add(Member{ID: n.ID, Address: n.Address(), Voter: true}); err != nil {
			return fmt.Errorf("record this node's new address: %w", err)
		}
	}
	t := newTerm(ctx, n, term)
	n.term.Store(t)
	defer n.term.Store(nil)
	return lead(ctx, term)
}

// Term returns the latest term that this node has seen.
func (n *Node) Term() uint64 { return n.raft.CurrentTerm() }

// Compact writes a snapshot of this node's replica and trims its log, as Raft does when the log has grown.
func (n *Node) Compact() error {
	if err := n.raft.Snapshot().Error(); !errors.Is(err, raft.ErrNothingNewToSnapshot) {
		return err
	}
	return nil
}
