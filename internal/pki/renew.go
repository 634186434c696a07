package pki

import (
	"context"
	"crypto/x509"
	"fmt"
	"net/url"
	"time"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Renew is served by the control plane, to hosts whose certificate is still valid.
const Renew rpc.Method[RenewRequest, JoinReply] = "/control/v1/renew"

// RenewRequest is the argument of Renew.
type RenewRequest struct {
	// Request is as in JoinRequest.
	Request []byte `json:"request"`
}

// RenewHost signs a new certificate for a host that has proved its name. There are times when the authority's key is
// enough for that, so it endorses only a host that the cluster has recorded, for the key that the name was made from.
// Any other keeps the endorsement of held, its present certificate, which may be nil.
func (a *Authority) RenewHost(name string, recorded bool, held *x509.Certificate, req RenewRequest) (JoinReply, error) {
	key, err := keyOf(req.Request)
	if err != nil {
		return JoinReply{}, err
	}
	info, err := x509.MarshalPKIXPublicKey(key)
	if err != nil {
		return JoinReply{}, rpc.Errorf(rpc.Invalid, "bad certificate request: %v", err)
	}
	signer := *a
	if !recorded || name != nameOf(Host, info) {
		signer.Endorser = nil
	}
	var endorsement []*url.URL
	if held != nil {
		endorsement = held.URIs // it counts only for the name and the key that it was made for
	}
	cert, err := signer.sign(Host, name, key, endorsement)
	return JoinReply{Authority: a.cert.Raw, Certificate: cert}, err
}

// Expiry returns the end of the certificate's validity.
func (id *Identity) Expiry() time.Time { return id.leaf().NotAfter }

// RenewalDue returns the time at which a third of the certificate's life has passed.
func (id *Identity) RenewalDue() time.Time {
	leaf := id.leaf()
	issued := leaf.NotBefore.Add(clockSkew)
	return issued.Add(leaf.NotAfter.Sub(issued) / 3)
}

// RenewFrom gives a node a new certificate from the authority that it holds, and saves it in dir.
func (id *Identity) RenewFrom(a *Authority, dir string) error {
	der, err := a.sign(roleOf(id.leaf()), id.Name, &id.key.PublicKey, id.leaf().URIs)
	if err != nil {
		return err
	}
	return id.replace(der, dir)
}

// RenewAt gets a host a new certificate from the control plane, and saves it in dir.
func (id *Identity) RenewAt(ctx context.Context, server rpc.Client, dir string) error {
	csr, err := requestFor(id.key)
	if err != nil {
		return err
	}
	reply, err := Renew.Call(ctx, server, RenewRequest{Request: csr})
	if err != nil {
		return fmt.Errorf("renew the certificate: %w", err)
	}
	return id.replace(reply.Certificate, dir)
}

// Rejoin is RenewAt for a host whose certificate has expired, or lacks an endorsement. It needs a join
// token, and the host keeps its name.
func (id *Identity) Rejoin(ctx context.Context, server, token, dir string) error {
	fault := "lacks an endorsement"
	if time.Now().After(id.Expiry()) {
		fault = "expired at " + id.Expiry().Format(time.RFC3339)
	}
	if token == "" {
		return rpc.Errorf(rpc.Denied, "the certificate %s, and no join token was given to get another", fault)
	}
	reply, err := join(ctx, roleOf(id.leaf()), id.key, server, token)
	if err != nil {
		return fmt.Errorf("replace the certificate that %s: %w", fault, err)
	}
	return id.replace(reply.Certificate, dir)
}

func (id *Identity) replace(der []byte, dir string) error {
	if err := id.setCertificate(der); err != nil {
		return err
	}
	return id.Save(dir)
}
