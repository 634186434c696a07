package linked

import (
	"context"
	"sync"
	"time"

	"github.com/warren-vm/warren/hostd/internal/registry"
	"github.com/warren-vm/warren/hostd/internal/volumeapi"
	"github.com/warren-vm/warren/internal/hostrpc"
	"github.com/warren-vm/warren/internal/rpc"
)

// answerTimeout is how long a connection waits for a fresh login. It then uses the last one, so that
// sandboxes read on while hostd or the control plane is away.
const answerTimeout = 10 * time.Second

// Logins asks hostd for a team's login before each connection, and so follows a change of password.
type Logins struct {
	wanted chan hostrpc.LoginRef

	mu    sync.Mutex
	known map[hostrpc.LoginRef]*answer
}

type answer struct {
	given   bool
	login   hostrpc.RegistryLogin
	mirrors []registry.Mirror
	next    chan struct{} // closed when the answer is replaced
}

// AwaitWanted implements volumeapi.AwaitLoginWanted.
func (l *Logins) AwaitWanted(ctx context.Context, _ rpc.Empty) (hostrpc.LoginRef, error) {
	select {
	case ref := <-l.wanted:
		return ref, nil
	case <-ctx.Done():
		return hostrpc.LoginRef{}, ctx.Err()
	}
}

// Give implements volumeapi.GiveLogin.
func (l *Logins) Give(_ context.Context, access volumeapi.RegistryAccess) (rpc.Empty, error) {
	a := &answer{given: true, login: access.Login, next: make(chan struct{})}
	for _, text := range access.Mirrors {
		m, err := registry.ParseMirror(text)
		if err != nil {
			return rpc.Empty{}, rpc.Errorf(rpc.Invalid, "%v", err)
		}
		a.mirrors = append(a.mirrors, m)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if old := l.known[access.LoginRef]; old != nil {
		l.known[access.LoginRef] = a
		close(old.next)
	}
	return rpc.Empty{}, nil
}

func (l *Logins) last(ref hostrpc.LoginRef) *answer {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.known[ref] == nil {
		l.known[ref] = &answer{next: make(chan struct{})}
	}
	return l.known[ref]
}

func (l *Logins) access(ref hostrpc.LoginRef) registry.Access {
	return func(ctx context.Context) (hostrpc.RegistryLogin, []registry.Mirror, error) {
		ctx, cancel := context.WithTimeout(ctx, answerTimeout)
		defer cancel()
		replaced := l.last(ref).next
		for wanted := l.wanted; ctx.Err() == nil; {
			select {
			case wanted <- ref:
				wanted = nil
			case <-replaced:
				cancel()
			case <-ctx.Done():
			}
		}
		if a := l.last(ref); a.given {
			return a.login, a.mirrors, nil
		}
		return hostrpc.RegistryLogin{}, nil, rpc.Errorf(rpc.Unavailable, "the control plane has not said which login to use for %s", ref.Registry)
	}
}
