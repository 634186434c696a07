package registry

import (
	"context"
	"math/rand/v2"
	"net/http"
	"strconv"
	"time"

	"github.com/warren-vm/warren/internal/await"
)

const (
	// A registry that limits the rate is given longer than one that fails.
	maxLimitedTries = 9
	maxFailedTries  = 4
	// longestWait is the longest Retry-After that is honoured. A reply that asks for more fails the request.
	longestWait = 2 * time.Minute
)

// backOff repeats requests that a registry was too busy for.
type backOff struct {
	next  http.RoundTripper
	first time.Duration
}

func (b backOff) RoundTrip(req *http.Request) (*http.Response, error) {
	for try := 1; ; try++ {
		res, err := b.next.RoundTrip(req)
		if err != nil {
			return nil, err
		}
		wait := max(retryAfter(res.Header.Get("Retry-After")), jittered(b.first<<(try-1)))
		if try >= triesFor(res.StatusCode) || wait > longestWait || req.Body != nil && req.GetBody == nil {
			return res, nil
		}
		res.Body.Close()
		if !await.Sleep(req.Context(), wait) {
			return nil, context.Cause(req.Context())
		}
		if req.Body != nil {
			req = req.Clone(req.Context())
			if req.Body, err = req.GetBody(); err != nil {
				return nil, err
			}
		}
	}
}

func triesFor(status int) int {
	switch status {
	case http.StatusTooManyRequests:
		return maxLimitedTries
	case http.StatusInternalServerError, http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
		return maxFailedTries
	}
	return 1
}

func retryAfter(value string) time.Duration {
	if seconds, err := strconv.ParseUint(value, 10, 32); err == nil {
		return time.Duration(seconds) * time.Second
	}
	if at, err := http.ParseTime(value); err == nil {
		return time.Until(at)
	}
	return 0
}

func jittered(d time.Duration) time.Duration { return d + rand.N(d/2) }
