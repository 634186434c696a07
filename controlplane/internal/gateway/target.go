package gateway

import (
	"net"
	"net/http"
	"regexp"
	"strconv"
	"strings"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

const (
	headerSandboxID   = "E2b-Sandbox-Id"
	headerSandboxPort = "E2b-Sandbox-Port"
)

var (
	sandboxID = regexp.MustCompile(`^[a-z0-9]{1,63}$`)
	guestHost = regexp.MustCompile(`^([0-9]{1,5})-([a-z0-9]{1,61})\.(.+)$`)
)

// target is where a request wants to go. The zero value is the API.
type target struct {
	// sandbox is empty for a signed URL that names none.
	sandbox string
	port    int
	// owner says that the request carries the sandbox's access token.
	owner bool
	// ownOrigin says that the host name is the sandbox's, and not the API's.
	ownOrigin bool
}

func (t target) agent() bool { return t.port == hostrpc.AgentPort }

// targetOf reads a request's target. The host name beats the headers, so that a page served by one
// guest cannot address another under its own origin.
func (g *gateway) targetOf(r *http.Request) (target, error) {
	host := strings.TrimSuffix(strings.ToLower(withoutPort(r.Host)), ".")
	if m := guestHost.FindStringSubmatch(host); m != nil && (g.domain == "" || m[3] == g.domain) {
		to, err := newTarget(m[2], m[1])
		to.ownOrigin = true
		return to, err
	}
	if id, port := r.Header.Get(headerSandboxID), r.Header.Get(headerSandboxPort); id != "" || port != "" {
		return newTarget(id, port)
	}
	if r.URL.Path == filesPath && r.URL.Query().Has(querySignature) {
		return target{port: hostrpc.AgentPort}, nil
	}
	return target{}, nil
}

func newTarget(id, port string) (target, error) {
	if !sandboxID.MatchString(id) {
		return target{}, refuse(http.StatusBadRequest, "Invalid sandbox ID: it must be 1 to 63 lowercase letters and digits")
	}
	n, err := strconv.ParseUint(port, 10, 16)
	if err != nil || n == 0 {
		return target{}, refuse(http.StatusBadRequest, "Invalid sandbox port: it must be a number from 1 to 65535")
	}
	return target{sandbox: id, port: int(n)}, nil
}

func withoutPort(hostport string) string {
	if host, _, err := net.SplitHostPort(hostport); err == nil {
		return host
	}
	return hostport
}

// isAgentPreflight recognises a browser that asks whether it may call a guest agent. Such a request
// carries no token, and only the names of the routing headers.
func isAgentPreflight(r *http.Request, to target) bool {
	if r.Method != http.MethodOptions || r.Header.Get("Access-Control-Request-Method") == "" {
		return false
	}
	asked := strings.ToLower(r.Header.Get("Access-Control-Request-Headers"))
	return to.agent() || to == target{} && strings.Contains(asked, strings.ToLower(headerSandboxID))
}

// allowPreflight admits any origin, which is safe because no credential is a cookie.
func allowPreflight(w http.ResponseWriter, r *http.Request) {
	h := w.Header()
	h.Set("Access-Control-Allow-Origin", "*")
	h.Set("Access-Control-Allow-Methods", r.Header.Get("Access-Control-Request-Method"))
	h.Set("Access-Control-Allow-Headers", r.Header.Get("Access-Control-Request-Headers"))
	h.Set("Access-Control-Max-Age", "7200")
	w.WriteHeader(http.StatusNoContent)
}
