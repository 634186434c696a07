package pki

import (
	"crypto/ecdsa"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"time"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// NewProxyAuthority makes the authority that guests trust for the names whose TLS their host's proxy opens. No
// member of the cluster trusts it. The name sets it apart from those of other clusters.
func NewProxyAuthority(name string) (*Authority, error) {
	key, err := newKey()
	if err != nil {
		return nil, err
	}
	template := proxyTemplate("Warren egress authority "+name, validity)
	template.MaxPathLen = 1
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, fmt.Errorf("make the certificate of the proxy's authority: %w", err)
	}
	cert, err := x509.ParseCertificate(der)
	return &Authority{cert: cert, key: key}, err
}

func proxyTemplate(name string, life time.Duration) *x509.Certificate {
	return &x509.Certificate{
		Subject:   pkix.Name{CommonName: name, Organization: []string{"Warren"}},
		NotBefore: time.Now().Add(-clockSkew), NotAfter: time.Now().Add(life),
		KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign, BasicConstraintsValid: true, IsCA: true,
	}
}

// SignProxy lets a host's key, in PKIX form, sign servers' names for DefaultLifetime. It returns the host's
// certificate and the authority's.
func (a *Authority) SignProxy(host string, publicKey []byte) (certDER, authorityDER []byte, _ error) {
	parsed, _ := x509.ParsePKIXPublicKey(publicKey)
	key, ok := parsed.(*ecdsa.PublicKey)
	if !ok {
		return nil, nil, rpc.Errorf(rpc.Invalid, "the proxy's key is not an ECDSA key in PKIX form")
	}
	template := proxyTemplate("Warren egress proxy "+host, DefaultLifetime)
	template.MaxPathLenZero, template.ExtKeyUsage = true, []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}
	der, err := x509.CreateCertificate(rand.Reader, template, a.cert, key, a.key)
	if err != nil {
		return nil, nil, fmt.Errorf("sign the proxy's certificate of host %s: %w", host, err)
	}
	return der, a.cert.Raw, nil
}
