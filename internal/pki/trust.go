package pki

import (
	"crypto/ed25519"
	"crypto/x509"
	"encoding/hex"
	"errors"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"sync"

	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/jsonfile"
)

// The authority's key is in every backup, so its signature alone proves little. An endorsement is a second
// signature in a certificate, over the member's role, name and key. It is made by the endorser, a key that is
// in no backup, and it does not expire. Programs that know nothing of it ignore it.

const (
	// endorsementScheme is that of a URI among the certificate's names, which holds the endorser's public key
	// and its signature.
	endorsementScheme = "warren-endorsement-1"

	trustFile    = "trust.json"
	trustVersion = 1
)

// Trust says which of the authority's certificates count. It is part of stored formats.
type Trust struct {
	Endorser ed25519.PublicKey `json:"endorser"`
	// NodeKeys has the KeyDigest of each node that was a member already. Those need no endorsement.
	NodeKeys []string `json:"node_keys,omitempty"`
}

type storedTrust struct {
	Version int `json:"version"`
	Trust
}

// requiredTrust is the Trust that an Identity goes by.
type requiredTrust struct {
	Trust
	path string
	// endorsed has the claims whose endorsement has been checked, which is too slow to do for each request.
	endorsed sync.Map
}

// claimOf returns what an endorsement signs. The key is in PKIX form.
func claimOf(role Role, name string, key []byte) []byte {
	return append([]byte(string(role)+"\x00"+name+"\x00"), key...)
}

func claimIn(cert *x509.Certificate) []byte {
	return claimOf(roleOf(cert), cert.Subject.CommonName, cert.RawSubjectPublicKeyInfo)
}

func endorse(endorser ed25519.PrivateKey, claim []byte) *url.URL {
	return &url.URL{Scheme: endorsementScheme, Opaque: hex.EncodeToString(slices.Concat(publicOf(endorser), ed25519.Sign(endorser, claim)))}
}

func publicOf(endorser ed25519.PrivateKey) []byte { return endorser[ed25519.SeedSize:] }

// endorsementIn returns the two parts of a certificate's endorsement unchecked, or nil.
func endorsementIn(cert *x509.Certificate) (endorser ed25519.PublicKey, signature []byte) {
	if len(cert.URIs) != 1 || cert.URIs[0].Scheme != endorsementScheme {
		return nil, nil
	}
	raw, err := hex.DecodeString(cert.URIs[0].Opaque)
	if err != nil || len(raw) != ed25519.PublicKeySize+ed25519.SignatureSize {
		return nil, nil
	}
	return raw[:ed25519.PublicKeySize], raw[ed25519.PublicKeySize:]
}

// endorserOf returns the key that has endorsed the certificate, or nil.
func endorserOf(cert *x509.Certificate) ed25519.PublicKey {
	if endorser, signature := endorsementIn(cert); endorser != nil && ed25519.Verify(endorser, claimIn(cert), signature) {
		return endorser
	}
	return nil
}

// Endorsed reports whether the member's own certificate has an endorsement.
func (id *Identity) Endorsed() bool { return endorserOf(id.leaf()) != nil }

// KeyDigest identifies the member's key.
func (id *Identity) KeyDigest() string { return digest(id.leaf().RawSubjectPublicKeyInfo) }

// Require makes Admit go by the trust or, if that is nil, by the authority alone. It saves that in dir, for Load.
func (id *Identity) Require(t *Trust, dir string) error {
	id.requiring.Lock()
	defer id.requiring.Unlock()
	switch was, path := id.trust.Load(), filepath.Join(dir, trustFile); {
	case t == nil && was == nil, t != nil && was != nil && reflect.DeepEqual(*t, was.Trust):
		return nil
	case t == nil:
		if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		id.trust.Store(nil)
	default:
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return err
		}
		if err := jsonfile.Write(path, storedTrust{trustVersion, *t}, 0o600); err != nil {
			return err
		}
		id.trust.Store(&requiredTrust{Trust: *t, path: path})
	}
	return nil
}

func (id *Identity) loadTrust(dir string) error {
	var stored storedTrust
	path := filepath.Join(dir, trustFile)
	if err := jsonfile.ReadVersion(path, &stored, &stored.Version, trustVersion); errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	id.trust.Store(&requiredTrust{Trust: stored.Trust, path: path})
	return nil
}

// FoundEndorsed reports whether CheckTrust has seen that the member has the endorsement that Require asks for.
func (id *Identity) FoundEndorsed(cert *x509.Certificate) (found bool) {
	if t := id.trust.Load(); t != nil {
		_, found = t.endorsed.Load(string(claimIn(cert)))
	}
	return found
}

// CheckTrust refuses a certificate of the authority's that does not count.
func (id *Identity) CheckTrust(cert *x509.Certificate) error {
	t := id.trust.Load()
	if t == nil {
		return nil
	}
	claim := string(claimIn(cert))
	if _, ok := t.endorsed.Load(claim); ok {
		return nil
	}
	role, name, key := roleOf(cert), cert.Subject.CommonName, cert.RawSubjectPublicKeyInfo
	if role == Node && slices.Contains(t.NodeKeys, digest(key)) {
		return nil
	}
	// After a restore without the key, every host has another endorser, whose signature is not worth checking.
	if named, _ := endorsementIn(cert); named.Equal(t.Endorser) && endorserOf(cert) != nil {
		t.endorsed.Store(claim, true)
		return nil
	}
	switch {
	case role == Host && name == nameOf(Host, key) && id.AdmitUnendorsedHost != nil:
		return id.AdmitUnendorsedHost(name)
	case roleOf(id.leaf()) == Host:
		return rpc.Errorf(rpc.Denied, "%s %s lacks the cluster's endorsement; if the cluster was restored without its secrets.key, "+
			"stop hostd, delete %s and start it", role, name, t.path)
	}
	return rpc.Errorf(rpc.Denied, "%s %s lacks the cluster's endorsement; it must join anew, with a token and an empty data directory", role, name)
}
