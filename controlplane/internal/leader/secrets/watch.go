package secrets

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/keyring"
	"github.com/warren-vm/warren/controlplane/internal/leader/launch"
	"github.com/warren-vm/warren/controlplane/internal/leader/term"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/await"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

const (
	// missingRevision is that of a secret that does not exist. passwordRevision is that of every SOCKS5
	// password, whose name changes with it.
	missingRevision  = "missing"
	passwordRevision = "password"

	// deliveryWait bounds how long a change waits for hosts.
	deliveryWait = 3 * time.Second
	// returnWait is how long after its last call has ended a host still counts as watching.
	returnWait = time.Second
	// commitGap spaces the looks of a call that waits for a sandbox's commit, however often the state changes.
	commitGap = 2 * time.Millisecond
)

// watches knows which revisions the hosts have, from their calls of WatchSecrets.
type watches struct {
	// changed is raised after each change of a secret, and called when a host's call begins.
	changed, called await.Signal

	mu     sync.Mutex
	byHost map[string]*watch
}

type watch struct {
	has map[hostrpc.SecretRef]string
}

// begin notes what a host has, until its next call or until returnWait after end.
func (ws *watches) begin(host string, wanted []hostrpc.WantedSecret) (end func()) {
	w := &watch{has: map[hostrpc.SecretRef]string{}}
	for _, s := range wanted {
		if s.Revision != passwordRevision {
			w.has[s.SecretRef] = s.Revision
		}
	}
	ws.mu.Lock()
	ws.byHost[host] = w
	ws.mu.Unlock()
	ws.called.Raise()
	return func() {
		time.AfterFunc(returnWait, func() {
			ws.mu.Lock()
			defer ws.mu.Unlock()
			if ws.byHost[host] == w {
				delete(ws.byHost, host)
				ws.called.Raise()
			}
		})
	}
}

// behind reports whether a host that watches has another revision.
func (ws *watches) behind(ref hostrpc.SecretRef, revision string) bool {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	for _, w := range ws.byHost {
		if has, ok := w.has[ref]; ok && has != revision {
			return true
		}
	}
	return false
}

// deliver wakes the hosts' calls, and waits until those hosts have the revision or a later change has come. A
// host that does not watch now gets it with its next call.
func (o *Owner) deliver(ctx context.Context, s state.Secret, revision string) {
	ref := hostrpc.SecretRef{Team: s.Team, Name: s.Reference()}
	o.watches.changed.Raise()
	for giveUp := time.After(deliveryWait); ; {
		called := o.watches.called.Next()
		if now, _ := describe(o.term.View(), ref); now.Revision != revision || !o.watches.behind(ref, revision) {
			return
		}
		select {
		case <-called:
		case <-giveUp:
			return
		case <-ctx.Done():
			return
		}
	}
}

// Watch implements hostrpc.WatchSecrets for the calling host.
func (o *Owner) Watch(ctx context.Context, host string, wanted []hostrpc.WantedSecret) (hostrpc.SecretList, error) {
	defer o.watches.begin(host, wanted)()
	for over := time.After(hostrpc.WatchSecretsFor); ; {
		changed, committed := o.watches.changed.Next(), o.term.Store.Changed()
		news, withheld, err := o.news(host, wanted)
		if err != nil || len(news) > 0 {
			return hostrpc.SecretList{Secrets: news}, err
		}
		if !withheld {
			committed = nil
		}
		select {
		case <-changed:
		case <-committed:
			await.Sleep(ctx, commitGap)
		case <-over:
			return hostrpc.SecretList{}, nil
		case <-ctx.Done():
			return hostrpc.SecretList{}, ctx.Err()
		case <-o.term.Ctx.Done():
			return hostrpc.SecretList{}, term.ErrSteppedDown
		}
	}
}

// news returns the secrets that the host should have and has not. withheld says that it wants others too, which
// the state does not show a need for.
func (o *Owner) news(host string, wanted []hostrpc.WantedSecret) (news []hostrpc.Secret, withheld bool, _ error) {
	view := o.term.View()
	for _, w := range wanted {
		if w.Revision == passwordRevision {
			continue
		}
		told, record := describe(view, w.SecretRef)
		if told.Revision == w.Revision {
			continue
		}
		sb, needed := findUser(view, host, w)
		if !needed {
			withheld = true
			continue
		}
		place, sealed := keyring.SecretPlace(record), record.Sealed
		if p, _ := launch.ProxyOf(view, sb); p != nil && launch.PasswordName(*p) == w.Name {
			// The binding allows no header, so no rule can send the password to a server.
			told = hostrpc.Secret{SecretRef: w.SecretRef, Revision: passwordRevision, Binding: hostrpc.Binding{Domains: []string{p.Address}}}
			place, sealed = keyring.PasswordPlace(sb.Team, *p), p.Sealed
		}
		if told.Missing == "" {
			key, err := o.term.Keys.Current()
			if err != nil {
				return nil, false, err
			}
			value, err := key.Open(place, sealed)
			if told.Value = string(value); err != nil {
				told.Missing = "cannot be decrypted, as after a restore without the key; set it again"
			}
		}
		news = append(news, told)
	}
	return news, withheld, nil
}

// findUser returns the one of the sandboxes that the host has named which, by the state, runs there and needs the secret.
func findUser(view state.View, host string, w hostrpc.WantedSecret) (state.Sandbox, bool) {
	for _, id := range []string{w.Sandbox, w.Oldest} {
		sb, _ := view.SandboxByID(id)
		if sb.HasVM() && sb.Host == host && sb.Team == w.Team && slices.Contains(launch.EgressOf(view, sb).Forwarding.SecretNames(), w.Name) {
			return sb, true
		}
	}
	return state.Sandbox{}, false
}

// SignProxy implements hostrpc.SignProxy for the calling host.
func (o *Owner) SignProxy(host string, key hostrpc.ProxyKey) (c hostrpc.ProxyCertificate, _ error) {
	authority, err := o.term.Keys.ProxyAuthority()
	if err == nil {
		c.Certificate, c.Authority, err = authority.SignProxy(host, key.PublicKey)
	}
	return c, err
}
