// Package imageref parses the names of OCI images and of registries.
package imageref

import (
	"crypto/sha256"
	"encoding/base32"
	"encoding/json"
	"fmt"
	"regexp"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
)

// MaxBytes bounds a reference.
const MaxBytes = 512

// DockerHub is the registry of a reference that names none.
const DockerHub = "docker.io"

// The grammar is that of the OCI distribution specification. It is stricter than the library's,
// which lets ".." and empty parts through to a URL.
var (
	hostPattern   = regexp.MustCompile(`^([a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?|\[[0-9a-f:.]+\])(:[0-9]{1,5})?$`)
	partPattern   = regexp.MustCompile(`^[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*$`)
	tagPattern    = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}$`)
	digestPattern = regexp.MustCompile(`^sha256:[0-9a-f]{64}$`)
)

// Ref names an image. Two spellings of one name give equal values.
type Ref struct {
	// Registry is a host and perhaps a port.
	Registry   string
	Repository string
	// Exactly one of Tag and Digest is set.
	Tag    string
	Digest string
}

// Parse reads a reference such as "python:3.12" or "host:5000/team/app@sha256:...". A digest beats a tag.
func Parse(s string) (Ref, error) {
	bad := func(why string) (Ref, error) {
		return Ref{}, fmt.Errorf("%.200q is not an image reference: %s", s, why)
	}
	if len(s) > MaxBytes {
		return bad(fmt.Sprintf("it is longer than %d bytes", MaxBytes))
	}
	if strings.Contains(s, "://") {
		return bad("leave out the scheme")
	}
	r := Ref{Registry: DockerHub, Tag: name.DefaultTag}
	rest, digest, pinned := strings.Cut(s, "@")
	if host, path, ok := cutRegistry(rest); ok {
		var err error
		if r.Registry, err = ParseRegistry(host); err != nil {
			return bad(err.Error())
		}
		rest = path
	}
	if path, tag, ok := strings.Cut(rest, ":"); ok {
		if rest, r.Tag = path, tag; !tagPattern.MatchString(tag) {
			return bad("a tag has 1 to 128 letters, digits, dots, hyphens and underscores")
		}
	}
	for part := range strings.SplitSeq(rest, "/") {
		if !partPattern.MatchString(part) {
			return bad("a repository has lower-case letters and digits, joined by dots, hyphens, underscores and slashes")
		}
	}
	if r.Repository = rest; r.Registry == DockerHub && !strings.Contains(rest, "/") {
		r.Repository = "library/" + rest
	}
	if pinned {
		if r.Tag, r.Digest = "", digest; !IsDigest(digest) {
			return bad("a digest is sha256: and 64 lower-case hexadecimal digits")
		}
	}
	return r, nil
}

// IsDigest reports whether s is a well-formed SHA-256 digest.
func IsDigest(s string) bool { return digestPattern.MatchString(s) }

func cutRegistry(s string) (host, path string, ok bool) {
	host, path, ok = strings.Cut(s, "/")
	return host, path, ok && (strings.ContainsAny(host, ".:") || host == "localhost")
}

// ParseRegistry returns the one spelling of a registry's host and port.
func ParseRegistry(s string) (string, error) {
	host := strings.ToLower(s)
	if !hostPattern.MatchString(host) {
		return "", fmt.Errorf("%.200q is not a registry, which is a host and perhaps a port", s)
	}
	if host == name.DefaultRegistry || host == "registry-1.docker.io" {
		return DockerHub, nil
	}
	return host, nil
}

// Unmistakable reports whether s is written as only an image can be: with a registry, a digest or
// a tag. Anything else is taken for a template, so that a mistyped or deleted one never starts a
// stranger's image. For the same reason the tag "default", which E2B's SDKs add, does not count.
func Unmistakable(s string) bool {
	_, _, hasRegistry := cutRegistry(s)
	_, tag, tagged := strings.Cut(s, ":")
	return hasRegistry || strings.Contains(s, "@") || tagged && tag != "default"
}

// Identifier returns the digest or the tag.
func (r Ref) Identifier() string { return r.Digest + r.Tag }

// At returns the reference to the same repository's manifest with that digest.
func (r Ref) At(digest string) Ref {
	r.Tag, r.Digest = "", digest
	return r
}

// String returns the full spelling.
func (r Ref) String() string {
	if r.Digest != "" {
		return r.Registry + "/" + r.Repository + "@" + r.Digest
	}
	return r.Registry + "/" + r.Repository + ":" + r.Tag
}

// Hash names a layer, a content or a record of the catalog of images. It returns 160 bits, as 32
// lower-case letters and digits. It is a stored format.
func Hash(parts ...any) string {
	encoded, _ := json.Marshal(parts) // they are strings, numbers and maps of strings
	sum := sha256.Sum256(encoded)
	return strings.ToLower(base32.StdEncoding.EncodeToString(sum[:20]))
}

// RecordID returns the ID of the team's record of the image.
func RecordID(team string, ref Ref) string { return "m" + Hash(team, ref.String())[:25] }
