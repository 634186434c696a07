package controlplane_test

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"fmt"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/pki"
	"github.com/warren-vm/warren/testkit/simhost"
)

// proxyHost is a simulated host, with what a real one's proxy does: it asks for secrets and sets headers.
type proxyHost struct {
	*simhost.Host
	c   *cluster
	to  func() rpc.Client
	has map[hostrpc.SecretRef]hostrpc.Secret
}

func (c *cluster) joinProxyHost(server func() string) *proxyHost {
	dir := c.t.TempDir()
	h := must(simhost.Join(c.ctx, simhost.Config{Dir: dir, Server: server, Token: c.secret("join.token"), Store: c.store}))
	transport := &http.Transport{TLSClientConfig: must(pki.Load(dir)).ClientTLS(), DisableKeepAlives: true}
	c.t.Cleanup(h.Down)
	eventually(c.t, "the host is ready", func() bool { listed, _ := c.Host(c.ctx, h.ID()); return listed.Ready })
	return &proxyHost{Host: h, c: c, has: map[hostrpc.SecretRef]hostrpc.Secret{}, to: func() rpc.Client {
		return rpc.Client{HTTP: &http.Client{Transport: transport}, Base: "https://" + server()}
	}}
}

func startWithProxy(t *testing.T) (*cluster, *proxyHost) {
	c := startBare(t)
	h := c.joinProxyHost(c.clusterAddress)
	c.host = h.Host
	c.awaitHealth()
	return c, h
}

// watch makes one call of WatchSecrets.
func (h *proxyHost) watch(sandbox, team, name string) ([]hostrpc.Secret, error) {
	ref := hostrpc.SecretRef{Team: team, Name: name}
	wanted := hostrpc.WantedSecret{SecretRef: ref, Sandbox: sandbox, Revision: h.has[ref].Revision}
	list, err := hostrpc.WatchSecrets.Call(h.c.ctx, h.to(), hostrpc.WantedSecrets{Wanted: []hostrpc.WantedSecret{wanted}})
	for _, s := range list.Secrets {
		h.has[s.SecretRef] = s
	}
	return list.Secrets, err
}

// fresh returns a secret as a host gets it that has just restarted.
func (h *proxyHost) fresh(sandbox, name string) (hostrpc.Secret, error) {
	clear(h.has)
	got, err := h.watch(sandbox, "default", name)
	if err != nil || len(got) != 1 {
		return hostrpc.Secret{}, fmt.Errorf("the host got %d secrets: %w", len(got), err)
	}
	return got[0], nil
}

// sends returns the header as a server gets it from the sandbox, or the proxy's refusal.
func (h *proxyHost) sends(sb client.Sandbox, domain, header string, sent ...string) string {
	f, headers := h.c.guest(sb).Egress.Forwarding, http.Header{header: sent}
	if !f.Opens(domain) {
		return "not opened"
	}
	if err := f.SetHeaders(domain, headers, func(name string) (hostrpc.Secret, error) { return h.fresh(sb.ID, name) }); err != nil {
		return err.Error()
	}
	return headers.Get(header)
}

func (h *proxyHost) wantSends(sb client.Sandbox, domain, header, want string) {
	h.c.t.Helper()
	if got := h.sends(sb, domain, header); !strings.Contains(got, want) {
		h.c.t.Errorf("%s to %s: got %q, want %q", header, domain, got, want)
	}
}

func bearer(domain, secret string) map[string]map[string]string {
	return map[string]map[string]string{domain: {"authorization": "Bearer " + hostrpc.Placeholder(secret)}}
}

func (c *cluster) createWith(template string, e client.Egress) (client.Sandbox, error) {
	return c.CreateSandbox(c.ctx, client.CreateSandboxRequest{Template: template, Egress: e})
}

func TestAUserCannotSendABoundSecretElsewhere(t *testing.T) {
	c, h := startWithProxy(t)
	u := c.as(c.newKey("default", user))
	// The user has a rule ready for a name that the operator will use.
	must(u.CreateSecret(c.ctx, client.SecretSpec{Name: "key", Value: "the user's"}))
	early := must(u.createWith("base", client.Egress{Headers: bearer("other.test", "key")}))
	h.wantSends(early, "other.test", "Authorization", "Bearer the user's")
	check(t, u.DeleteSecret(c.ctx, "key"))
	h.wantSends(early, "other.test", "Authorization", "does not exist")

	s := must(c.CreateSecret(c.ctx, client.SecretSpec{Name: "Key", Value: "hush", Domains: []string{"API.test", "*.sub.test"}}))
	h.wantSends(early, "other.test", "Authorization", "is bound to api.test, *.sub.test")
	fork := must(u.Fork(c.ctx, early.ID, client.ForkRequest{Count: 1}))[0].Sandbox
	h.wantSends(c.get(fork.ID), "other.test", "Authorization", "is bound to")

	for _, domain := range []string{"other.test", "*.test", "*.api.test", "sub.test", "xsub.test", "api.test.other.test"} {
		rules := client.Egress{Headers: bearer(domain, "KEY")}
		wantError(t, errOf(u.createWith("base", rules)), client.ErrForbidden, "is bound to")
		wantError(t, errOf(u.SetEgress(c.ctx, early.ID, rules)), client.ErrForbidden, "is bound to")
	}
	echoed := client.Egress{Headers: map[string]map[string]string{"api.test": {"Origin": s.Placeholder}}}
	wantError(t, errOf(u.createWith("base", echoed)), client.ErrForbidden, "cannot be sent in Origin")
	asLogin := client.Egress{Proxy: &client.EgressProxy{Address: "proxy.test:1080", Username: "u", Password: s.Placeholder}}
	wantError(t, errOf(u.createWith("base", asLogin)), client.ErrInvalid, "placeholder")
	for _, change := range []client.SecretChange{{Value: "x"}, {Domains: []string{}}, {Domains: []string{"other.test"}}, {Headers: []string{"Origin"}}} {
		wantError(t, errOf(u.UpdateSecret(c.ctx, s.ID, change)), client.ErrForbidden, "operator")
	}
	wantError(t, u.DeleteSecret(c.ctx, "key"), client.ErrForbidden, "operator")
	wantError(t, errOf(u.CreateSecret(c.ctx, client.SecretSpec{Name: "key", Value: "x"})), client.ErrConflict, "exists")
	u.want(http.StatusForbidden, http.MethodPost, "/secrets/key", `{"value":"x"}`)
	u.want(http.StatusForbidden, http.MethodDelete, "/secrets/key", "")
	foreign := client.CreateSandboxRequest{Egress: client.Egress{Headers: bearer("api.test", "key")}}
	wantError(t, errOf(c.addTeam("other").CreateSandbox(c.ctx, foreign)), client.ErrInvalid, "does not exist")

	// A new value through E2B's API, which knows no bindings, keeps the binding.
	c.want(http.StatusOK, http.MethodPost, "/secrets/key", `{"value":"hush again"}`)
	h.wantSends(early, "other.test", "Authorization", "is bound to")
	must(u.SetEgress(c.ctx, early.ID, client.Egress{Headers: bearer("*.deep.sub.test", "key")}))
	h.wantSends(early, "a.b.deep.sub.test", "Authorization", "Bearer hush again")
	h.wantSends(early, "deep.sub.test", "Authorization", "not opened")
}

func TestHostsGetTheSecretsOfTheirSandboxesAndEachChange(t *testing.T) {
	c, h := startWithProxy(t)
	must(c.CreateSecret(c.ctx, client.SecretSpec{Name: "key", Value: "first-value"}))
	must(c.CreateSecret(c.ctx, client.SecretSpec{Name: "unused", Value: "hush"}))
	must(c.addTeam("other").CreateSecret(c.ctx, client.SecretSpec{Name: "key", Value: "hush"}))
	proxy := &client.EgressProxy{Address: "proxy.test:1080", Username: "u", Password: "proxy-password"}
	sb := must(c.createWith("base", client.Egress{Headers: bearer("api.test", "key"), Proxy: proxy}))
	told := c.guest(sb).Egress.Forwarding
	if text := c.sendGuest(sb, http.MethodGet, "").body; strings.Contains(text, "first-value") || strings.Contains(text, proxy.Password) {
		t.Errorf("the settings, which a host keeps on its disk, are %s", text)
	}
	if password := must(h.fresh(sb.ID, told.Proxy.Password)); password.Value != proxy.Password || password.CheckUse("proxy.test", "Authorization") == nil {
		t.Errorf("the host has the password as %+v", password)
	}

	// One call that also wants something new returns at once, so the others need not wait to be refused.
	second := c.joinProxyHost(c.clusterAddress)
	other := must(c.createWith("base", client.Egress{}))
	want := func(sandbox, team, name string) hostrpc.WantedSecret {
		return hostrpc.WantedSecret{SecretRef: hostrpc.SecretRef{Team: team, Name: name}, Sandbox: sandbox}
	}
	got := must(hostrpc.WatchSecrets.Call(c.ctx, h.to(), hostrpc.WantedSecrets{Wanted: []hostrpc.WantedSecret{
		want(sb.ID, "default", "unused"), want(sb.ID, "other", "key"), want(other.ID, "default", "key"), want("nosuch", "default", "key"), want(sb.ID, "default", "key"),
	}})).Secrets
	if len(got) != 1 || got[0].Value != "first-value" {
		t.Errorf("the host got %+v", got)
	}

	// A sandbox that is still starting holds up no secret that an older one needs, and only such a one helps.
	starting, elsewhere := want("starting", "default", "key"), want("starting", "default", "unused")
	starting.Oldest, starting.Revision, elsewhere.Oldest = sb.ID, "earlier", sb.ID
	got = must(hostrpc.WatchSecrets.Call(c.ctx, h.to(), hostrpc.WantedSecrets{Wanted: []hostrpc.WantedSecret{elsewhere, starting}})).Secrets
	if len(got) != 1 || got[0].Value != "first-value" {
		t.Errorf("beside a sandbox that is starting, the host got %+v", got)
	}

	// A host that watches gets each change.
	must(h.fresh(sb.ID, "key"))
	seen := make(chan hostrpc.Secret, 2)
	watched := async(func() error {
		for len(seen) < cap(seen) {
			news, err := h.watch(sb.ID, "default", "key")
			if err != nil {
				return err
			}
			for _, s := range news {
				seen <- s
			}
		}
		return nil
	})
	must(c.UpdateSecret(c.ctx, "key", client.SecretChange{Value: "second-value"}))
	eventually(t, "the host has the new value", func() bool { return len(seen) == 1 })
	check(t, c.DeleteSecret(c.ctx, "key"))
	check(t, watched())
	if first, last := <-seen, <-seen; first.Value != "second-value" || last.Missing == "" || last.Value != "" {
		t.Errorf("the host saw %+v and %+v", first, last)
	}

	// A host that was silent through a change and an election gets it with its next call.
	must(c.CreateSecret(c.ctx, client.SecretSpec{Name: "key", Value: "third-value"}))
	c.restart()
	if got := must(h.watch(sb.ID, "default", "key")); len(got) != 1 || got[0].Value != "third-value" {
		t.Errorf("after its silence the host got %+v", got)
	}

	// The sandbox moves, and its guest's trust holds for the other host's key.
	eventually(t, "both hosts report", func() bool {
		return !slices.ContainsFunc(must(c.Hosts(c.ctx)), func(h client.Host) bool { return !h.Ready })
	})
	c.pause(sb.ID)
	must(c.CordonHost(c.ctx, h.ID()))
	if moved := c.resume(sb.ID); moved.Host != second.ID() || !reflect.DeepEqual(c.guest(sb).Egress.Forwarding, told) {
		t.Fatalf("on %s the sandbox has %+v", moved.Host, c.guest(sb).Egress.Forwarding)
	}
	second.wantSends(sb, "api.test", "Authorization", "Bearer third-value")
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	signed := must(hostrpc.SignProxy.Call(c.ctx, second.to(), hostrpc.ProxyKey{PublicKey: must(x509.MarshalPKIXPublicKey(key.Public()))}))
	issuer := must(x509.ParseCertificate(signed.Certificate))
	leaf := &x509.Certificate{DNSNames: []string{"api.test"}, NotBefore: issuer.NotBefore, NotAfter: issuer.NotAfter}
	trust := x509.VerifyOptions{DNSName: "api.test", Roots: x509.NewCertPool(), Intermediates: x509.NewCertPool()}
	trust.Roots.AddCert(must(x509.ParseCertificate(told.Authority)))
	trust.Intermediates.AddCert(issuer)
	must(must(x509.ParseCertificate(must(x509.CreateCertificate(rand.Reader, leaf, issuer, key.Public(), key)))).Verify(trust))
}

func TestAPoolSetsHeadersAndAProxy(t *testing.T) {
	c, h := startWithProxy(t)
	must(c.CreateSecret(c.ctx, client.SecretSpec{Name: "key", Value: "hush", Domains: []string{"api.test"}}))
	spec := client.PoolSpec{Warm: 1, Headers: bearer("api.test", "key")}
	pool := c.pool(spec)
	own := map[string]map[string]string{"*.test": {"AUTHORIZATION": "mine", "X-Own": "wide"}, "exact.test": {"X-Own": "exact"}}
	sb := must(c.createWith("web", client.Egress{Headers: own, Proxy: &client.EgressProxy{Address: "own.test:1"}}))
	h.wantSends(sb, "api.test", "Authorization", "Bearer hush")
	h.wantSends(sb, "api.test", "X-Own", "wide")
	h.wantSends(sb, "exact.test", "X-Own", "exact")
	if got := h.sends(sb, "exact.test", "Authorization"); got != "" {
		t.Errorf("an exact rule was merged with a wildcard's: %q", got)
	}

	spec = pool.Spec
	spec.Proxy = &client.EgressProxy{Address: "pool.test:1080", Username: "u", Password: "pool-password", TLS: true}
	if shown := must(c.UpdatePool(c.ctx, pool.ID, spec)).Spec.Proxy; *shown != (client.EgressProxy{Address: "pool.test:1080", Username: "u", TLS: true}) {
		t.Errorf("the pool shows the proxy %+v", shown)
	}
	proxy := c.guest(sb).Egress.Forwarding.Proxy
	if proxy.Address != "pool.test:1080" || !proxy.OfPool || must(h.fresh(sb.ID, proxy.Password)).Value != "pool-password" {
		t.Errorf("the sandbox has the proxy %+v", proxy)
	}
	mine := client.Egress{Proxy: &client.EgressProxy{Address: "own.test:1"}}
	wantError(t, errOf(c.createWith("web", mine)), client.ErrInvalid, "pool.test:1080")
	wantError(t, errOf(c.SetEgress(c.ctx, sb.ID, mine)), client.ErrInvalid, "pool.test:1080")

	// A build cannot be given the password, and must not go round the proxy.
	c.build(client.TemplateSpec{Name: "child", FromTemplate: c.snapshot(sb.ID, "").ID, Run: []string{"step"}})
	if builds := c.host.Builds(); !reflect.DeepEqual(builds[len(builds)-1].Egress, hostrpc.Egress{Deny: []string{"0.0.0.0/0"}}) {
		t.Errorf("the build had %+v", builds[len(builds)-1].Egress)
	}
}

func TestRulesThatNeedTheProxyStayOffAHostWithoutIt(t *testing.T) {
	c := startBare(t)
	c.host = c.join(simhost.Config{NoEgressProxy: true})
	c.awaitHealth()
	pool := c.pool(client.PoolSpec{Warm: 2})
	old := c.create("web")
	needy := []client.Egress{
		{Headers: map[string]map[string]string{"api.test": {"X-A": "b"}}},
		{Proxy: &client.EgressProxy{Address: "proxy.test:1080"}},
		{NoInternet: true, AllowOut: []string{"api.test"}},
	}
	for _, rules := range needy {
		wantError(t, errOf(c.createWith("web", rules)), client.ErrUnavailable, "egress proxy")
		wantError(t, errOf(c.SetEgress(c.ctx, old.ID, rules)), client.ErrUnavailable, "egress proxy")
	}
	c.wantEgress("after the refusals", old, hostrpc.Egress{})
	able := c.join(simhost.Config{})
	for _, rules := range needy {
		if sb := must(c.createWith("web", rules)); sb.Host != able.ID() {
			t.Errorf("a sandbox with %+v is on the host without the proxy", rules)
		}
	}
	pool.Spec.AllowOut, pool.Spec.DenyOut = []string{"api.test"}, []string{"0.0.0.0/0"}
	must(c.UpdatePool(c.ctx, pool.ID, pool.Spec))
	must(c.SetEgress(c.ctx, old.ID, client.Egress{DenyOut: []string{"192.0.2.1"}}))
	c.wantEgress("one that runs already", old, hostrpc.Egress{Deny: []string{"192.0.2.1"}, Within: &hostrpc.Egress{Allow: pool.Spec.AllowOut, Deny: pool.Spec.DenyOut}})
	c.host.Mute(true) // or an update that a report has started could follow the call below
	pool.Spec.Proxy = needy[1].Proxy
	must(c.UpdatePool(c.ctx, pool.ID, pool.Spec))
	c.wantEgress("once its pool demands a proxy", old, hostrpc.Egress{Deny: []string{"0.0.0.0/0"}})
	must(c.SetEgress(c.ctx, old.ID, client.Egress{}))
	c.host.GainEgressProxy()
	c.host.Mute(false)
	eventually(t, "it gets its pool's rules once its host has the proxy", func() bool {
		return slices.ContainsFunc(c.host.Guests(), func(g simhost.Guest) bool { return g.Sandbox == old.ID && g.Egress.Forwarding != nil })
	})
}

func TestBadSecretsAndRulesAreRefusedWithoutRepeatingValues(t *testing.T) {
	c := startCluster(t)
	c.want(http.StatusCreated, http.MethodPost, "/secrets", `{"name":"random","value":"hush","randomizedPlaceholder":true}`)
	header := func(name, value string) string {
		return fmt.Sprintf(`POST /v2/sandboxes {"network":{"rules":{"a.test":[{"transform":{"headers":{%q:%q}}}]}}}`, name, value)
	}
	proxy := func(fields string) string { return `POST /v2/sandboxes {"network":{"egressProxy":{` + fields + `}}}` }
	for call, want := range map[string]string{
		`POST /secrets {"name":"hush hush","value":"a"}`:                            "name",
		`POST /secrets {"name":"sec_a","value":"hush"}`:                             "sec_",
		`POST /secrets {"name":"a"}`:                                                "missing",
		`POST /secrets {"name":"a","value":"hush\r\nHost: b"}`:                      "line break",
		`POST /secrets {"name":"a","value":["hush"]}`:                               "array",
		`POST /secrets/random {"metadata":{}}`:                                      "missing",
		`POST /warren/v1/secrets/random {"value":""}`:                               "changes nothing",
		`POST /warren/v1/secrets {"name":"a","value":"hush","domains":["*"]}`:       "domain",
		`POST /warren/v1/secrets {"name":"a","value":"hush","headers":["X-A"]}`:     "only if",
		`POST /secrets {"name":"a","value":"` + strings.Repeat("hush", 4097) + `"}`: "longer",
		`POST /v2/sandboxes {"network":{"rules":{"*":[]}}}`:                         "not a domain",
		`POST /v2/sandboxes {"network":{"rules":{"192.0.2.1":[]}}}`:                 "not a domain",
		`POST /v2/sandboxes {"network":{"rules":{"a.test":[],"A.test":[]}}}`:        "twice",
		`POST /v2/sandboxes {"network":{"rules":{"a.test":[{"redirect":{}}]}}}`:     "redirect",
		header("host", "hush"):                                                      "cannot set Host",
		header("Proxy-Authorization", "hush"):                                       "cannot set",
		header("Authorization: hush", ""):                                           "name",
		header("X-A", "hush\nX-B: c"):                                               "line break",
		header("X-A", strings.Repeat("hush", 4097)):                                 "size",
		header("X-A", "hush ${e2b.identity.tokens.aws}"):                            "IAM tokens",
		header("X-A", "hush ${e2b.secret.a}"):                                       "placeholder",
		header("X-A", "hush ${e2b.secrets.proxy/a}"):                                "placeholder",
		header("X-A", "hush ${e2b.secrets.nosuch}"):                                 "does not exist",
		header("X-A", "hush ${e2b.secrets.random}"):                                 "randomized",
		proxy(`"address":"socks5://u:hush@a.test:1"`):                               "address",
		proxy(`"address":"a.test:0"`):                                               "address",
		proxy(`"address":"a.test:1","password":"hush"`):                             "no username",
		proxy(`"address":"a.test:1","tls":{"enabled":false,"serverName":"b"}`):      "TLS is off",
		proxy(`"address":"a.test:1","tls":{"enabled":true,"caCert":"hush"}`):        "PEM",
	} {
		parts := strings.SplitN(call, " ", 3)
		if res := c.send(parts[0], parts[1], parts[2]); res.status != http.StatusBadRequest || !strings.Contains(res.body, want) || strings.Contains(res.body, "hush") {
			t.Errorf("%.120s: got %d %s, want %q", call, res.status, res.body, want)
		}
	}
	if left := len(c.list()) + len(must(c.Secrets(c.ctx))); left != 1 {
		t.Errorf("there are %d sandboxes and secrets, want the first secret", left)
	}
}

func TestARandomizedPlaceholderIsFilledOnlyWhereItIsSent(t *testing.T) {
	c, h := startWithProxy(t)
	var s struct{ Placeholder string }
	c.want(http.StatusCreated, http.MethodPost, "/secrets", `{"name":"key","value":"hush","randomizedPlaceholder":true}`).into(&s)
	body := `{"network":{"egressProxy":{"address":"a.test:1","username":"u","password":"p"},"rules":{"API.test":[` +
		`{"transform":{"headers":{"x-b":"first","X-A":" Key ` + s.Placeholder + `"}}},{"transform":{"headers":{"X-B":"last"}}}]}}}`
	var first, again e2bSandbox
	c.want(http.StatusCreated, http.MethodPost, "/v2/sandboxes", body, "Idempotency-Key", "k").into(&first)
	if c.want(http.StatusCreated, http.MethodPost, "/v2/sandboxes", body, "Idempotency-Key", "k").into(&again); again.SandboxID != first.SandboxID {
		t.Error("a repeated create made another sandbox")
	}
	c.want(http.StatusConflict, http.MethodPost, "/v2/sandboxes", strings.Replace(body, `"p"`, `"q"`, 1), "Idempotency-Key", "k")
	for sent, want := range map[string]string{"Key " + s.Placeholder: "Key hush", s.Placeholder: "", "other": ""} {
		if got := h.sends(first.sandbox(), "api.test", "X-A", sent); got != want {
			t.Errorf("%q became %q, want %q", sent, got, want)
		}
	}
	const shown = `"rules":{"api.test":[{"transform":{"headers":{"X-B":"last"}}}]},"egressProxy":{"address":"a.test:1","username":"u"}`
	if res := c.want(http.StatusOK, http.MethodGet, first.path(""), ""); !strings.Contains(res.body, shown) {
		t.Error(res.body)
	}
}
