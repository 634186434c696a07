package pki

import (
	"cmp"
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
	"net"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Join is served by the control plane, to callers without a certificate.
const Join rpc.Method[JoinRequest, JoinReply] = "/control/v1/join"

// JoinRequest is the argument of Join.
type JoinRequest struct {
	Token string `json:"token"`
	// Role is what the caller wants to be. Empty means Host.
	Role Role `json:"role,omitempty"`
	// Request is a PKCS #10 certificate request. Only its key is used.
	Request []byte `json:"request"`
}

// JoinReply holds DER certificates.
type JoinReply struct {
	Authority   []byte `json:"authority"`
	Certificate []byte `json:"certificate"`
	// Trust, if set, is what a new member requires from its start.
	Trust *Trust `json:"trust,omitempty"`
}

const (
	tokenPrefix = "warren1"
	dialTimeout = 3 * time.Second
	joinTimeout = 30 * time.Second

	tokenSecretBytes = 24
)

// NewToken makes a join token: a version, the digest of the authority's certificate, and a secret. If there is an
// Endorser, the secret ends with its digest.
func (a *Authority) NewToken() string {
	var secret [tokenSecretBytes]byte
	_, _ = rand.Read(secret[:]) // never fails
	token := tokenPrefix + "-" + digest(a.cert.Raw) + "-" + hex.EncodeToString(secret[:])
	if a.Endorser != nil {
		token += digest(publicOf(a.Endorser))
	}
	return token
}

// pin has the digests of the authority that a token is for, and of the endorser if it names one.
type pin struct{ authority, endorser string }

func pinOf(token string) (p pin, _ error) {
	parts := strings.Split(token, "-")
	if len(parts) != 3 || parts[0] != tokenPrefix || len(parts[1]) != 2*sha256.Size {
		return p, rpc.Errorf(rpc.Denied, "the join token is malformed; `warren cluster token` makes one")
	}
	if p.authority = parts[1]; len(parts[2]) == 2*(tokenSecretBytes+sha256.Size) {
		p.endorser = parts[2][2*tokenSecretBytes:]
	}
	return p, nil
}

// Admit signs a joining member's request and returns the name that it gave the member. The caller
// has checked that the token is for the role.
func (a *Authority) Admit(req JoinRequest) (name string, reply JoinReply, err error) {
	key, err := keyOf(req.Request)
	if err != nil {
		return "", reply, err
	}
	info, err := x509.MarshalPKIXPublicKey(key)
	if err != nil {
		return "", reply, rpc.Errorf(rpc.Invalid, "bad certificate request: %v", err)
	}
	role := cmp.Or(req.Role, Host)
	name = nameOf(role, info)
	cert, err := a.sign(role, name, key, nil)
	return name, JoinReply{Authority: a.cert.Raw, Certificate: cert}, err
}

// nameOf names a member after its key, in PKIX form, so that no other can claim the name.
func nameOf(role Role, key []byte) string { return string(role[:1]) + digest(key)[:19] }

func keyOf(request []byte) (*ecdsa.PublicKey, error) {
	csr, err := x509.ParseCertificateRequest(request)
	if err == nil {
		err = csr.CheckSignature()
	}
	if err != nil {
		return nil, rpc.Errorf(rpc.Invalid, "bad certificate request: %v", err)
	}
	key, ok := csr.PublicKey.(*ecdsa.PublicKey)
	if !ok {
		return nil, rpc.Errorf(rpc.Invalid, "the certificate request's key is not ECDSA")
	}
	return key, nil
}

func requestFor(key *ecdsa.PrivateKey) ([]byte, error) {
	csr, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, key)
	if err != nil {
		return nil, fmt.Errorf("make a certificate request: %w", err)
	}
	return csr, nil
}

// ReadToken reads a file that holds a join token. If there is none, the error is fs.ErrNotExist.
func ReadToken(path string) (string, error) {
	if path == "" {
		return "", nil
	}
	token, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", rpc.Errorf(rpc.Invalid, "read the join token: %v", err)
	}
	return strings.TrimSpace(strings.TrimPrefix(string(token), "\ufeff")), err
}

// Enroll loads a member's identity from dir. If there is none, it joins the cluster at server
// (host:port) with the token and saves the result. It tries once. An error that is rpc.Denied
// means that the token is missing, wrong or for another cluster, so trying again cannot help.
func Enroll(ctx context.Context, role Role, dir, server, token string) (*Identity, error) {
	token = strings.TrimSpace(token)
	id, err := Load(dir)
	switch {
	case err == nil:
		if pin, err := pinOf(token); err == nil && pin.authority != digest(id.authority.Raw) {
			return nil, rpc.Errorf(rpc.Denied, "%s belongs to cluster %s, and the join token is for another", dir, id.ClusterID)
		}
		return id, nil
	case !errors.Is(err, fs.ErrNotExist):
		return nil, err
	case token == "":
		return nil, rpc.Errorf(rpc.Denied, "this %s has not joined a cluster, and no join token was given", role)
	}
	key, err := newKey()
	if err != nil {
		return nil, err
	}
	reply, err := join(ctx, role, key, server, token)
	if err != nil {
		return nil, fmt.Errorf("join the cluster at %s: %w", server, err)
	}
	if id, err = newIdentity(reply.Authority, reply.Certificate, key); err != nil {
		return nil, err
	}
	if err = id.Require(reply.Trust, dir); err == nil {
		err = id.Save(dir)
	}
	if err != nil {
		return nil, fmt.Errorf("save the %s's identity: %w", role, err)
	}
	return id, nil
}

func join(ctx context.Context, role Role, key *ecdsa.PrivateKey, server, token string) (JoinReply, error) {
	pin, err := pinOf(token)
	if err != nil {
		return JoinReply{}, err
	}
	csr, err := requestFor(key)
	if err != nil {
		return JoinReply{}, err
	}
	transport := &http.Transport{DisableKeepAlives: true, DialContext: (&net.Dialer{Timeout: dialTimeout}).DialContext, TLSClientConfig: &tls.Config{
		MinVersion:         tls.VersionTLS13,
		ServerName:         serverName(Node, ""),
		InsecureSkipVerify: true, //nolint:gosec // VerifyConnection checks the chain against the token's pin
		VerifyConnection:   func(cs tls.ConnectionState) error { return verifyPinned(cs.PeerCertificates, pin) },
	}}
	client := rpc.Client{HTTP: &http.Client{Transport: transport, Timeout: joinTimeout}, Base: "https://" + server, MaxReplyBytes: 64 << 10}
	return Join.Call(ctx, client, JoinRequest{Token: token, Role: role, Request: csr})
}

func verifyPinned(chain []*x509.Certificate, p pin) error {
	authority := chain[len(chain)-1]
	if digest(authority.Raw) != p.authority {
		return rpc.Errorf(rpc.Denied, "the join token is for another cluster")
	}
	roots := x509.NewCertPool()
	roots.AddCert(authority)
	if _, err := chain[0].Verify(x509.VerifyOptions{Roots: roots, DNSName: serverName(Node, "")}); err != nil || p.endorser == "" {
		return err
	}
	switch endorser := endorserOf(chain[0]); {
	case endorser == nil:
		return errors.New("the node has no endorsement") // one that was just upgraded is about to get it
	case digest(endorser) != p.endorser:
		return rpc.Errorf(rpc.Denied, "the join token was made under another secrets.key than the node's; `warren cluster token` makes a new one")
	}
	return nil
}

// TokenIDLength is the number of hex digits of a join token's SHA-256 that make its ID.
const TokenIDLength = 16

// TokenID returns the ID of a join token, which is no secret. Given an ID, it returns that.
func TokenID(token string) string {
	if !strings.HasPrefix(token, tokenPrefix+"-") {
		return token
	}
	return digest([]byte(token))[:TokenIDLength]
}
