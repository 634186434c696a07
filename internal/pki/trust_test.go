package pki

import (
	"bytes"
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"testing"

	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/testkit/ensure"
)

func TestAnEndorsementCountsOnlyForItsMember(t *testing.T) {
	a, dir := ensure.Value(NewAuthority("c1")), t.TempDir()
	a.Endorser = ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))
	judge, member := ensure.Value(a.Issue(Node, "n1")), ensure.Value(a.Issue(Node, "n2"))
	ensure.NoError(t, judge.Require(&Trust{Endorser: publicOf(a.Endorser)}, dir), judge.Save(dir))
	judge = ensure.Value(Load(dir))
	admit := func(cert *x509.Certificate) error {
		_, err := judge.Admit(&tls.ConnectionState{VerifiedChains: [][]*x509.Certificate{{cert}}}, roleOf(cert))
		return err
	}

	// A node that has lost the key for secrets keeps its endorsement, and so can fetch that key again.
	a.Endorser = nil
	ensure.NoError(t, member.RenewFrom(a, t.TempDir()))
	ensure.NoError(t, admit(member.leaf()))

	own, copied := &member.key.PublicKey, member.leaf().URIs
	others := [][]byte{
		ensure.Value(a.sign(Node, "n2", &ensure.Value(newKey()).PublicKey, copied)),
		ensure.Value(a.sign(Node, "n3", own, copied)),
		ensure.Value(a.sign(Host, "n2", own, copied)),
	}
	a.Endorser = ed25519.NewKeyFromSeed(bytes.Repeat([]byte{1}, ed25519.SeedSize))
	for _, der := range append(others, ensure.Value(a.Issue(Node, "n2")).leaf().Raw) {
		ensure.Error(t, admit(ensure.Value(x509.ParseCertificate(der))), rpc.Denied, "endorsement")
	}
}
