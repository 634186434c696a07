package controlplane

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/http"
	"strings"

	"github.com/warren-vm/warren/controlplane/internal/consensus"
	"github.com/warren-vm/warren/controlplane/internal/leader"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/pki"
)

// maxJoinBytes bounds a request from a caller that has proved nothing yet.
const maxJoinBytes = 16 << 10

// callerKey holds, in a request's context, the ID of the host or node that made the call.
type callerKey struct{}

func withCaller(r *http.Request, id string) *http.Request {
	return r.WithContext(context.WithValue(r.Context(), callerKey{}, id))
}

func callerOf(ctx context.Context) string {
	id, _ := ctx.Value(callerKey{}).(string)
	return id
}

// clusterHandler serves hosts and other nodes. Only joining needs no certificate, and every call but
// those for the secrets' key is answered by a confirmed leader.
func (n *node) clusterHandler(api http.Handler) http.Handler {
	strangers, hosts, nodes := http.NewServeMux(), http.NewServeMux(), http.NewServeMux()
	pki.Join.Handle(strangers, n.join)

	pki.Renew.Handle(hosts, n.renewHost)
	hostrpc.ListNodes.Handle(hosts, n.listNodes)
	reports := http.NewServeMux()
	hostrpc.SendReport.Handle(reports, withLeader(n, n.report))
	hosts.Handle(string(hostrpc.SendReport), pacedIfLong(reports))
	hostrpc.ReadLogin.Handle(hosts, withLeader(n, readLogin))
	hostrpc.WatchSecrets.Handle(hosts, withLeader(n, watchSecrets))
	hostrpc.SignProxy.Handle(hosts, withLeader(n, signProxy))
	mounts := n.volumeRelay()
	hosts.Handle(hostrpc.VolumeRelayPath, mounts)

	enlist.Handle(nodes, n.enlist)
	replaceFileToken.Handle(nodes, withLeader(n, n.replaceFileToken))
	findSandbox.Handle(nodes, withLeader(n, n.findSandbox))
	readApplied.Handle(nodes, withLeader(n, n.readApplied))

	fromNode := func(w http.ResponseWriter, r *http.Request, id string) {
		switch caller := r.Header.Get(headerCaller); caller {
		case callerUser:
			n.asLeader(w, r, api)
		case callerStranger:
			n.asLeader(w, r, strangers)
		case callerNode:
			n.asLeader(w, withCaller(r, id), nodes)
		default:
			// The node that passed the call on may not know of the removal yet.
			if n.store.View().Members().Removed(caller) {
				rpc.WriteError(w, rpc.Errorf(rpc.Denied, "host %s was removed from the cluster", caller))
				return
			}
			n.asLeader(w, withCaller(r, caller), n.judgeHost(hosts))
		}
	}
	serve := func(w http.ResponseWriter, r *http.Request) error {
		if r.URL.Path == string(hostrpc.SendReport) {
			r = r.WithContext(consensus.Unhurried(r.Context()))
		}
		if r.Header.Get(headerCaller) != "" {
			id, err := n.identity.Admit(r.TLS, pki.Node)
			if err == nil {
				fromNode(w, r, id)
			}
			return err
		}
		if strings.HasPrefix(r.URL.Path, keyMethods) {
			return n.keys.serve(w, r)
		}
		if r.URL.Path == string(pki.Join) {
			r.Body = http.MaxBytesReader(w, r.Body, maxJoinBytes)
			return n.atLeader(w, r, callerStranger, strangers)
		}
		r, host, known, err := n.admitHost(r)
		if err != nil {
			return err
		}
		if known && mounts.Knows(r) {
			mounts.ServeHTTP(w, r)
			return nil
		}
		return n.atLeader(w, withCaller(r, host), host, n.judgeHost(hosts))
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if err := serve(w, r); err != nil {
			rpc.WriteError(w, err)
		}
	})
}

// withLeader makes a method's handler of a function that needs the leader.
func withLeader[Req, Resp any](n *node, f func(context.Context, *leader.Leader, Req) (Resp, error)) func(context.Context, Req) (Resp, error) {
	return func(ctx context.Context, req Req) (resp Resp, err error) {
		l, err := n.leader(ctx)
		if err != nil {
			return resp, err
		}
		return f(ctx, l, req)
	}
}

func (n *node) report(ctx context.Context, l *leader.Leader, r hostrpc.Report) (reply hostrpc.ReportReply, err error) {
	if _, _, err := net.SplitHostPort(r.Address); err != nil {
		return reply, rpc.Errorf(rpc.Invalid, "the host's address: %v", err)
	}
	host := callerOf(ctx)
	if reply, err = l.Observe(host, r); err != nil {
		return reply, err
	}
	if h, _ := n.store.View().Hosts().Get(host); h.Address != r.Address {
		err = n.raft.Apply(state.SetHostAddress{ID: host, Address: r.Address})
	}
	return reply, err
}

func readLogin(ctx context.Context, l *leader.Leader, ref hostrpc.LoginRef) (hostrpc.RegistryLogin, error) {
	return l.ReadLogin(callerOf(ctx), ref)
}

// pacedIfLong is for reports. Every host sends a new leader all its VMs at once, which takes seconds to read.
func pacedIfLong(h http.Handler) http.Handler {
	const longBytes = 8 << 10
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.ContentLength > longBytes {
			body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, rpc.MaxMessageBytes))
			if err != nil {
				rpc.WriteError(w, rpc.Errorf(rpc.Invalid, "read the report: %v", err))
				return
			}
			r.Body = io.NopCloser(bytes.NewReader(body))
			await.Pace()
		}
		h.ServeHTTP(w, r)
	})
}
