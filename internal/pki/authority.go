// Package pki gives a cluster's nodes and hosts their identities for mutual TLS.
//
// A cluster has one certificate authority. Each certificate names a role and a member, and carries
// no network address, so members can move. A member joins with a token that both proves its right
// to join and pins the authority, so the token is never sent to a stranger. It keeps its key and
// its name for life, and has its certificate renewed. A Trust says which of the authority's
// certificates count.
package pki

import (
	"cmp"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/hex"
	"errors"
	"fmt"
	"net/url"
	"time"
)

// Role says what a member of the cluster is.
type Role string

// The roles.
const (
	Node Role = "node" // of the control plane
	Host Role = "host"
)

// DefaultLifetime is how long a member's certificate is valid.
const DefaultLifetime = 30 * 24 * time.Hour

const (
	validity = 20 * 365 * 24 * time.Hour
	// clockSkew is how far behind the authority's clock a member's may be.
	clockSkew = 7 * 24 * time.Hour
)

// serverName is the TLS name of one member or, if name is empty, of any member in the role.
func serverName(role Role, name string) string {
	if name != "" {
		name += "."
	}
	return name + string(role) + ".warren.internal"
}

// Authority signs a cluster's certificates.
type Authority struct {
	// Lifetime is that of the certificates that it signs. Zero means DefaultLifetime.
	Lifetime time.Duration
	// Endorser, if set, endorses those certificates, and new tokens name it.
	Endorser ed25519.PrivateKey

	cert *x509.Certificate
	key  *ecdsa.PrivateKey
}

// NewAuthority makes the authority of a new cluster.
func NewAuthority(clusterID string) (*Authority, error) {
	key, err := newKey()
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject:               pkix.Name{CommonName: clusterID, Organization: []string{"Warren"}},
		NotBefore:             time.Now().Add(-clockSkew),
		NotAfter:              time.Now().Add(validity),
		KeyUsage:              x509.KeyUsageCertSign,
		BasicConstraintsValid: true,
		IsCA:                  true,
		MaxPathLenZero:        true,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, fmt.Errorf("make the cluster's certificate: %w", err)
	}
	cert, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, fmt.Errorf("parse the cluster's certificate: %w", err)
	}
	return &Authority{cert: cert, key: key}, nil
}

// ParseAuthority reverses Marshal.
func ParseAuthority(certDER, keyDER []byte) (*Authority, error) {
	cert, err := x509.ParseCertificate(certDER)
	if err != nil {
		return nil, fmt.Errorf("parse the cluster's certificate: %w", err)
	}
	key, err := x509.ParseECPrivateKey(keyDER)
	if err != nil {
		return nil, fmt.Errorf("parse the cluster's key: %w", err)
	}
	if !key.PublicKey.Equal(cert.PublicKey) {
		return nil, errors.New("the cluster's key does not match its certificate")
	}
	return &Authority{cert: cert, key: key}, nil
}

// Marshal returns the authority's certificate and its secret key.
func (a *Authority) Marshal() (certDER, keyDER []byte, err error) {
	keyDER, err = x509.MarshalECPrivateKey(a.key)
	return a.cert.Raw, keyDER, err
}

// ClusterID returns the ID that NewAuthority was given.
func (a *Authority) ClusterID() string { return a.cert.Subject.CommonName }

// Issue makes a key and a certificate for a member in this process.
func (a *Authority) Issue(role Role, name string) (*Identity, error) {
	key, err := newKey()
	if err != nil {
		return nil, err
	}
	der, err := a.sign(role, name, &key.PublicKey, nil)
	if err != nil {
		return nil, err
	}
	return newIdentity(a.cert.Raw, der, key)
}

// sign keeps the endorsement that the member has, if any, unless it can make one.
func (a *Authority) sign(role Role, name string, key *ecdsa.PublicKey, endorsement []*url.URL) ([]byte, error) {
	if a.Endorser != nil {
		info, err := x509.MarshalPKIXPublicKey(key)
		if err != nil {
			return nil, fmt.Errorf("encode the key of %s %s: %w", role, name, err)
		}
		endorsement = []*url.URL{endorse(a.Endorser, claimOf(role, name, info))}
	}
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject:     pkix.Name{CommonName: name, OrganizationalUnit: []string{string(role)}},
		DNSNames:    []string{serverName(role, ""), serverName(role, name)},
		URIs:        endorsement,
		NotBefore:   time.Now().Add(-clockSkew),
		NotAfter:    time.Now().Add(cmp.Or(a.Lifetime, DefaultLifetime)),
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}, a.cert, key, a.key)
	if err != nil {
		return nil, fmt.Errorf("sign the certificate of %s %s: %w", role, name, err)
	}
	return der, nil
}

func newKey() (*ecdsa.PrivateKey, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, fmt.Errorf("make a key: %w", err)
	}
	return key, nil
}

func digest(b []byte) string {
	sum := sha256.Sum256(b)
	return hex.EncodeToString(sum[:])
}
