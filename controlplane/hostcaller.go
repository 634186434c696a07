package controlplane

import (
	"context"
	"crypto/x509"
	"encoding/base64"
	"net/http"

	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/pki"
)

// Whether a host without an endorsement counts depends on the state, and the replica of the node that takes its call
// may be old. So the certificate goes with the call, and the leader judges it again.

// headerCallerCertificate has that certificate, in base64, in a call that a node passes on.
const headerCallerCertificate = "Warren-Caller-Certificate"

type certificateKey struct{}

func withCertificate(r *http.Request, cert *x509.Certificate) *http.Request {
	return r.WithContext(context.WithValue(r.Context(), certificateKey{}, cert))
}

// certificateOf returns the calling host's certificate, or nil if the leader does not need it.
func certificateOf(ctx context.Context) *x509.Certificate {
	cert, _ := ctx.Value(certificateKey{}).(*x509.Certificate)
	return cert
}

// admitHost returns the name of the host that made the request, and the request to serve. known is false if only the
// leader may serve it, because the host has no endorsement and this node has no record of it.
func (n *node) admitHost(r *http.Request) (_ *http.Request, host string, known bool, err error) {
	if host, err = n.identity.Admit(r.TLS, pki.Host); err != nil {
		return r, "", false, err
	}
	cert := r.TLS.VerifiedChains[0][0]
	if known = n.identity.FoundEndorsed(cert); !known || r.URL.Path == string(pki.Renew) {
		r = withCertificate(r, cert)
	}
	if !known {
		_, known = n.store.View().Hosts().Get(host)
	}
	return r, host, known, nil
}

// passCertificate prepares a request that goes to the leader. It drops whatever the caller had put in the header.
func passCertificate(out *http.Request) {
	out.Header.Del(headerCallerCertificate)
	if cert := certificateOf(out.Context()); cert != nil {
		out.Header.Set(headerCallerCertificate, base64.StdEncoding.EncodeToString(cert.Raw))
	}
}

// judgeHost guards the handler of hosts' calls on the leader, whether they came there directly or were passed on.
func (n *node) judgeHost(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		cert, err := certificateOf(r.Context()), error(nil)
		// Only a node's request gets here with headerCaller.
		if passed := r.Header.Get(headerCallerCertificate); passed != "" && r.Header.Get(headerCaller) != "" {
			cert, err = parseCertificate(passed)
			r = withCertificate(r, cert)
		}
		if cert != nil {
			err = n.identity.CheckTrust(cert)
		}
		if err != nil {
			rpc.WriteError(w, err)
			return
		}
		next.ServeHTTP(w, r)
	})
}

func parseCertificate(text string) (*x509.Certificate, error) {
	der, err := base64.StdEncoding.DecodeString(text)
	if err != nil {
		return nil, rpc.Errorf(rpc.Invalid, "the header %s: %v", headerCallerCertificate, err)
	}
	return x509.ParseCertificate(der)
}
