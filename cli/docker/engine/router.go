// Package engine is the server's side of the Docker Engine API's conventions: versions, errors,
// filters, and the framing of streams. It knows nothing of containers or images.
package engine

import (
	"net/http"
	"regexp"
	"strconv"

	"github.com/gorilla/mux"
	"github.com/moby/moby/api/types/common"
)

// The versions of the API that are served. Only the minor number has ever changed.
const (
	Version    = "1.52"
	MinVersion = "1.24"

	newestMinor = 52
	oldestMinor = 24
)

// Route is served by Serve, or else refused.
type Route struct {
	// Path has no version. A variable that may hold slashes is written {name:.+}.
	Method, Path string
	// Serve returns an error only if it has not begun its reply.
	Serve func(*Request) error
	// Feature completes "Warren has no" for a refused route, and Alternative is a sentence that says what to do.
	Feature, Alternative string
}

var versionPrefix = regexp.MustCompile(`^/v([0-9]{1,4})\.([0-9]{1,4})(/.*)$`)

// NewHandler serves the routes, with and without a version before their paths. The first that
// matches a request gets it.
func NewHandler(routes []Route) http.Handler {
	router := mux.NewRouter().SkipClean(true)
	for _, rt := range routes {
		router.NewRoute().Methods(rt.Method).Path(rt.Path).Handler(routeHandler(rt))
	}
	return http.HandlerFunc(func(w http.ResponseWriter, raw *http.Request) {
		w.Header().Set("Api-Version", Version)
		w.Header().Set("Ostype", "linux")
		r := &Request{Request: raw, W: w, minor: newestMinor}
		if err := r.serve(router); err != nil {
			_ = r.JSON(StatusOf(err), common.ErrorResponse{Message: err.Error()})
		}
	})
}

// routeHandler lets the router hold a route. The router only matches, and never calls it.
type routeHandler Route

func (routeHandler) ServeHTTP(http.ResponseWriter, *http.Request) {}

func (r *Request) serve(router *mux.Router) error {
	if m := versionPrefix.FindStringSubmatch(r.URL.Path); m != nil {
		major, _ := strconv.Atoi(m[1]) // the pattern admits only digits
		r.minor, _ = strconv.Atoi(m[2])
		switch {
		case major > 1 || major == 1 && r.minor > newestMinor:
			return Invalid("client version %s.%s is too new. Maximum supported API version is %s", m[1], m[2], Version)
		case major < 1 || r.minor < oldestMinor:
			return Invalid("client version %s.%s is too old. Minimum supported API version is %s", m[1], m[2], MinVersion)
		}
		r.URL.Path, r.URL.RawPath = m[3], ""
	}
	var match mux.RouteMatch
	router.Match(r.Request, &match)
	rt, ok := match.Handler.(routeHandler)
	switch {
	case !ok:
		return Errorf(http.StatusNotFound, "page not found: Warren's Docker endpoint has no route %s %.200q", r.Method, r.URL.Path)
	case rt.Serve == nil:
		return Errorf(http.StatusNotImplemented, "%s %.200s is not supported: Warren has no %s. %s", r.Method, r.URL.Path, rt.Feature, rt.Alternative)
	}
	var err error
	if r.Query, err = parseQuery(r.URL.RawQuery); err != nil {
		return err
	}
	r.params = match.Vars
	return rt.Serve(r)
}
