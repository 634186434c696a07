package pki

import (
	"crypto/ecdsa"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/warren-vm/warren/internal/atomicfile"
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

	authority *x509.Certificate
	roots     *x509.CertPool
	key       *ecdsa.PrivateKey
	cert      tls.Certificate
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
	leaf, err := x509.ParseCertificate(certDER)
	if err != nil {
		return nil, fmt.Errorf("parse the member's certificate: %w", err)
	}
	if err := leaf.CheckSignatureFrom(authority); err != nil {
		return nil, fmt.Errorf("the certificate is not from this cluster: %w", err)
	}
	if !key.PublicKey.Equal(leaf.PublicKey) {
		return nil, errors.New("the key does not match the certificate")
	}
	roots := x509.NewCertPool()
	roots.AddCert(authority)
	return &Identity{
		Name:      leaf.Subject.CommonName,
		ClusterID: authority.Subject.CommonName,
		authority: authority,
		roots:     roots,
		key:       key,
		// The chain includes the authority, which a joining host knows only by its digest.
		cert: tls.Certificate{Certificate: [][]byte{certDER, authorityDER}, PrivateKey: key, Leaf: leaf},
	}, nil
}

// Load reads the identity that Save wrote. If there is none, the error is fs.ErrNotExist.
func Load(dir string) (*Identity, error) {
	path := filepath.Join(dir, identityFile)
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var stored storedIdentity
	if err := json.Unmarshal(data, &stored); err != nil {
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	if stored.Version != identityVersion {
		return nil, fmt.Errorf("%s has format version %d, and this release reads %d", path, stored.Version, identityVersion)
	}
	key, err := x509.ParseECPrivateKey(stored.Key)
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	id, err := newIdentity(stored.Authority, stored.Certificate, key)
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	return id, nil
}

// Save writes the identity to one file in dir, which only its owner can read.
func (id *Identity) Save(dir string) error {
	key, err := x509.MarshalECPrivateKey(id.key)
	if err != nil {
		return fmt.Errorf("encode the key: %w", err)
	}
	data, err := json.Marshal(storedIdentity{identityVersion, id.authority.Raw, id.cert.Leaf.Raw, key})
	if err != nil {
		return fmt.Errorf("encode the identity: %w", err)
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	return atomicfile.Write(filepath.Join(dir, identityFile), data, 0o600)
}

func (id *Identity) config() *tls.Config {
	return &tls.Config{
		MinVersion:   tls.VersionTLS13,
		Certificates: []tls.Certificate{id.cert},
		RootCAs:      id.roots,
		ClientCAs:    id.roots,
	}
}

// ServerTLS is for a listener that admits only control-plane nodes.
func (id *Identity) ServerTLS() *tls.Config {
	c := id.config()
	c.ClientAuth = tls.RequireAndVerifyClientCert
	c.VerifyConnection = func(cs tls.ConnectionState) error {
		if _, ok := Peer(&cs, Node); !ok {
			return errors.New("the client is not a control-plane node")
		}
		return nil
	}
	return c
}

// ClusterTLS is for a node's cluster listener. It also admits clients without a certificate, so
// that they can join: every other handler must ask Peer.
func (id *Identity) ClusterTLS() *tls.Config {
	c := id.config()
	c.ClientAuth = tls.VerifyClientCertIfGiven
	return c
}

// ClientTLS is for a client that trusts only control-plane nodes, at any address.
func (id *Identity) ClientTLS() *tls.Config {
	c := id.config()
	c.ServerName = serverName(Node, "")
	return c
}

// HostTLS is for a client that trusts only the named host, at any address.
func (id *Identity) HostTLS(name string) *tls.Config {
	c := id.config()
	c.ServerName = serverName(Host, name)
	return c
}

// Peer returns the name of the connection's other end, if it has proved that it has the role.
func Peer(cs *tls.ConnectionState, role Role) (name string, ok bool) {
	if cs == nil || len(cs.VerifiedChains) == 0 {
		return "", false
	}
	subject := cs.VerifiedChains[0][0].Subject
	if len(subject.OrganizationalUnit) != 1 || subject.OrganizationalUnit[0] != string(role) {
		return "", false
	}
	return subject.CommonName, true
}
