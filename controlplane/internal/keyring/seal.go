package keyring

import (
	"bytes"
	"crypto/cipher"
	"crypto/ed25519"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"

	"golang.org/x/crypto/chacha20poly1305"

	"github.com/warren-vm/warren/controlplane/internal/ids"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/pki"
)

// An encrypted value is sealVersion, a nonce, and the output of XChaCha20-Poly1305.
const sealVersion = 1

// ErrUnreadable means that a value is damaged, or was encrypted with another key or for another place.
var ErrUnreadable = errors.New("it cannot be decrypted with the cluster's key")

func mac(key []byte, parts ...[]byte) []byte {
	h := hmac.New(sha256.New, key)
	for _, part := range parts {
		h.Write(part)
	}
	return h.Sum(nil)
}

func (k Key) cipher() cipher.AEAD {
	aead, _ := chacha20poly1305.NewX(mac(k[:], []byte("cipher"))) // the size is right
	return aead
}

// Endorser returns the key that endorses the certificates of nodes and hosts.
func (k Key) Endorser() ed25519.PrivateKey {
	return ed25519.NewKeyFromSeed(mac(k[:], []byte("endorser")))
}

// Sign returns a signature of the text that every node can repeat, and that a backup's holder cannot. A node that
// lacks the cluster's key signs with one that lasts until it restarts.
func (r *Ring) Sign(text string) []byte {
	k, err := r.Current()
	if err != nil {
		k = r.standIn
	}
	return mac(mac(k[:], []byte("signature")), []byte(text))
}

// Seal encrypts a value for one place in the state, and it opens for no other. The nonce follows from both, so
// a request that is repeated has the same bytes, and can be recognised.
func (k Key) Seal(place string, value []byte) []byte {
	placeSum := sha256.Sum256([]byte(place))
	nonce := mac(mac(k[:], []byte("nonce")), placeSum[:], value)[:chacha20poly1305.NonceSizeX]
	return k.cipher().Seal(append([]byte{sealVersion}, nonce...), nonce, value, []byte(place))
}

// Open reverses Seal. The error is ErrUnreadable.
func (k Key) Open(place string, sealed []byte) ([]byte, error) {
	const n = chacha20poly1305.NonceSizeX
	if rest, ok := bytes.CutPrefix(sealed, []byte{sealVersion}); ok && len(rest) >= n {
		if value, err := k.cipher().Open(nil, rest[:n], rest[n:], []byte(place)); err == nil {
			return value, nil
		}
	}
	return nil, ErrUnreadable
}

// The places are part of the stored format.
const proxyKeyPlace = "proxy authority"

func loginPlace(l state.RegistryLogin) string { return "login " + l.Team + " " + l.Registry }

// SecretPlace is the place of a secret's value.
func SecretPlace(s state.Secret) string { return "secret " + s.Team + " " + s.ID }

// PasswordPlace is the place of a SOCKS5 proxy's password.
func PasswordPlace(team string, p state.Proxy) string { return "proxy " + team + " " + p.Address }

// SealLogin leaves only the username in plain text.
func (k Key) SealLogin(l state.RegistryLogin) state.RegistryLogin {
	plain, _ := json.Marshal(l.Login) // it has only strings
	l.Login, l.Sealed = hostrpc.RegistryLogin{Username: l.Login.Username}, k.Seal(loginPlace(l), plain)
	return l
}

// OpenLogin returns the credentials of a stored login, which may be the zero value.
func (r *Ring) OpenLogin(l state.RegistryLogin) (login hostrpc.RegistryLogin, _ error) {
	if l.Sealed == nil {
		return l.Login, nil
	}
	k, err := r.Current()
	if err != nil {
		return login, err
	}
	plain, err := k.Open(loginPlace(l), l.Sealed)
	if err != nil {
		return login, fmt.Errorf("read the login for %s: %w", l.Registry, err)
	}
	return login, json.Unmarshal(plain, &login)
}

// Adoption returns the command that makes k the key of a cluster that has none.
func (k Key) Adoption(view state.View) (c state.SetSecretsKey, _ error) {
	authority, err := pki.NewProxyAuthority(ids.New(ids.Cluster))
	if err != nil {
		return c, err
	}
	cert, secret, err := authority.Marshal()
	c.Key = state.SecretsKey{ID: k.ID(), Team: state.SystemTeam, ProxyAuthority: cert, ProxyKey: k.Seal(proxyKeyPlace, secret)}
	for l := range view.Secrets().PlainLogins() {
		c.Logins = append(c.Logins, k.SealLogin(l))
	}
	return c, err
}

// ProxyAuthority returns the authority that guests trust.
func (r *Ring) ProxyAuthority() (*pki.Authority, error) {
	k, err := r.Current()
	if err != nil {
		return nil, err
	}
	record, _ := r.store.View().Secrets().Key()
	secret, err := k.Open(proxyKeyPlace, record.ProxyKey)
	if err != nil {
		return nil, fmt.Errorf("read the key of the proxy's authority: %w", err)
	}
	return pki.ParseAuthority(record.ProxyAuthority, secret)
}
