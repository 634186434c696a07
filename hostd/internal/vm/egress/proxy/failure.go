package proxy

import (
	"crypto/tls"
	"errors"
	"net/http"
)

// failure is why a connection or a request went no further. Only these fixed texts reach the log,
// because another error can quote what a server sent, and so a secret.
type failure struct {
	reason string
	denied bool
	// status answers a request.
	status int
}

func (f *failure) Error() string { return f.reason }

var (
	errAddress         = &failure{"no rule allows the address", true, http.StatusForbidden}
	errNoName          = &failure{"no rule allows the address, and the connection gave no TLS server name or Host", true, http.StatusForbidden}
	errName            = &failure{"no rule allows the name", true, http.StatusForbidden}
	errClosedAddress   = &failure{"the name has only private or denied addresses", true, http.StatusForbidden}
	errOtherHost       = &failure{"the request's Host is not the name of its connection", true, http.StatusMisdirectedRequest}
	errMethod          = &failure{"CONNECT and TRACE are not passed on", true, http.StatusMethodNotAllowed}
	errSecret          = &failure{"a header's secret is missing or may not be sent there", true, http.StatusForbidden}
	errSOCKSDenied     = &failure{"the SOCKS5 proxy's address is private, or the pool's rules deny it", true, http.StatusForbidden}
	errTooManyConns    = &failure{"too many connections are open", true, http.StatusTooManyRequests}
	errTooManyRequests = &failure{"too many requests are in progress", true, http.StatusTooManyRequests}

	errLookup      = &failure{"the name has no IPv4 address", false, http.StatusBadGateway}
	errUnreachable = &failure{"the server cannot be reached", false, http.StatusBadGateway}
	errCertificate = &failure{"the host does not trust the server's certificate", false, http.StatusBadGateway}
	errNoReply     = &failure{"the server gave no valid reply", false, http.StatusBadGateway}
	errSOCKS       = &failure{"the SOCKS5 proxy cannot be reached, or refused", false, http.StatusBadGateway}
	errHandshake   = &failure{"the guest did not finish the TLS handshake, so it may not trust Warren's authority", false, http.StatusBadGateway}
	errNotGiven    = &failure{"the host has not got a secret or its certificate from the control plane", false, http.StatusServiceUnavailable}
)

func failureOf(err error) *failure {
	if f, ok := errors.AsType[*failure](err); ok {
		return f
	}
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return errCertificate
	}
	return errNoReply
}
