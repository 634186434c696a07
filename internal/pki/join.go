package pki

import (
	"context"
	"crypto/ecdsa"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"strings"
	"time"

	"github.com/warren-vm/warren/internal/rpc"
)

// Join is served by the control plane, to callers without a certificate.
const Join rpc.Method[JoinRequest, JoinReply] = "/control/v1/join"

// JoinRequest is the argument of Join.
type JoinRequest struct {
	Token string `json:"token"`
	// Request is a PKCS #10 certificate request. Only its key is used.
	Request []byte `json:"request"`
}

// JoinReply holds DER certificates.
type JoinReply struct {
	Authority   []byte `json:"authority"`
	Certificate []byte `json:"certificate"`
}

const (
	tokenPrefix = "warren1"
	joinTimeout = 30 * time.Second
)

// NewToken makes a join token: a version, the digest of the authority's certificate, and a secret.
func (a *Authority) NewToken() string {
	var secret [24]byte
	_, _ = rand.Read(secret[:]) // never fails
	return tokenPrefix + "-" + digest(a.cert.Raw) + "-" + hex.EncodeToString(secret[:])
}

// pinOf returns the digest of the authority that the token is for.
func pinOf(token string) (string, error) {
	parts := strings.Split(token, "-")
	if len(parts) != 3 || parts[0] != tokenPrefix || len(parts[1]) != 2*sha256.Size {
		return "", rpc.Errorf(rpc.Denied, "the join token is malformed; copy join.token from the server's data directory")
	}
	return parts[1], nil
}

// Admit signs a joining host's request and returns the name that it gave the host. The caller has
// checked the token.
func (a *Authority) Admit(req JoinRequest) (name string, reply JoinReply, err error) {
	csr, err := x509.ParseCertificateRequest(req.Request)
	if err == nil {
		err = csr.CheckSignature()
	}
	if err != nil {
		return "", reply, rpc.Errorf(rpc.Invalid, "bad certificate request: %v", err)
	}
	key, ok := csr.PublicKey.(*ecdsa.PublicKey)
	if !ok {
		return "", reply, rpc.Errorf(rpc.Invalid, "the certificate request's key is not ECDSA")
	}
	// A name that follows from the key cannot be claimed by another host.
	name = "h" + digest(csr.RawSubjectPublicKeyInfo)[:19]
	cert, err := a.sign(Host, name, key)
	return name, JoinReply{Authority: a.cert.Raw, Certificate: cert}, err
}

// Enroll loads a host's identity from dir. If there is none, it joins the cluster at server
// (host:port) with the token and saves the result. It tries once. An error that is rpc.Denied
// means that the token is missing, wrong or for another cluster, so trying again cannot help.
func Enroll(ctx context.Context, dir, server, token string) (*Identity, error) {
	token = strings.TrimSpace(token)
	id, err := Load(dir)
	switch {
	case err == nil:
		if pin, err := pinOf(token); err == nil && pin != digest(id.authority.Raw) {
			return nil, rpc.Errorf(rpc.Denied, "%s belongs to cluster %s, and the join token is for another", dir, id.ClusterID)
		}
		return id, nil
	case !errors.Is(err, fs.ErrNotExist):
		return nil, err
	case token == "":
		return nil, rpc.Errorf(rpc.Denied, "this host has not joined a cluster, and no join token was given")
	}
	if id, err = join(ctx, server, token); err != nil {
		return nil, fmt.Errorf("join the cluster at %s: %w", server, err)
	}
	if err := id.Save(dir); err != nil {
		return nil, fmt.Errorf("save the host's identity: %w", err)
	}
	return id, nil
}

func join(ctx context.Context, server, token string) (*Identity, error) {
	pin, err := pinOf(token)
	if err != nil {
		return nil, err
	}
	key, err := newKey()
	if err != nil {
		return nil, err
	}
	csr, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, key)
	if err != nil {
		return nil, fmt.Errorf("make a certificate request: %w", err)
	}
	transport := &http.Transport{DisableKeepAlives: true, TLSClientConfig: &tls.Config{
		MinVersion:         tls.VersionTLS13,
		InsecureSkipVerify: true, //nolint:gosec // VerifyConnection checks the chain against the token's pin
		VerifyConnection:   func(cs tls.ConnectionState) error { return verifyPinned(cs.PeerCertificates, pin) },
	}}
	client := rpc.Client{HTTP: &http.Client{Transport: transport, Timeout: joinTimeout}, Base: "https://" + server, MaxReplyBytes: 64 << 10}
	reply, err := Join.Call(ctx, client, JoinRequest{Token: token, Request: csr})
	if err != nil {
		return nil, err
	}
	return newIdentity(reply.Authority, reply.Certificate, key)
}

func verifyPinned(chain []*x509.Certificate, pin string) error {
	authority := chain[len(chain)-1]
	if digest(authority.Raw) != pin {
		return rpc.Errorf(rpc.Denied, "the join token is for another cluster")
	}
	roots := x509.NewCertPool()
	roots.AddCert(authority)
	_, err := chain[0].Verify(x509.VerifyOptions{Roots: roots, DNSName: serverName(Node, "")})
	return err
}
