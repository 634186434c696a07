package pki

import (
	"crypto/ed25519"
	"crypto/x509"
	"testing"

	"github.com/warren-vm/warren/testkit/ensure"
)

func TestWhomARenewalEndorses(t *testing.T) {
	a := ensure.Value(NewAuthority("c1"))
	key := ensure.Value(newKey())
	own, other := ensure.Value(requestFor(key)), ensure.Value(requestFor(ensure.Value(newKey())))
	name := nameOf(Host, ensure.Value(x509.MarshalPKIXPublicKey(&key.PublicKey)))
	issue := func() *x509.Certificate {
		return ensure.Value(x509.ParseCertificate(ensure.Value(a.sign(Host, name, &key.PublicKey, nil))))
	}
	plain := issue()
	a.Endorser = ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))
	endorsed := issue()
	for what, c := range map[string]struct {
		recorded bool
		held     *x509.Certificate
		request  []byte
		want     bool
	}{
		"a recorded host":                    {true, plain, own, true},
		"another key under its name":         {true, plain, other, false},
		"a host without a record":            {false, plain, own, false},
		"one whose certificate is not known": {false, nil, own, false},
		"an endorsed host without a record":  {false, endorsed, own, true},
		"another key of an endorsed host":    {false, endorsed, other, false},
	} {
		reply := ensure.Value(a.RenewHost(name, c.recorded, c.held, RenewRequest{Request: c.request}))
		if got := endorserOf(ensure.Value(x509.ParseCertificate(reply.Certificate))) != nil; got != c.want {
			t.Errorf("%s is endorsed: %v", what, got)
		}
	}
}
