// Package console serves the web console, which is a set of static files in assets. Its pages call the public API
// with the key that their user gives, so this package knows no key and needs no leader.
package console

import (
	"crypto/rand"
	"embed"
	"fmt"
	"net/http"
	"path"
	"strings"
)

const (
	// Path is where the console begins.
	Path       = "/console"
	assetsPath = Path + "/assets/"
)

//go:embed assets
var assets embed.FS

// page is what every address of the console gets. Its script draws what the address names.
//
//go:embed page.html
var page string

// policy names scripts and styles by a nonce and not by their origin, because a sandbox's files can have the
// same one. A module's imports inherit its nonce. With trusted types, the browser refuses to parse a string as markup.
const policy = "default-src 'none'; script-src 'nonce-%[1]s'; style-src 'nonce-%[1]s'; img-src 'self'; connect-src 'self'; " +
	"worker-src 'none'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

// contentTypes does not depend on the machine's own table, as package mime does.
var contentTypes = map[string]string{".js": "text/javascript; charset=utf-8", ".css": "text/css; charset=utf-8", ".svg": "image/svg+xml"}

// New returns a handler that serves the console, and passes every other request to api.
func New(api http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch at := r.URL.Path; {
		case r.Method != http.MethodGet && r.Method != http.MethodHead:
			api.ServeHTTP(w, r)
		case at == "/" && strings.Contains(r.Header.Get("Accept"), "text/html"):
			http.Redirect(w, r, Path, http.StatusFound)
		case strings.HasPrefix(at, assetsPath):
			serveAsset(w, r, strings.TrimPrefix(at, Path+"/"))
		case at == Path || strings.HasPrefix(at, Path+"/"):
			nonce := rand.Text()
			send(w, "text/html; charset=utf-8", fmt.Sprintf(policy, nonce), []byte(strings.ReplaceAll(page, "NONCE", nonce)))
		default:
			api.ServeHTTP(w, r)
		}
	})
}

func serveAsset(w http.ResponseWriter, r *http.Request, name string) {
	body, err := assets.ReadFile(name)
	contentType, known := contentTypes[path.Ext(name)]
	if err != nil || !known {
		http.NotFound(w, r)
		return
	}
	send(w, contentType, "default-src 'none'; frame-ancestors 'none'", body)
}

func send(w http.ResponseWriter, contentType, policy string, body []byte) {
	h := w.Header()
	h.Set("Content-Type", contentType)
	h.Set("Content-Security-Policy", policy)
	h.Set("X-Content-Type-Options", "nosniff")
	h.Set("Referrer-Policy", "no-referrer")
	// A page that opens the console gets no handle on it, and no share of its process.
	h.Set("Cross-Origin-Opener-Policy", "same-origin")
	h.Set("Cross-Origin-Resource-Policy", "same-origin")
	h.Set("Origin-Agent-Cluster", "?1")
	// The files are small, and an upgrade must not leave a browser with a mix of old and new.
	h.Set("Cache-Control", "no-store")
	_, _ = w.Write(body) // fails only if the caller has gone
}
