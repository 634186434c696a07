package rpc_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

const echo rpc.Method[string, string] = "/v1/echo"

func serve(t *testing.T) rpc.Client {
	mux := http.NewServeMux()
	echo.Handle(mux, func(_ context.Context, s string) (string, error) {
		if s == "" {
			return "", fmt.Errorf("echo: %w", rpc.Errorf(rpc.NotFound, "no text"))
		}
		return s, nil
	})
	srv := httptest.NewServer(mux)
	t.Cleanup(srv.Close)
	return rpc.Client{HTTP: srv.Client(), Base: srv.URL}
}

func TestCallReturnsTheReply(t *testing.T) {
	if got, err := echo.Call(t.Context(), serve(t), "héllo"); err != nil || got != "héllo" {
		t.Fatalf("got %q, %v", got, err)
	}
}

func TestWrappedErrorKeepsItsCodeAndText(t *testing.T) {
	_, err := echo.Call(t.Context(), serve(t), "")
	if !errors.Is(err, rpc.NotFound) || err.Error() != "echo: no text" {
		t.Fatalf("got %v", err)
	}
}

func TestOversizedReplyIsRefused(t *testing.T) {
	c := serve(t)
	c.MaxReplyBytes = 16
	if _, err := echo.Call(t.Context(), c, strings.Repeat("x", 64)); err == nil || !strings.Contains(err.Error(), "exceeds 16 bytes") {
		t.Fatalf("got %v", err)
	}
}
