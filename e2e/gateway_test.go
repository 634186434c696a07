package e2e

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/websocket"

	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/testkit/harness"
)

// selfSigned returns a certificate and its key, in PEM.
func selfSigned(t *testing.T) string {
	public, private, err := ed25519.GenerateKey(nil)
	must(t, err)
	cert, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{}, &x509.Certificate{}, public, private)
	must(t, err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	must(t, err)
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert})) + string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}))
}

func TestWebSocketsReachPlainAndTLSPortsByHostNameWithTokenAndMask(t *testing.T) {
	d := harness.Shared(t)
	sb, trafficToken := createWithNetwork(t, d, `{"allowPublicTraffic":false,"maskRequestHost":"inner.test:${PORT}","httpsPorts":[9443]}`)
	program, err := os.ReadFile("testdata/websocket.py")
	must(t, err)
	const start = `printf %s "$1" >/tmp/cert.pem && exec python3 -S -c "$2" 9000 9443 /tmp/cert.pem`
	sb.Run(t, envd.Command{Cmd: "/bin/sh", Args: []string{"-c", start, "sh", selfSigned(t), string(program)}}).OK(t)

	dial := func(port int, token string) (*websocket.Conn, error) {
		config, err := websocket.NewConfig(fmt.Sprintf("ws://%d-%s.localhost/", port, sb.ID), "http://localhost")
		must(t, err)
		config.Header.Set("E2b-Traffic-Access-Token", token)
		conn, err := net.Dial("tcp", strings.TrimPrefix(d.Endpoint, "http://"))
		must(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		must(t, conn.SetDeadline(time.Now().Add(harness.Scale(time.Minute))))
		return websocket.NewClient(config, conn)
	}
	for _, port := range []int{9000, 9443} {
		if _, err := dial(port, "wrong"); err == nil {
			t.Errorf("port %d took a wrong token", port)
		}
		ws, err := dial(port, trafficToken)
		must(t, err)
		var got string
		must(t, websocket.Message.Receive(ws, &got))
		wantEqual(t, "the guest's Host header", got, fmt.Sprint("inner.test:", port))
		must(t, websocket.Message.Send(ws, "héllo"))
		must(t, websocket.Message.Receive(ws, &got))
		wantEqual(t, "the echo", got, "héllo")
	}
	base, header := d.Client.Gateway(sb.Sandbox, 9001)
	header.Set("E2b-Traffic-Access-Token", trafficToken)
	if status, body := harness.Request(t, http.MethodGet, base, header, nil); status != http.StatusBadGateway || !strings.Contains(body, "port is not open") {
		t.Errorf("a closed port answers %d %s", status, body)
	}
}
