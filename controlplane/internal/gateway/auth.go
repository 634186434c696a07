package gateway

import (
	"crypto/subtle"
	"net/http"
	"time"
)

const (
	headerAccessToken  = "X-Access-Token"
	headerTrafficToken = "E2b-Traffic-Access-Token"
	headerAPIKey       = "X-Api-Key"
)

// admit decides whether a request may reach its target, and whether it may wake the sandbox.
func admit(r *http.Request, to target, sandbox Sandbox) (wake bool, err error) {
	if !to.agent() {
		if sandbox.TrafficToken != "" && !tokenMatches(r.Header.Get(headerTrafficToken), sandbox.TrafficToken) {
			return false, refuse(http.StatusForbidden, "The sandbox is private: the e2b-traffic-access-token header is missing or wrong")
		}
		return true, nil
	}
	switch {
	case to.owner:
		return true, nil
	case r.Method == http.MethodGet && r.URL.Path == "/health":
		return false, nil
	case r.Header.Get(headerAccessToken) != "":
		return false, refuse(http.StatusUnauthorized, "The X-Access-Token header does not hold this sandbox's access token")
	case r.URL.Path != filesPath:
		return false, refuse(http.StatusUnauthorized, "The X-Access-Token header is missing")
	}
	signed, err := parseSigned(r)
	if err != nil {
		return false, err
	}
	if !signed.by(sandbox.AccessToken) {
		return false, errBadSignature
	}
	if signed.expired(time.Now()) {
		return false, errExpired
	}
	return true, nil
}

// tokenMatches compares in constant time. An empty token matches nothing.
func tokenMatches(got, want string) bool {
	return want != "" && subtle.ConstantTimeCompare([]byte(got), []byte(want)) == 1
}
