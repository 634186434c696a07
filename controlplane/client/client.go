// Package client is the Go API of a Warren cluster, and defines the wire types of its HTTP API.
//
// The routes live under /warren/v1/ and take the API key in X-API-Key. Bodies are JSON, and times
// are RFC 3339. Fields are only ever added, so name them in struct literals. Where a method takes
// a ref, that is an ID or a name. A failure that the server reports is an [*Error].
//
// Commands and files inside a sandbox use E2B's envd protocol, at the address that
// [Client.Gateway] returns.
package client

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/warren-vm/warren/internal/await"
)

const (
	prefix        = "/warren/v1"
	maxReplyBytes = 64 << 20
	maxRetryAfter = 30 * time.Second
)

// Config says how to reach a cluster.
type Config struct {
	// Endpoint is the API's address, such as "https://warren.example.com", or the addresses of
	// several nodes, separated by commas. Calls stay with one until it fails. A call then goes to
	// the next only if it did nothing or is safe to repeat, as reads and creating a sandbox are.
	Endpoint string
	// APIKey is required.
	APIKey string
	// HTTPClient defaults to one with no timeout: calls end with their context.
	HTTPClient *http.Client
	// UserAgent defaults to "warren-go".
	UserAgent string
	// MaxRetries bounds how often a call is repeated after a 429 with Retry-After. Zero means 8,
	// and a negative number means never. Nothing else is repeated at one endpoint.
	MaxRetries int
}

// Client calls one cluster. It is safe for concurrent use.
type Client struct {
	cfg       Config
	endpoints []string
	current   atomic.Int32
}

// New checks cfg and returns a client. It makes no request.
func New(cfg Config) (*Client, error) {
	endpoints, err := parseEndpoints(cfg.Endpoint)
	if err != nil {
		return nil, err
	}
	if cfg.APIKey == "" {
		return nil, errors.New("the API key is empty")
	}
	if strings.ContainsFunc(cfg.APIKey, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return nil, errors.New("the API key holds white space or a character that is not printable ASCII")
	}
	if cfg.HTTPClient == nil {
		// Following a redirect would hand the key to another server.
		cfg.HTTPClient = &http.Client{
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		}
	}
	if cfg.UserAgent == "" {
		cfg.UserAgent = "warren-go"
	}
	if cfg.MaxRetries == 0 {
		cfg.MaxRetries = 8
	}
	return &Client{cfg: cfg, endpoints: endpoints}, nil
}

// Page is the body of every reply that lists something. To get the next page, repeat the request
// with the query parameter next_token.
type Page[T any] struct {
	Items []T `json:"items"`
	// NextToken is empty on the last page.
	NextToken string `json:"next_token,omitempty"`
}

// route is a request's path and query. If err is set, no request is made.
type route struct {
	path  string
	query url.Values
	err   error
	// idempotencyKey makes the server carry out the request only once, however often it is sent.
	idempotencyKey string
	// awaitLeader repeats the request after CodeNoLeader even if there is only one endpoint.
	awaitLeader bool
}

// at joins path segments below the API's prefix, so that a name always stays one segment.
func at(segments ...string) route {
	r := route{path: prefix}
	for _, s := range segments {
		if s == "" || s == "." || s == ".." {
			r.err = fmt.Errorf("%w: %q is not an ID or a name", ErrInvalid, s)
		}
		r.path += "/" + url.PathEscape(s)
	}
	return r
}

// with sets a query parameter, unless value is empty.
func (r route) with(key, value string) route {
	if value != "" {
		if r.query == nil {
			r.query = url.Values{}
		}
		r.query.Set(key, value)
	}
	return r
}

func (r route) paged(limit int, token string) route {
	if limit != 0 {
		r = r.with("limit", strconv.Itoa(limit))
	}
	return r.with("next_token", token)
}

func call[T any](ctx context.Context, c *Client, method string, r route, in any) (T, error) {
	var out T
	err := c.do(ctx, method, r, in, &out)
	return out, err
}

// list follows a listing to its last page.
func list[T any](ctx context.Context, c *Client, r route) ([]T, error) {
	all := []T{}
	for {
		page, err := call[Page[T]](ctx, c, http.MethodGet, r, nil)
		if err != nil {
			return nil, err
		}
		all = append(all, page.Items...)
		if page.NextToken == "" {
			return all, nil
		}
		if page.NextToken == r.query.Get("next_token") {
			return nil, fmt.Errorf("GET %s: the server repeats a page", r.path)
		}
		r = r.with("next_token", page.NextToken)
	}
}

func (c *Client) do(ctx context.Context, method string, r route, in, out any) error {
	if r.err != nil {
		return r.err
	}
	var body []byte
	if in != nil {
		var err error
		if body, err = json.Marshal(in); err != nil {
			return fmt.Errorf("encode %s %s: %w", method, r.path, err)
		}
	}
	for retries := 0; ; retries++ {
		res, reply, err := c.send(ctx, method, r, body)
		if err != nil {
			return err
		}
		if res.StatusCode/100 == 2 {
			if out == nil {
				return nil
			}
			if err := json.Unmarshal(reply, out); err != nil {
				return fmt.Errorf("decode the reply to %s %s: %w", method, r.path, err)
			}
			return nil
		}
		failure := decodeError(res.StatusCode, reply)
		delay, ok := retryAfter(res)
		if !ok || retries >= c.cfg.MaxRetries {
			return failure
		}
		if !await.Sleep(ctx, delay) {
			return fmt.Errorf("%w while waiting to retry: %w", ctx.Err(), failure)
		}
	}
}

func (c *Client) send(ctx context.Context, method string, r route, body []byte) (*http.Response, []byte, error) {
	var contentType string
	if body != nil {
		contentType = "application/json"
	}
	res, err := c.open(ctx, method, r, contentType, func() io.Reader { return bytes.NewReader(body) })
	if err != nil {
		return nil, nil, err
	}
	defer res.Body.Close()
	reply, err := io.ReadAll(io.LimitReader(res.Body, maxReplyBytes+1))
	if err != nil {
		return nil, nil, fmt.Errorf("read the reply to %s %s: %w", method, r.path, err)
	}
	if len(reply) > maxReplyBytes {
		return nil, nil, fmt.Errorf("the reply to %s %s exceeds %d bytes", method, r.path, maxReplyBytes)
	}
	return res, reply, nil
}

// retryAfter says how long to wait before repeating a refused request. Jitter keeps the callers
// of one burst from coming back together.
func retryAfter(res *http.Response) (time.Duration, bool) {
	seconds, err := strconv.ParseUint(res.Header.Get("Retry-After"), 10, 32)
	if res.StatusCode != http.StatusTooManyRequests || err != nil {
		return 0, false
	}
	delay := min(time.Duration(seconds)*time.Second, maxRetryAfter)
	return delay + rand.N(delay/4+1), true
}
