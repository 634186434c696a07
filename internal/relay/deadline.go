package relay

import (
	"net/http"
	"time"
)

// LimitBodyTime gives each request that long to send its body, unless its handler calls TakeBody or
// sets a read deadline of its own. A handler cannot see to that by reading with a deadline, because
// net/http waits for a body that was not read before it sends even a refusal.
func LimitBodyTime(h http.Handler, limit time.Duration) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// HTTP/2 waits for no unread body. HTTP/1 clears the deadline at the body's end.
		if r.ProtoMajor == 1 && r.ContentLength != 0 {
			_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(limit)) // fails only if the caller has gone
		}
		h.ServeHTTP(w, r)
	})
}
