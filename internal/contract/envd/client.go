package envd

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
)

// Bounds on what the client accepts from an agent.
const (
	maxFrameBytes   = 1 << 20
	maxReplyBytes   = 4 << 20
	maxErrorBytes   = 16 << 10
	maxMessageRunes = 2000
)

// Client reaches one sandbox's agent, directly or through the gateway. A refusal is an *Error.
type Client struct {
	// HTTP is http.DefaultClient if nil. It should have no Timeout, which would cut streams.
	HTTP *http.Client
	// Base is the scheme and address, such as "http://127.0.0.1:8000".
	Base string
	// Header is added to every request.
	Header http.Header
}

// Health returns nil if the agent answers.
func (c Client) Health(ctx context.Context) error {
	res, err := c.do(ctx, http.MethodGet, PathHealth, nil, nil)
	if err != nil {
		return err
	}
	return res.Body.Close()
}

// ReadFile opens a file. An empty user means the default one. The guest decides how many bytes
// come, so a caller that keeps them must set a limit.
func (c Client) ReadFile(ctx context.Context, user, path string) (io.ReadCloser, error) {
	res, err := c.do(ctx, http.MethodGet, filesURL(user, path), http.Header{"Accept": {"application/octet-stream"}, "Accept-Encoding": {"identity"}}, nil)
	if err != nil {
		return nil, err
	}
	return res.Body, nil
}

// WriteFile creates or replaces a file, and its missing parents, owned by user.
func (c Client) WriteFile(ctx context.Context, user, path string, content io.Reader) error {
	res, err := c.do(ctx, http.MethodPost, filesURL(user, path), http.Header{"Content-Type": {"application/octet-stream"}}, content)
	if err != nil {
		return err
	}
	return decodeReply(res, PathFiles, new([]Upload))
}

// Stat describes a file. A missing one is NotFound.
func (c Client) Stat(ctx context.Context, user, path string) (Entry, error) {
	var resp EntryResponse
	err := c.Call(ctx, PathStat, user, PathRequest{Path: path}, &resp)
	return resp.Entry, err
}

// Call invokes any unary method, such as PathListDir, and decodes the reply into resp.
func (c Client) Call(ctx context.Context, path, user string, req, resp any) error {
	body, err := json.Marshal(req)
	if err != nil {
		return fmt.Errorf("encode %s: %w", path, err)
	}
	res, err := c.do(ctx, http.MethodPost, path, rpcHeader(ContentTypeUnary, user), bytes.NewReader(body))
	if err != nil {
		return err
	}
	return decodeReply(res, path, resp)
}

func filesURL(user, path string) string {
	query := url.Values{"path": {path}}
	if user != "" {
		query.Set("username", user)
	}
	return PathFiles + "?" + query.Encode()
}

func rpcHeader(contentType, user string) http.Header {
	r := http.Request{Header: http.Header{"Content-Type": {contentType}, "Connect-Protocol-Version": {"1"}}}
	if user != "" {
		r.SetBasicAuth(user, "")
	}
	return r.Header
}

// do returns a successful response, or the refusal.
func (c Client) do(ctx context.Context, method, path string, header http.Header, body io.Reader) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, method, c.Base+path, body)
	if err != nil {
		return nil, fmt.Errorf("call the guest agent: %w", err)
	}
	for _, h := range []http.Header{c.Header, header} {
		for name, values := range h {
			req.Header[http.CanonicalHeaderKey(name)] = values
		}
	}
	var client http.Client
	if c.HTTP != nil {
		client = *c.HTTP
	}
	// A guest must not be able to send its caller elsewhere.
	client.CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	res, err := client.Do(req)
	if err != nil {
		return nil, broken(ctx, err)
	}
	if res.StatusCode/100 != 2 {
		defer res.Body.Close()
		text, _ := io.ReadAll(io.LimitReader(res.Body, maxErrorBytes)) // the status is enough to go on
		return nil, decodeError(res.StatusCode, text)
	}
	return res, nil
}

// broken classifies a failure of the connection.
func broken(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return fmt.Errorf("sandbox %w: %w", Unavailable, err)
}

func decodeReply(res *http.Response, path string, v any) error {
	defer res.Body.Close()
	body, err := io.ReadAll(io.LimitReader(res.Body, maxReplyBytes+1))
	if err != nil {
		return broken(res.Request.Context(), err)
	}
	if len(body) > maxReplyBytes {
		return Errorf(Internal, "the reply to %s exceeds %d bytes", path, maxReplyBytes)
	}
	if err := json.Unmarshal(body, v); err != nil {
		return Errorf(Internal, "decode the reply to %s: %.200v", path, err)
	}
	return nil
}

// decodeError reads both forms of error: Connect's, with a named code, and plain HTTP's, with a number.
func decodeError(status int, body []byte) error {
	var e struct {
		Code    any    `json:"code"`
		Message string `json:"message"`
	}
	if json.Unmarshal(body, &e) != nil || e.Message == "" {
		return Errorf(codeOf(status), "status %d: %.200q", status, body)
	}
	code := codeOf(status)
	if name, ok := e.Code.(string); ok {
		code = Code(name)
	}
	return Errorf(code, "%s", clip(e.Message))
}

func clip(s string) string { return fmt.Sprintf("%.*s", maxMessageRunes, s) }
