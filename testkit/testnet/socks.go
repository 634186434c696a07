package testnet

import (
	"bufio"
	"encoding/binary"
	"io"
	"net"
	"strconv"
	"sync"
)

// SOCKS is a SOCKS5 server that demands a user's name and password.
type SOCKS struct {
	Username, Password string
	// Dial connects to a host:port that a client asked for.
	Dial func(target string) (net.Conn, error)

	mu      sync.Mutex
	targets []string
}

// Targets returns what clients have asked for since the last call.
func (s *SOCKS) Targets() (targets []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	targets, s.targets = s.targets, nil
	return targets
}

// Serve returns when l is closed.
func (s *SOCKS) Serve(l net.Listener) {
	for {
		conn, err := l.Accept()
		if err != nil {
			return
		}
		go s.serve(conn)
	}
}

func (s *SOCKS) serve(conn net.Conn) {
	const version, withPassword, ipv4 = 5, 2, 1
	defer conn.Close()
	r := bufio.NewReader(conn)
	take := func(n byte) []byte {
		b := make([]byte, n)
		_, _ = io.ReadFull(r, b) // the login or the dial then fails
		return b
	}
	field := func() string { return string(take(take(1)[0])) }
	_, _ = take(1), field()
	_, _ = conn.Write([]byte{version, withPassword})
	if take(1); field() != s.Username || field() != s.Password {
		_, _ = conn.Write([]byte{1, 1})
		return
	}
	_, _ = conn.Write([]byte{1, 0})
	var host string
	if take(4)[3] == ipv4 {
		host = net.IP(take(4)).String()
	} else {
		host = field()
	}
	target := net.JoinHostPort(host, strconv.Itoa(int(binary.BigEndian.Uint16(take(2)))))
	s.mu.Lock()
	s.targets = append(s.targets, target)
	s.mu.Unlock()
	server, err := s.Dial(target)
	if err != nil {
		return
	}
	_, _ = conn.Write([]byte{version, 0, 0, ipv4, 0, 0, 0, 0, 0, 0})
	go func() {
		defer server.Close()
		_, _ = io.Copy(server, r)
	}()
	_, _ = io.Copy(conn, server)
}
