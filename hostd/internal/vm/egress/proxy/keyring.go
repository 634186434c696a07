package proxy

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// keyWait is how long a guest waits for what the control plane has not given yet.
const keyWait = 15 * time.Second

// Keyring holds the secrets of a host's guests, and signs the certificates that they see. It writes
// nothing anywhere, and is safe for concurrent use.
type Keyring struct {
	issuerKey, serverKey *ecdsa.PrivateKey
	given                await.Signal

	mu      sync.RWMutex
	secrets map[hostrpc.SecretRef]hostrpc.Secret
	// issuers has issuerKey's certificate, by the authority that signed it.
	issuers map[string]*x509.Certificate
}

// NewKeyring makes new keys.
func NewKeyring() (*Keyring, error) {
	issuerKey, err1 := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	serverKey, err2 := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	return &Keyring{
		issuerKey: issuerKey, serverKey: serverKey,
		secrets: map[hostrpc.SecretRef]hostrpc.Secret{}, issuers: map[string]*x509.Certificate{},
	}, errors.Join(err1, err2)
}

// Key returns what the control plane is to certify.
func (k *Keyring) Key() hostrpc.ProxyKey {
	der, _ := x509.MarshalPKIXPublicKey(k.issuerKey.Public()) // it knows the type
	return hostrpc.ProxyKey{PublicKey: der}
}

// NeedsCertificate reports whether Key has no certificate from the authority, or one that is due for renewal.
func (k *Keyring) NeedsCertificate(authority []byte) bool {
	k.mu.RLock()
	defer k.mu.RUnlock()
	c := k.issuers[string(authority)]
	return c == nil || time.Since(c.NotBefore) > c.NotAfter.Sub(c.NotBefore)/3
}

// SetCertificate takes the certificate of Key.
func (k *Keyring) SetCertificate(c hostrpc.ProxyCertificate) error {
	issuer, err := x509.ParseCertificate(c.Certificate)
	if err != nil {
		return fmt.Errorf("read the proxy's certificate: %w", err)
	}
	if !k.issuerKey.PublicKey.Equal(issuer.PublicKey) {
		return errors.New("the certificate is for the key of an earlier proxy")
	}
	defer k.given.Raise()
	k.mu.Lock()
	defer k.mu.Unlock()
	k.issuers[string(c.Authority)] = issuer
	return nil
}

// SetSecret adds or replaces a secret. The next request that needs it has the new value.
func (k *Keyring) SetSecret(s hostrpc.Secret) {
	defer k.given.Raise()
	k.mu.Lock()
	defer k.mu.Unlock()
	k.secrets[s.SecretRef] = s
}

// Revision returns that of a secret, or "" if the keyring does not have it.
func (k *Keyring) Revision(ref hostrpc.SecretRef) string {
	k.mu.RLock()
	defer k.mu.RUnlock()
	return k.secrets[ref].Revision
}

// Forget removes a secret.
func (k *Keyring) Forget(ref hostrpc.SecretRef) {
	k.mu.Lock()
	defer k.mu.Unlock()
	delete(k.secrets, ref)
}

// await returns once found, which it calls under the lock, reports true.
func (k *Keyring) await(ctx context.Context, found func() bool) error {
	for deadline := time.Now().Add(keyWait); ; {
		given := k.given.Next()
		k.mu.RLock()
		ok := found()
		k.mu.RUnlock()
		if ok {
			return nil
		}
		select {
		case <-given:
		case <-time.After(time.Until(deadline)):
			return errNotGiven
		case <-ctx.Done():
			return errNotGiven
		}
	}
}

func (k *Keyring) secret(ctx context.Context, ref hostrpc.SecretRef) (s hostrpc.Secret, err error) {
	err = k.await(ctx, func() (ok bool) { s, ok = k.secrets[ref]; return ok })
	return s, err
}

// certificate returns one for that name alone, so that a client reuses its connection for no other.
func (k *Keyring) certificate(ctx context.Context, authority []byte, name string) (tls.Certificate, error) {
	var issuer *x509.Certificate
	if err := k.await(ctx, func() bool { issuer = k.issuers[string(authority)]; return issuer != nil }); err != nil {
		return tls.Certificate{}, err
	}
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject: pkix.Name{Organization: []string{"Warren's egress proxy"}}, DNSNames: []string{name},
		NotBefore: issuer.NotBefore, NotAfter: issuer.NotAfter, BasicConstraintsValid: true,
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}, issuer, k.serverKey.Public(), k.issuerKey)
	return tls.Certificate{Certificate: [][]byte{der, issuer.Raw}, PrivateKey: k.serverKey}, err
}
