package testnet

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"io"
	"log"
	"net"
	"net/http"
	"testing"
	"time"

	"github.com/warren-vm/warren/testkit/ensure"
)

// Certificate is that of the internet's servers, for WebName and the names one level below it.
type Certificate struct {
	tls.Certificate
	// PEM and Roots hold the authority that signed it.
	PEM   []byte
	Roots *x509.CertPool
}

// NewCertificate makes an authority, and a certificate under it.
func NewCertificate() Certificate {
	issue := func(template, parent *x509.Certificate, signer *ecdsa.PrivateKey) (*x509.Certificate, *ecdsa.PrivateKey) {
		key := ensure.Value(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
		if parent == nil {
			parent, signer = template, key
		}
		template.NotBefore, template.NotAfter, template.BasicConstraintsValid = time.Now().Add(-time.Hour), time.Now().Add(24*time.Hour), true
		return ensure.Value(x509.ParseCertificate(ensure.Value(x509.CreateCertificate(rand.Reader, template, parent, key.Public(), signer)))), key
	}
	root, rootKey := issue(&x509.Certificate{Subject: pkix.Name{CommonName: "The tests' internet"}, IsCA: true, KeyUsage: x509.KeyUsageCertSign}, nil, nil)
	leaf, key := issue(&x509.Certificate{Subject: pkix.Name{CommonName: WebName}, DNSNames: []string{WebName, "*." + WebName}}, root, rootKey)
	c := Certificate{
		Certificate: tls.Certificate{Certificate: [][]byte{leaf.Raw}, PrivateKey: key},
		PEM:         pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: root.Raw}), Roots: x509.NewCertPool(),
	}
	c.Roots.AddCert(root)
	return c
}

// Config returns a server's.
func (c Certificate) Config() *tls.Config {
	return &tls.Config{Certificates: []tls.Certificate{c.Certificate}}
}

// Serve answers HTTPS, over HTTP/1.1 and HTTP/2, until the test ends.
func (c Certificate) Serve(t testing.TB, l net.Listener, h http.Handler) {
	server := &http.Server{Handler: h, TLSConfig: c.Config(), ReadHeaderTimeout: time.Minute, ErrorLog: log.New(io.Discard, "", 0)}
	t.Cleanup(func() { _ = server.Close() })
	go func() { _ = server.ServeTLS(l, "", "") }()
}

// Listen opens a TCP port in the namespace, until the test ends.
func (n *Namespace) Listen(t testing.TB, address string) (l net.Listener) {
	t.Helper()
	ensure.NoError(t, n.Do(func() (err error) { l, err = net.Listen("tcp4", address); return err }))
	t.Cleanup(func() { _ = l.Close() })
	return l
}
