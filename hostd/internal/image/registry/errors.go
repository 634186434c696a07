package registry

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"github.com/google/go-containerregistry/pkg/v1/remote/transport"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/imageref"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// What can be wrong with an image. An error's text begins with that of its kind, and it has the
// kind's rpc.Code.
var (
	ErrMissing     = rpc.Errorf(rpc.NotFound, "not found")
	ErrLogin       = rpc.Errorf(rpc.Denied, "login refused")
	ErrPlatform    = rpc.Errorf(rpc.Invalid, "wrong platform")
	ErrDigest      = rpc.Errorf(rpc.Invalid, "wrong digest")
	ErrFormat      = rpc.Errorf(rpc.Invalid, "unsupported image")
	ErrAddress     = rpc.Errorf(rpc.Invalid, "address not allowed")
	ErrRateLimit   = rpc.Errorf(rpc.Unavailable, "rate limited")
	ErrUnavailable = rpc.Errorf(rpc.Unavailable, "registry unavailable")
)

func refuse(kind error, format string, args ...any) error {
	return fmt.Errorf("%w: %s", kind, fmt.Sprintf(format, args...))
}

// addressError is an ErrAddress that can be told from the errors that wrap it.
type addressError struct{ error }

func (e addressError) Unwrap() error { return e.error }

func refuseAddress(format string, args ...any) error {
	return addressError{refuse(ErrAddress, format, args...)}
}

// consumerError is an error from Download's consume function. Trying another mirror would not help.
type consumerError struct{ error }

func (e consumerError) Unwrap() error { return e.error }

// explain wraps an error in one of the kinds above, and removes what must not be shown.
func (e endpoint) explain(err error) error {
	if err == nil || errors.As(err, new(consumerError)) {
		return err
	}
	reply, ok := errors.AsType[*transport.Error](err)
	if !ok {
		// Drop URLs from the error, since one that a registry redirects to often holds a signature.
		for u := new(url.Error); errors.As(err, &u); {
			err = u.Err
		}
		// A refused address is the whole cause, whatever a dial or a second try over HTTP has added.
		if refusal, ok := errors.AsType[addressError](err); ok {
			return refusal
		}
		if errors.As(err, new(rpc.Code)) {
			return err
		}
		// Cut what the server sent, which the libraries put in quotes or on a line of its own.
		text := err.Error()
		if i := strings.IndexAny(text, "\"\n"); i >= 0 {
			text = text[:i]
		}
		return refuse(ErrUnavailable, "%s: %.300s", e.host, strings.TrimRight(text, ": "))
	}
	switch status := reply.StatusCode; {
	case status == http.StatusTooManyRequests:
		return refuse(ErrRateLimit, "%s keeps answering 429; a login or a mirror may raise its limit", e.host)
	case status == http.StatusUnauthorized || status == http.StatusForbidden:
		return e.loginRefused()
	case status >= http.StatusInternalServerError:
		return refuse(ErrUnavailable, "%s answered %d", e.host, status)
	default:
		return refuse(ErrFormat, "%s answered %d, and may not be a registry", e.host, status)
	}
}

func (e endpoint) loginRefused() error {
	username := e.login.given.Username
	switch advice := imageref.TokenAdvice(e.host, username); {
	case e.login.anonymous():
		return refuse(ErrLogin, "%s does not show %s without a login; the repository is private or does not exist", e.host, e.repository)
	case e.login.given == hostrpc.RegistryLogin{}:
		return refuse(ErrLogin, "%s does not accept the login of the host's credential helper for %s", e.host, e.repository)
	case advice != "":
		return refuse(ErrLogin, "%s does not accept the credentials of %.100q for %s. %s", e.host, username, e.repository, advice)
	}
	return refuse(ErrLogin, "%s does not accept the credentials of %.100q for %s", e.host, username, e.repository)
}
