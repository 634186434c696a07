package dev

import (
	"crypto/tls"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

const addressesFile = "addresses.json"

// addresses is what the server writes once it listens.
type addresses struct {
	API     string `json:"api"`
	Cluster string `json:"cluster"`
}

func readAddresses(serverDir string) (addresses, error) {
	var a addresses
	path := filepath.Join(serverDir, addressesFile)
	data, err := os.ReadFile(path)
	if err != nil {
		return a, err
	}
	if err := json.Unmarshal(data, &a); err != nil {
		return a, fmt.Errorf("read %s: %w", path, err)
	}
	return a, nil
}

// Access is what a client on this machine needs.
type Access struct {
	Endpoint *url.URL
	APIKey   string
}

// ReadAccess reads the data directory of `warren dev` or of `warren server`. It returns
// os.ErrNotExist if no server has started there.
func ReadAccess(dir string) (Access, error) {
	if _, err := os.Stat(serverDir(dir)); err == nil {
		dir = serverDir(dir)
	}
	addrs, err := readAddresses(dir)
	if err != nil {
		return Access{}, err
	}
	endpoint, err := url.Parse(addrs.API)
	if err != nil || endpoint.Host == "" {
		return Access{}, fmt.Errorf("%s holds no API address", filepath.Join(dir, addressesFile))
	}
	if host := endpoint.Hostname(); host == "" || net.ParseIP(host).IsUnspecified() {
		endpoint.Host = net.JoinHostPort("127.0.0.1", endpoint.Port())
	}
	key, err := os.ReadFile(filepath.Join(dir, "admin.key"))
	if err != nil {
		return Access{}, err
	}
	return Access{Endpoint: endpoint, APIKey: strings.TrimSpace(string(key))}, nil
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
