package microvm

import (
	"bytes"
	"context"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/warren-vm/warren/internal/contract/envd"
)

const (
	// mainBundle is where most programs find their roots. A guest that lacks it gets one.
	mainBundle = "/etc/ssl/certs/ca-certificates.crt"
	// anchor holds the authority alone. From there, update-ca-certificates keeps it in mainBundle.
	anchor = "/usr/local/share/ca-certificates/warren-egress.crt"
	// redHatAnchors is the same for update-ca-trust.
	redHatAnchors = "/etc/pki/ca-trust/source/anchors"
	// pythonLibraries is where pip installs for all users.
	pythonLibraries = "/usr/local/lib"
	maxBundleBytes  = 4 << 20
)

// otherBundles are mainBundle's counterparts in Red Hat's and SUSE's distributions, and for LibreSSL.
var otherBundles = []string{"/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}

// trustVariables lead programs that bring their own roots to the guest's.
var trustVariables = map[string]string{
	"SSL_CERT_FILE": mainBundle, "CURL_CA_BUNDLE": mainBundle, "REQUESTS_CA_BUNDLE": mainBundle, "PIP_CERT": mainBundle,
	"GIT_SSL_CAINFO": mainBundle, "AWS_CA_BUNDLE": mainBundle, "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": mainBundle,
	"NODE_EXTRA_CA_CERTS": anchor, "DENO_CERT": anchor,
}

// addTrustVariables adds those that the template and the sandbox have not set, if the guest must trust an authority.
func (v *VM) addTrustVariables(env map[string]string) {
	if len(v.authority) == 0 {
		return
	}
	for name, value := range trustVariables {
		if env[name] == "" {
			env[name] = value
		}
	}
}

// installAuthority adds v.authority, if there is one, to the guest's roots. It uses only the calls for files, which the agent of
// every capture has, and runs no program of the image.
func (v *VM) installAuthority(ctx context.Context, env map[string]string) error {
	if len(v.authority) == 0 {
		return nil
	}
	store := trustStore{v.Envd(), pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: v.authority})}
	err := store.install(ctx)
	all := v.defaults(env).Env
	for name, usual := range trustVariables {
		if own := all[name]; err == nil && own != usual && path.IsAbs(own) {
			_, err = store.addTo(ctx, own)
		}
	}
	if err != nil {
		return fmt.Errorf("make the guest trust the authority that its header rules need: %w", err)
	}
	return nil
}

// trustStore adds one certificate to a guest's files.
type trustStore struct {
	guest       envd.Client
	certificate []byte
}

func (s trustStore) install(ctx context.Context) error {
	if has, err := s.read(ctx, anchor); err != nil || bytes.Equal(has, s.certificate) {
		return err // it is written last, so an earlier run did the rest
	}
	roots, err := s.addTo(ctx, mainBundle)
	if err != nil {
		return err
	}
	hasMain := roots != nil
	for _, file := range slices.Concat(otherBundles, s.certifiBundles(ctx)) {
		found, err := s.addTo(ctx, file)
		if err != nil {
			return err
		} else if roots == nil {
			roots = found
		}
	}
	if !hasMain {
		if roots == nil { // the variables replace a program's own roots, so the public ones must be there
			roots = slices.Concat(hostRoots(), []byte("\n"), s.certificate)
		}
		if err := s.write(ctx, mainBundle, roots); err != nil {
			return err
		}
	}
	if _, err := s.guest.Stat(ctx, "root", redHatAnchors); err == nil {
		if err := s.write(ctx, path.Join(redHatAnchors, path.Base(anchor)), s.certificate); err != nil {
			return err
		}
	}
	return s.write(ctx, anchor, s.certificate)
}

// certifiBundles lists where Python's certifi may be. Programs that were started before the template's capture, or by sudo,
// lack the variables.
func (s trustStore) certifiBundles(ctx context.Context) (files []string) {
	const maxPythons = 8
	var listing envd.ListDirResponse
	_ = s.guest.Call(ctx, envd.PathListDir, "root", envd.ListDirRequest{Path: pythonLibraries, Depth: 1}, &listing) // it need not exist
	for _, entry := range listing.Entries {
		if strings.HasPrefix(entry.Name, "python3") && len(files) < 2*maxPythons {
			for _, packages := range []string{"site-packages", "dist-packages"} {
				files = append(files, path.Join(pythonLibraries, entry.Name, packages, "certifi/cacert.pem"))
			}
		}
	}
	return files
}

// addTo adds the certificate to a bundle, and returns what that then holds, or nil if there is no such file.
func (s trustStore) addTo(ctx context.Context, file string) ([]byte, error) {
	roots, err := s.read(ctx, file)
	if err != nil || roots == nil || bytes.Contains(roots, s.certificate) {
		return roots, err
	}
	roots = slices.Concat(roots, []byte("\n"), s.certificate)
	return roots, s.write(ctx, file, roots)
}

// read returns nil if the path is missing, or is not that of a file.
func (s trustStore) read(ctx context.Context, file string) ([]byte, error) {
	r, err := s.guest.ReadFile(ctx, "root", file)
	if errors.Is(err, envd.NotFound) || errors.Is(err, envd.InvalidArgument) {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("read %s: %w", file, err)
	}
	defer r.Close()
	content, err := io.ReadAll(io.LimitReader(r, maxBundleBytes+1))
	if len(content) > maxBundleBytes {
		return nil, fmt.Errorf("%s exceeds %d bytes", file, maxBundleBytes)
	}
	return content, err
}

func (s trustStore) write(ctx context.Context, file string, content []byte) error {
	if err := s.guest.WriteFile(ctx, "root", file, bytes.NewReader(content)); err != nil {
		return fmt.Errorf("write %s: %w", file, err)
	}
	return nil
}

// hostRoots returns the host's own bundle, or nothing.
func hostRoots() []byte {
	for _, file := range append([]string{mainBundle}, otherBundles...) {
		if roots, err := os.ReadFile(file); err == nil {
			return roots
		}
	}
	return nil
}
