package agent

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// envTimeout bounds how long a client that does not read can block the next one.
const envTimeout = 10 * time.Second

// listenEnv opens the socket on which programs that were started before the capture learn the
// sandbox's variables. Unlike a file, it costs a start nothing.
func listenEnv(path string) (*net.UnixListener, error) {
	l, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: path})
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o666); err != nil { // sendEnv checks the user, who can change
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

func (s *Server) serveEnv() {
	for {
		conn, err := s.env.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil { // such as a lack of descriptors, which passes
			time.Sleep(time.Second)
			continue
		}
		_ = s.sendEnv(conn) // the program sees no JSON; a log would let it flood the console
		_ = conn.Close()
	}
}

// sendEnv answers root and the default user alone, since variables often hold secrets.
func (s *Server) sendEnv(conn *net.UnixConn) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var peer *unix.Ucred
	failed := raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	if err := errors.Join(failed, err); err != nil {
		return err
	}
	if peer.Uid != 0 {
		if user, err := s.accounts.Lookup(""); err != nil || user.UID != peer.Uid {
			return fmt.Errorf("user %d is not the default one", peer.Uid)
		}
	}
	env := s.accounts.Defaults().Env
	if env == nil {
		env = map[string]string{}
	}
	if err := conn.SetWriteDeadline(time.Now().Add(envTimeout)); err != nil {
		return err
	}
	return json.NewEncoder(conn).Encode(env)
}
