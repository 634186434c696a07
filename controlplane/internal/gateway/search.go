package gateway

import (
	"iter"
	"net/http"
	"sync"
	"time"
)

// A signed URL of E2B's SDKs may name no sandbox. Its signature is a plain hash, so the only way to
// find the sandbox is to try access tokens, and anybody can ask for that.

const (
	// maxRecent bounds the sandboxes that are tried without waiting for a turn.
	maxRecent = 4096
	// maxSearches bounds the searches of all sandboxes that run at once.
	maxSearches = 2
	// restPerToken is how long a search that finds nothing keeps its turn afterwards, for each token
	// that it tried. It bounds the CPU that wrong signatures can use.
	restPerToken = 2 * time.Microsecond
)

// recent remembers the last sandboxes for which a request proved to have the access token.
type recent struct {
	mu sync.Mutex
	// The entries of a generation are only ever added, so a search reads them without the mutex.
	newer, older []credential
	inNewer      map[string]bool
}

type credential struct{ sandbox, token string }

func (r *recent) add(sandbox, token string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.inNewer[sandbox] {
		return
	}
	if r.inNewer == nil || len(r.newer) == maxRecent/2 {
		r.newer, r.older, r.inNewer = nil, r.newer, map[string]bool{}
	}
	r.newer, r.inNewer[sandbox] = append(r.newer, credential{sandbox, token}), true
}

// all yields IDs and tokens.
func (r *recent) all(yield func(sandbox, token string) bool) {
	r.mu.Lock()
	generations := [...][]credential{r.newer, r.older}
	r.mu.Unlock()
	for _, generation := range generations {
		for _, c := range generation {
			if !yield(c.sandbox, c.token) {
				return
			}
		}
	}
}

// findSigner returns the sandbox whose token signed a URL that names none.
func (g *gateway) findSigner(r *http.Request) (string, error) {
	signed, err := parseSigned(r)
	if err != nil {
		return "", err
	}
	if signed.expired(time.Now()) {
		return "", errExpired
	}
	if id, _ := signed.search(g.recent.all); id != "" {
		return id, nil
	}
	select {
	case g.searches <- struct{}{}:
	case <-r.Context().Done():
		return "", r.Context().Err()
	}
	id, tried := signed.search(g.directory.AccessTokens())
	if id == "" {
		time.AfterFunc(time.Duration(tried)*restPerToken, func() { <-g.searches })
		return "", errBadSignature
	}
	<-g.searches
	return id, nil
}

// search returns the sandbox that signed the URL, or "", and the number of tokens that it tried.
func (s signedURL) search(tokens iter.Seq2[string, string]) (sandbox string, tried int) {
	signedBy := s.verifier()
	for id, token := range tokens {
		if tried++; signedBy(token) {
			return id, tried
		}
	}
	return "", tried
}
