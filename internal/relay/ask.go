package relay

import (
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"strings"
	"time"
)

// AcceptTimeout is the ExpectContinueTimeout of a transport that carries the requests of AskFirst. A host holds a request
// for as long as a capture takes.
const AcceptTimeout = 10 * time.Minute

// AskFirst has a body that may be too long to send again wait until the server has called Accept, or reads it. After a
// refusal none of it has then been used up. Call it for a proxy's outgoing request, in its RoundTrip.
func AskFirst(out *http.Request) {
	if out.ContentLength >= 0 && out.ContentLength <= maxReplayBytes {
		return
	}
	out.Header.Set("Expect", "100-continue")
	// The proxy would pass the server's answer on to a client that has not asked for it.
	if trace := httptrace.ContextClientTrace(out.Context()); trace != nil && trace.Got1xxResponse != nil {
		passOn := trace.Got1xxResponse
		trace.Got1xxResponse = func(code int, header textproto.MIMEHeader) error {
			if code == http.StatusContinue {
				return nil
			}
			return passOn(code, header)
		}
	}
}

// Accept is the other end of AskFirst, for a server that will no longer refuse the request. Without it, a reply that
// begins before the body is first read would never get that body.
func Accept(w http.ResponseWriter, r *http.Request) {
	if strings.EqualFold(r.Header.Get("Expect"), "100-continue") {
		r.Header.Del("Expect")
		w.WriteHeader(http.StatusContinue)
	}
}
