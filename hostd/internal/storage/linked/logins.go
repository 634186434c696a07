package linked

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/warren-vm/warren/hostd/internal/image/registry"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
)

// answerTimeout is how long a connection waits for a fresh login. It then uses the last one, so that
// sandboxes read on while hostd or the control plane is away.
const answerTimeout = 10 * time.Second

// Logins asks hostd for a team's login before each connection, and so follows a change of password.
type Logins struct {
	wanted chan hostrpc.LoginRef
	logger *slog.Logger

	mu    sync.Mutex
	known map[hostrpc.LoginRef]*answer
	// clients were made from mirrors and allowed, the settings that hostd gave last.
	clients          *clients
	mirrors, allowed []string
}

type clients struct{ screened, unscreened *registry.Client }

type answer struct {
	given   bool
	login   hostrpc.RegistryLogin
	clients *clients
	next    chan struct{} // closed when the answer is replaced
}

// AwaitWanted implements storageapi.AwaitLoginWanted.
func (l *Logins) AwaitWanted(ctx context.Context, _ rpc.Empty) (hostrpc.LoginRef, error) {
	select {
	case ref := <-l.wanted:
		return ref, nil
	case <-ctx.Done():
		return hostrpc.LoginRef{}, ctx.Err()
	}
}

// Give implements storageapi.GiveLogin.
func (l *Logins) Give(_ context.Context, access storageapi.RegistryAccess) (rpc.Empty, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.clients == nil || !slices.Equal(l.mirrors, access.Mirrors) || !slices.Equal(l.allowed, access.Allowed) {
		made, err := newClients(access, l.logger)
		if err != nil {
			return rpc.Empty{}, rpc.Errorf(rpc.Invalid, "%v", err)
		}
		l.clients, l.mirrors, l.allowed = made, access.Mirrors, access.Allowed
	}
	if old := l.known[access.LoginRef]; old != nil {
		l.known[access.LoginRef] = &answer{given: true, login: access.Login, clients: l.clients, next: make(chan struct{})}
		close(old.next)
	}
	return rpc.Empty{}, nil
}

func newClients(access storageapi.RegistryAccess, logger *slog.Logger) (_ *clients, err error) {
	mirrors, allowed := make([]registry.Mirror, len(access.Mirrors)), make([]registry.Allowed, len(access.Allowed))
	for i, text := range access.Mirrors {
		if mirrors[i], err = registry.ParseMirror(text); err != nil {
			return nil, err
		}
	}
	for i, text := range access.Allowed {
		if allowed[i], err = registry.ParseAllowed(text); err != nil {
			return nil, err
		}
	}
	return &clients{registry.New(mirrors, allowed, logger), registry.NewUnscreened(mirrors, logger)}, nil
}

func (l *Logins) last(ref hostrpc.LoginRef) *answer {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.known[ref] == nil {
		l.known[ref] = &answer{next: make(chan struct{})}
	}
	return l.known[ref]
}

// access returns the login and client for one image. screened says that --allow-registry applies to it.
func (l *Logins) access(ref hostrpc.LoginRef, screened bool) registry.Access {
	return func(ctx context.Context) (hostrpc.RegistryLogin, *registry.Client, error) {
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
		if a := l.last(ref); a.given && screened {
			return a.login, a.clients.screened, nil
		} else if a.given {
			return a.login, a.clients.unscreened, nil
		}
		return hostrpc.RegistryLogin{}, nil, rpc.Errorf(rpc.Unavailable, "the control plane has not said which login to use for %s", ref.Registry)
	}
}
