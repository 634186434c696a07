package pki

import (
	"crypto/ecdsa"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"

	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/jsonfile"
)

const (
	identityFile    = "identity.json"
	identityVersion = 1
)

// Identity is one member's key and certificate, and the authority that it trusts.
type Identity struct {
	// Name is unique in the cluster, and made of lower-case letters and digits.
	Name      string
	ClusterID string
	// Removed, if set, names the members whose certificates no longer count. Set it before use.
	Removed func(name string) bool
	// AdmitUnendorsedHost, if set, judges a host that has no endorsement, but the key that its name was made from.
	// Set it before use.
	AdmitUnendorsedHost func(name string) error

	authority *x509.Certificate
	roots     *x509.CertPool
	key       *ecdsa.PrivateKey
	cert      atomic.Pointer[tls.Certificate]
	trust     atomic.Pointer[requiredTrust]
	requiring sync.Mutex
}

type storedIdentity struct {
	Version     int    `json:"version"`
	Authority   []byte `json:"authority"`
	Certificate []byte `json:"certificate"`
	Key         []byte `json:"key"`
}

func newIdentity(authorityDER, certDER []byte, key *ecdsa.PrivateKey) (*Identity, error) {
	authority, err := x509.ParseCertificate(authorityDER)
	if err != nil {
		return nil, fmt.Errorf("parse the cluster's certificate: %w", err)
	}
	id := &Identity{ClusterID: authority.Subject.CommonName, authority: authority, roots: x509.NewCertPool(), key: key}
	id.roots.AddCert(authority)
	if err := id.setCertificate(certDER); err != nil {
		return nil, err
	}
	id.Name = id.leaf().Subject.CommonName
	return id, nil
}

func (id *Identity) leaf() *x509.Certificate { return id.cert.Load().Leaf }

// setCertificate takes effect for new connections, also in configurations that were made earlier.
func (id *Identity) setCertificate(der []byte) error {
	leaf, err := x509.ParseCertificate(der)
	if err != nil {
		return fmt.Errorf("parse the member's certificate: %w", err)
	}
	if err := leaf.CheckSignatureFrom(id.authority); err != nil {
		return fmt.Errorf("the certificate is not from this cluster: %w", err)
	}
	if !id.key.PublicKey.Equal(leaf.PublicKey) {
		return errors.New("the key does not match the certificate")
	}
	// The chain includes the authority, which a joining member knows only by its digest.
	id.cert.Store(&tls.Certificate{Certificate: [][]byte{der, id.authority.Raw}, PrivateKey: id.key, Leaf: leaf})
	return nil
}

// Load reads the identity that Save wrote. If there is none, the error is fs.ErrNotExist.
func Load(dir string) (*Identity, error) {
	path := filepath.Join(dir, identityFile)
	var stored storedIdentity
	if err := jsonfile.ReadVersion(path, &stored, &stored.Version, identityVersion); err != nil {
		return nil, err
	}
	key, err := x509.ParseECPrivateKey(stored.Key)
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	id, err := newIdentity(stored.Authority, stored.Certificate, key)
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	if err := id.loadTrust(dir); err != nil {
		return nil, err
	}
	return id, nil
}

// Save writes the identity to one file in dir, which only its owner can read.
func (id *Identity) Save(dir string) error {
	key, err := x509.MarshalECPrivateKey(id.key)
	if err != nil {
		return fmt.Errorf("encode the key: %w", err)
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	return jsonfile.Write(filepath.Join(dir, identityFile), storedIdentity{identityVersion, id.authority.Raw, id.leaf().Raw, key}, 0o600)
}

func (id *Identity) config() *tls.Config {
	return &tls.Config{
		MinVersion:           tls.VersionTLS13,
		GetCertificate:       func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return id.cert.Load(), nil },
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return id.cert.Load(), nil },
		RootCAs:              id.roots,
		ClientCAs:            id.roots,
	}
}

// ServerTLS is for a listener that admits only control-plane nodes.
func (id *Identity) ServerTLS() *tls.Config {
	c := id.config()
	c.ClientAuth = tls.RequireAndVerifyClientCert
	c.VerifyConnection = func(cs tls.ConnectionState) error {
		_, err := id.Admit(&cs, Node)
		return err
	}
	return c
}

// ClusterTLS is for a node's cluster listener. It also admits clients without a certificate, so
// that they can join: every other handler must ask Admit.
func (id *Identity) ClusterTLS() *tls.Config {
	c := id.config()
	c.ClientAuth = tls.VerifyClientCertIfGiven
	return c
}

// ClientTLS is for a client that trusts only control-plane nodes, at any address.
func (id *Identity) ClientTLS() *tls.Config { return id.clientOf(Node, "") }

// NodeTLS is for a client that trusts only the named node, at any address.
func (id *Identity) NodeTLS(name string) *tls.Config { return id.clientOf(Node, name) }

// HostTLS is for a client that trusts only the named host, at any address.
func (id *Identity) HostTLS(name string) *tls.Config { return id.clientOf(Host, name) }

func (id *Identity) clientOf(role Role, name string) *tls.Config {
	c := id.config()
	c.ServerName = serverName(role, name)
	c.VerifyConnection = func(cs tls.ConnectionState) error {
		if _, err := id.Admit(&cs, role); err != nil {
			// Drop the code rpc.Denied, which callers would take for the server's refusal of this client.
			return errors.New(err.Error())
		}
		return nil
	}
	return c
}

// Admit returns the name of the connection's other end, if it has proved that it has the role, has not been
// removed, and meets what Require was given. The error is rpc.Denied, or AdmitUnendorsedHost's. Connections outlast
// removals, so ask for each request.
func (id *Identity) Admit(cs *tls.ConnectionState, role Role) (string, error) {
	if cs == nil || len(cs.VerifiedChains) == 0 || roleOf(cs.VerifiedChains[0][0]) != role {
		return "", rpc.Errorf(rpc.Denied, "this call needs a %s's certificate", role)
	}
	name := cs.VerifiedChains[0][0].Subject.CommonName
	if id.Removed != nil && id.Removed(name) {
		return "", rpc.Errorf(rpc.Denied, "%s %s was removed from the cluster", role, name)
	}
	if err := id.CheckTrust(cs.VerifiedChains[0][0]); err != nil {
		return "", err
	}
	return name, nil
}

func roleOf(cert *x509.Certificate) Role {
	if units := cert.Subject.OrganizationalUnit; len(units) == 1 {
		return Role(units[0])
	}
	return ""
}
