package gateway

import (
	"crypto/sha256"
	"crypto/subtle"
	"encoding"
	"encoding/base64"
	"net/http"
	"strconv"
	"strings"
	"time"
)

const (
	filesPath      = "/files"
	querySignature = "signature"

	maxSignedBytes = 8 << 10
	// maxExpiryBytes fits any int64. A search hashes the expiry again for each token.
	maxExpiryBytes = 20
)

var (
	errBadSignature = refuse(http.StatusUnauthorized, "invalid signature")
	errExpired      = refuse(http.StatusUnauthorized, "signature is already expired")
)

// signedURL is the claim that a signed /files URL makes: that digest is the SHA-256 of prefix, a
// sandbox's access token and suffix.
type signedURL struct {
	prefix, suffix string
	digest         []byte
	// expiry is in Unix seconds, and counts only if there is a suffix.
	expiry int64
}

func parseSigned(r *http.Request) (signedURL, error) {
	var operation string
	switch r.Method {
	case http.MethodGet, http.MethodHead:
		operation = "read"
	case http.MethodPost:
		operation = "write"
	default:
		return signedURL{}, refuse(http.StatusUnauthorized, "A signature allows only GET, HEAD and POST")
	}
	query := r.URL.Query()
	if !query.Has(querySignature) {
		return signedURL{}, refuse(http.StatusUnauthorized, "The request has neither an X-Access-Token header nor a signature")
	}
	// Only the first value is signed, and nothing may depend on the guest reading the same one.
	if len(query["path"]) > 1 || len(query["username"]) > 1 {
		return signedURL{}, errBadSignature
	}
	// Colons separate the signed fields, so one in the name could pass part of a path for a name.
	username := query.Get("username")
	if strings.Contains(username, ":") {
		return signedURL{}, errBadSignature
	}
	s := signedURL{prefix: query.Get("path") + ":" + operation + ":" + username + ":"}

	// A "+" that a client left unescaped arrives as a space.
	encoded, ok := strings.CutPrefix(strings.ReplaceAll(query.Get(querySignature), " ", "+"), "v1_")
	var err error
	if s.digest, err = base64.RawStdEncoding.Strict().DecodeString(encoded); !ok || err != nil || len(s.digest) != sha256.Size {
		return signedURL{}, errBadSignature
	}
	if expiry := query.Get("signature_expiration"); expiry != "" {
		if s.expiry, err = strconv.ParseInt(expiry, 10, 64); err != nil || len(expiry) > maxExpiryBytes {
			return signedURL{}, refuse(http.StatusBadRequest, "signature_expiration must be a time in Unix seconds")
		}
		s.suffix = ":" + expiry
	}
	if len(s.prefix)+len(s.suffix) > maxSignedBytes {
		return signedURL{}, refuse(http.StatusRequestURITooLong, "The signed fields exceed 8 KiB")
	}
	return s, nil
}

// by reports whether the URL was signed with token.
func (s signedURL) by(token string) bool { return s.verifier()(token) }

// verifier is by for many tokens. It hashes the prefix once, so a long path adds nothing to each try.
func (s signedURL) verifier() func(token string) bool {
	h := sha256.New()
	h.Write([]byte(s.prefix))
	// Package sha256 documents that its hashes have these methods, which then cannot fail.
	saver, _ := h.(encoding.BinaryMarshaler)
	loader, _ := h.(encoding.BinaryUnmarshaler)
	afterPrefix, _ := saver.MarshalBinary()
	var buffer []byte
	return func(token string) bool {
		if token == "" || loader.UnmarshalBinary(afterPrefix) != nil {
			return false
		}
		buffer = append(append(buffer[:0], token...), s.suffix...)
		h.Write(buffer)
		buffer = h.Sum(buffer[:0])
		return subtle.ConstantTimeCompare(buffer, s.digest) == 1
	}
}

func (s signedURL) expired(now time.Time) bool { return s.suffix != "" && s.expiry < now.Unix() }
