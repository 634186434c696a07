// Package egressbench runs the trials of `warren bench egress`, with hostd's own network and egress proxy.
//
// A guest is a network namespace whose frames this process copies to and from a sandbox's tap, as a VMM does. So no
// emulator hides what the proxy costs. The process must be in a network namespace of its own.
package egressbench

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"strconv"
	"sync"
	"time"

	"github.com/warren-vm/warren/hostd/internal/linux/netns"
	"github.com/warren-vm/warren/hostd/internal/vm/egress"
	"github.com/warren-vm/warren/hostd/internal/vm/network"
	"github.com/warren-vm/warren/internal/contract/floorrpc"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// Run answers each floorrpc.EgressTrial of in, until that ends.
func Run(ctx context.Context, dir string, logger *slog.Logger, in io.Reader, out io.Writer) (err error) {
	home, err := netns.Current()
	if err != nil {
		return err
	}
	w, err := startWorld(dir, home)
	if err != nil {
		return err
	}
	proxy, err := egress.Open(ctx, egress.Config{Dir: dir, Logger: logger})
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	var supplying sync.WaitGroup
	supplying.Go(func() { proxy.Run(ctx, w.nodes) })
	defer func() {
		cancel()
		supplying.Wait()
		_, failed := proxy.Close()
		err = errors.Join(err, failed)
	}()
	host, err := network.Open(network.Config{Owner: dir, DNS: []netip.AddrPort{w.resolver}, Proxy: proxy, Logger: logger})
	if err != nil {
		return err
	}
	g, err := startGuest(host)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, g.sandbox.Remove(), host.Teardown()) }()

	for trials, results := json.NewDecoder(in), json.NewEncoder(out); ; {
		var t floorrpc.EgressTrial
		if err := trials.Decode(&t); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		rules, scheme := w.rulesFor(t.Way)
		if err := g.sandbox.SetEgress(rules); err != nil {
			return err
		}
		result, err := measure(ctx, t, scheme+"://"+serverName, w.roots, func(ctx context.Context, port uint16) (net.Conn, error) {
			return netns.Dial(ctx, g.ns, home, netip.AddrPortFrom(serverIP, port), 0)
		})
		if err != nil {
			return fmt.Errorf("%s: %w", t.Way, err)
		}
		if err := results.Encode(result); err != nil {
			return err
		}
	}
}

func (w *world) rulesFor(way floorrpc.EgressWay) (e hostrpc.Egress, scheme string) {
	if way != floorrpc.DirectTLS && way != floorrpc.DirectHTTP {
		e = hostrpc.Egress{Allow: []string{serverName}, Deny: []string{"0.0.0.0/0"}}
	}
	if way == floorrpc.OpenedTLS {
		e.Forwarding = &hostrpc.Forwarding{Authority: w.authority, Rules: []hostrpc.HeaderRules{{serverName: {keyHeader: hostrpc.Placeholder("key")}}}}
	}
	if way == floorrpc.DirectHTTP || way == floorrpc.NamedHTTP {
		return e, "http"
	}
	return e, "https"
}

// measure runs one trial on one connection, over HTTP/1.1.
func measure(ctx context.Context, t floorrpc.EgressTrial, url string, roots *x509.CertPool, dial func(context.Context, uint16) (net.Conn, error)) (result floorrpc.EgressResult, _ error) {
	transport := &http.Transport{
		TLSClientConfig: &tls.Config{RootCAs: roots},
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			if _, port, _ := net.SplitHostPort(address); port == "80" {
				return dial(ctx, 80)
			}
			return dial(ctx, 443)
		},
	}
	defer transport.CloseIdleConnections()
	buf := make([]byte, pieceBytes)
	exchange := func(up, down int64) error {
		r, err := http.NewRequestWithContext(ctx, http.MethodPost, url+"/"+strconv.FormatInt(down, 10), nil)
		if err != nil {
			return err
		}
		if up > 0 {
			r.Body, r.ContentLength = io.NopCloser(io.LimitReader(filler{}, up)), up
		}
		res, err := transport.RoundTrip(r)
		if err != nil {
			return err
		}
		defer res.Body.Close()
		got, err := discard(res.Body, buf)
		if want := receipt(up, t.Way == floorrpc.OpenedTLS); err == nil && (got != down || res.Header.Get(receiptHeader) != want) {
			err = fmt.Errorf("got %s with %d bytes and %q, want %d and %q", res.Status, got, res.Header.Get(receiptHeader), down, want)
		}
		return err
	}
	size := int64(t.MiB) << 20
	for _, step := range []struct {
		mean     *time.Duration
		times    int
		up, down int64
	}{{&result.Connect, 1, 0, 100}, {&result.Request, t.Requests, 0, 100}, {&result.Download, 1, 0, size}, {&result.Upload, 1, size, 0}} {
		began := time.Now()
		for range step.times {
			if err := exchange(step.up, step.down); err != nil {
				return result, err
			}
		}
		*step.mean = time.Since(began) / time.Duration(step.times)
	}
	return result, nil
}
