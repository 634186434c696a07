package dev

import (
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/warren-vm/warren/internal/jsonfile"
)

const addressesFile = "addresses.json"

// addresses is what the server writes once it listens.
type addresses struct {
	API     string `json:"api"`
	Cluster string `json:"cluster"`
}

// Access is what a client on this machine needs.
type Access struct {
	// Endpoint is the first node's, and Endpoints has every node's, with commas between.
	Endpoint  *url.URL
	Endpoints string
	APIKey    string
}

// ReadAccess reads the data directory of `warren dev` or of `warren server`. It returns
// os.ErrNotExist if no server has started there.
func ReadAccess(dir string) (Access, error) {
	_, err := os.Stat(serverDir(dir))
	isDev := err == nil
	if isDev {
		dir = serverDir(dir)
	}
	endpoint, err := readEndpoint(dir)
	if err != nil {
		return Access{}, err
	}
	key, err := os.ReadFile(filepath.Join(dir, "admin.key"))
	if err != nil {
		return Access{}, err
	}
	a := Access{Endpoint: endpoint, Endpoints: endpoint.String(), APIKey: strings.TrimSpace(string(key))}
	for i := 1; isDev && i < maxMembers; i++ {
		if other, err := readEndpoint(numbered(dir, i)); err == nil {
			a.Endpoints += "," + other.String()
		}
	}
	return a, nil
}

func readEndpoint(serverDir string) (*url.URL, error) {
	path := filepath.Join(serverDir, addressesFile)
	var addrs addresses
	if err := jsonfile.Read(path, &addrs); err != nil {
		return nil, err
	}
	endpoint, err := url.Parse(addrs.API)
	if err != nil || endpoint.Host == "" {
		return nil, fmt.Errorf("%s holds no API address", path)
	}
	if host := endpoint.Hostname(); host == "" || net.ParseIP(host).IsUnspecified() {
		endpoint.Host = net.JoinHostPort("127.0.0.1", endpoint.Port())
	}
	return endpoint, nil
}

// ownServerClient calls the supervisor's own child, on a socket of this machine that the child has
// bound. It uses no proxy, and takes whichever certificate the user gave the server.
func ownServerClient() *http.Client {
	return &http.Client{Transport: &http.Transport{
		MaxIdleConnsPerHost: 32,
		TLSClientConfig:     &tls.Config{InsecureSkipVerify: true},
	}}
}

// FindHostd returns the path of warren-hostd: beside this program, or else on PATH.
func FindHostd() (string, error) {
	const name = "warren-hostd"
	if self, err := os.Executable(); err == nil {
		if path, err := exec.LookPath(filepath.Join(filepath.Dir(self), name)); err == nil {
			return path, nil
		}
	}
	path, err := exec.LookPath(name)
	if err != nil {
		return "", fmt.Errorf("%s is neither beside this program nor on PATH; it runs on Linux, and `make build` makes it", name)
	}
	return path, nil
}
