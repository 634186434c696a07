package api

import (
	"context"
	"crypto/hmac"
	"encoding/hex"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/leader/builds"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

const (
	// signedUploadPath takes an upload without an API key, as E2B's clients send it.
	signedUploadPath = "/templates/uploads/{name}"
	uploadURLLife    = 2 * time.Hour
	// uploadStall is the longest silence in an upload's body.
	uploadStall = 2 * time.Minute
)

var uploadNamePattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_-]{0,127}$`)

func checkUploadName(name string) error {
	if !uploadNamePattern.MatchString(name) {
		return invalidf(`the hash %.200q must be 1 to 128 letters, digits, "-" and "_"`, name)
	}
	return nil
}

func (a *api) getUpload(r request) (reply, error) {
	if !builds.HasUpload(a.Store.View(), r.team, r.param("name")) {
		return reply{}, rpc.Errorf(rpc.NotFound, "upload %.200q was not found", r.param("name"))
	}
	return noContent, nil
}

func (a *api) putUpload(r request) (reply, error) {
	if err := checkUploadName(r.param("name")); err != nil {
		return reply{}, err
	}
	if r.ContentLength > hostrpc.MaxUploadBytes {
		return reply{}, statusErrorf(http.StatusRequestEntityTooLarge, "", "an upload cannot be larger than %d GiB", hostrpc.MaxUploadBytes>>30)
	}
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	defer context.AfterFunc(a.Stopping, cancel)()
	body := &uploadBody{body: io.LimitReader(r.Body, hostrpc.MaxUploadBytes+1), conn: http.NewResponseController(r.w)}
	err := r.leader.Builds.Upload(ctx, r.team, r.param("name"), body)
	if readErr := body.end(); err != nil && readErr != nil {
		err = invalidf("cannot read the upload: %v", readErr)
	}
	return noContent, err
}

// uploadBody gives up on a sender that stalls, and stops reading once its handler is done.
type uploadBody struct {
	body io.Reader
	conn *http.ResponseController

	mu  sync.Mutex
	err error
}

func (b *uploadBody) Read(p []byte) (n int, _ error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.err == nil {
		_ = b.conn.SetReadDeadline(time.Now().Add(uploadStall))
		n, b.err = b.body.Read(p)
		_ = b.conn.SetReadDeadline(time.Time{})
	}
	return n, b.err
}

// end returns the error of a read that has failed.
func (b *uploadBody) end() (err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if err, b.err = b.err, io.ErrClosedPipe; err == io.EOF { //nolint:errorlint // a reader returns it bare
		return nil
	}
	// net/http waits for the rest of the body before it sends the reply.
	_ = b.conn.SetReadDeadline(time.Now().Add(BodyTimeout))
	return err
}

// uploadSignature is keyed by the cluster's own secret, so that any node can check it.
func (a *api) uploadSignature(keyID, name, expires string) string {
	return hex.EncodeToString(a.Keys.Sign(fmt.Sprintf("upload %q %q %q", keyID, name, expires)))
}

// uploadURL is at the address that the caller used.
func (a *api) uploadURL(r request, name string) string {
	expires := strconv.FormatInt(time.Now().Add(uploadURLLife).Unix(), 10)
	u := url.URL{Scheme: "http", Host: r.Host, Path: "/templates/uploads/" + name}
	if r.TLS != nil || r.Header.Get("X-Forwarded-Proto") == "https" {
		u.Scheme = "https"
	}
	u.RawQuery = url.Values{"key": {r.key.ID}, "expires": {expires}, "token": {a.uploadSignature(r.key.ID, name, expires)}}.Encode()
	return u.String()
}

// uploadKey returns the key that the request's URL was signed for, if both are still good.
func (a *api) uploadKey(r request) (state.Key, error) {
	query := r.URL.Query()
	key, known := a.Store.View().Teams().Key(query.Get("key"))
	expires, err := strconv.ParseInt(query.Get("expires"), 10, 64)
	if want := a.uploadSignature(key.ID, r.param("name"), query.Get("expires")); err != nil || !known || key.Expired(time.Now()) ||
		!hmac.Equal([]byte(want), []byte(query.Get("token"))) || time.Now().Unix() > expires {
		return state.Key{}, statusErrorf(http.StatusForbidden, "", "the upload's URL is not valid, or has expired")
	}
	return key, nil
}

func (a *api) putSignedUpload(r request) (reply, error) {
	_, err := a.putUpload(r)
	return reply{status: http.StatusOK}, err
}
