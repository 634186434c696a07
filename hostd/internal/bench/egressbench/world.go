package egressbench

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/net/dns/dnsmessage"

	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/pki"
)

const (
	serverName    = "bench.test"
	keyHeader     = "Authorization"
	receiptHeader = "Receipt"
	secret        = "sk-the-secret-of-the-benchmark"
	pieceBytes    = 256 << 10
)

var serverIP = netip.MustParseAddr("198.51.100.1")

// world is what lies around the host: a web server in a namespace of its own, a resolver and a control plane. It lasts
// as long as the process.
type world struct {
	resolver  netip.AddrPort
	nodes     rpc.Client
	authority []byte
	// roots are what the guest trusts.
	roots *x509.CertPool
}

func startWorld(dir string, home *os.File) (*world, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{DNSNames: []string{serverName}, NotAfter: time.Now().Add(24 * time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	w := &world{roots: x509.NewCertPool()}
	if err := errors.Join(w.serveControlPlane(key), w.serveDNS()); err != nil {
		return nil, err
	}
	var roots []byte
	for _, der := range [][]byte{der, w.authority} {
		roots = append(roots, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})...)
	}
	w.roots.AppendCertsFromPEM(roots)
	rootsFile := filepath.Join(dir, "roots.pem")
	if err := errors.Join(os.WriteFile(rootsFile, roots, 0o600), os.Setenv("SSL_CERT_FILE", rootsFile)); err != nil { // for the proxy
		return nil, err
	}

	var plain, secure net.Listener
	if _, err := inNewNamespace(func() error {
		veth := netlink.NewVeth(netlink.LinkAttrs{Name: "lan", TxQLen: -1})
		veth.PeerName, veth.PeerNamespace = "wan", netlink.NsFd(home.Fd())
		var errs [4]error
		errs[0], errs[1] = netlink.LinkAdd(veth), bringUp("lan", serverIP.String()+"/24", "")
		plain, errs[2] = net.Listen("tcp4", ":80")
		secure, errs[3] = net.Listen("tcp4", ":443")
		return errors.Join(errs[:]...)
	}); err != nil {
		return nil, err
	}
	secure = tls.NewListener(secure, &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}}})
	for _, l := range []net.Listener{plain, secure} {
		go func() { _ = http.Serve(l, http.HandlerFunc(serve)) }()
	}
	return w, bringUp("wan", serverIP.Next().String()+"/24", "")
}

// filler is an endless source that costs nothing.
type filler struct{}

func (filler) Read(p []byte) (int, error) { return len(p), nil }

func discard(r io.Reader, buf []byte) (int64, error) {
	return io.CopyBuffer(struct{ io.Writer }{io.Discard}, r, buf)
}

// receipt is how the server proves what it got.
func receipt(bytes int64, withKey bool) string { return fmt.Sprint(bytes, withKey) }

var pieces = sync.Pool{New: func() any { return new([pieceBytes]byte) }}

// serve takes a request's body, and answers with as many bytes as its path says.
func serve(w http.ResponseWriter, r *http.Request) {
	buf := pieces.Get().(*[pieceBytes]byte)
	defer pieces.Put(buf)
	got, _ := discard(r.Body, buf[:])
	size, _ := strconv.ParseInt(r.URL.Path[1:], 10, 64)
	w.Header().Set(receiptHeader, receipt(got, r.Header.Get(keyHeader) == secret))
	w.Header().Set("Content-Length", r.URL.Path[1:])
	_, _ = io.CopyBuffer(struct{ io.Writer }{w}, io.LimitReader(filler{}, size), buf[:])
}

// serveDNS answers every lookup with the server's address.
func (w *world) serveDNS() error {
	conn, err := net.ListenUDP("udp4", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return err
	}
	w.resolver = conn.LocalAddr().(*net.UDPAddr).AddrPort()
	go func() {
		buf := make([]byte, 512)
		for n, peer, err := conn.ReadFrom(buf); err == nil; n, peer, err = conn.ReadFrom(buf) {
			var m dnsmessage.Message
			if m.Unpack(buf[:n]) == nil && len(m.Questions) == 1 {
				m.Response, m.Answers = true, []dnsmessage.Resource{{
					Header: dnsmessage.ResourceHeader{Name: m.Questions[0].Name, Class: dnsmessage.ClassINET}, Body: &dnsmessage.AResource{A: serverIP.As4()},
				}}
				reply, _ := m.Pack()
				_, _ = conn.WriteTo(reply, peer)
			}
		}
	}()
	return nil
}

// serveControlPlane gives the proxy its certificate and the secret.
func (w *world) serveControlPlane(anyKey *ecdsa.PrivateKey) error {
	ca, err := pki.NewProxyAuthority("bench")
	if err != nil {
		return err
	}
	public, _ := x509.MarshalPKIXPublicKey(anyKey.Public()) // it knows the type
	if _, w.authority, err = ca.SignProxy("bench", public); err != nil {
		return err
	}
	mux := http.NewServeMux()
	hostrpc.SignProxy.Handle(mux, func(_ context.Context, key hostrpc.ProxyKey) (c hostrpc.ProxyCertificate, err error) {
		c.Certificate, c.Authority, err = ca.SignProxy("bench", key.PublicKey)
		return c, err
	})
	hostrpc.WatchSecrets.Handle(mux, func(ctx context.Context, req hostrpc.WantedSecrets) (list hostrpc.SecretList, _ error) {
		if wanted := req.Wanted[0]; wanted.Revision == "" {
			list.Secrets = []hostrpc.Secret{{SecretRef: wanted.SecretRef, Revision: "1", Value: secret}}
		} else {
			await.Sleep(ctx, hostrpc.WatchSecretsFor)
		}
		return list, nil
	})
	l, err := net.Listen("tcp4", "127.0.0.1:0")
	if err != nil {
		return err
	}
	go func() { _ = http.Serve(l, mux) }()
	w.nodes = rpc.Client{HTTP: &http.Client{Transport: &http.Transport{}}, Base: "http://" + l.Addr().String()}
	return nil
}
