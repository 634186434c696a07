package hostrpc

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/warren-vm/warren/internal/contract/rpc"
)

// Methods that the control plane serves to a host's proxy. The host keeps their results in memory only.
const (
	// WatchSecrets returns the wanted secrets whose revision is not the one that the host has. If there are
	// none, it waits for one, for up to WatchSecretsFor. A host calls it again and again while it wants
	// any. When it comes to want another, it abandons the call and makes a new one.
	//
	// A secret is given only once Raft shows that one of its sandboxes runs on the host and needs it. That is a
	// moment after Start or Update, so a guest's request waits for the secret, and those calls must not.
	WatchSecrets rpc.Method[WantedSecrets, SecretList] = "/control/v1/watch-secrets"
	// SignProxy certifies a key that the host has made as an intermediate authority below
	// Forwarding.Authority, whose own key never leaves the control plane. The host signs servers' names with
	// it, and asks again when a third of its life has passed or when a VM has another Authority.
	SignProxy rpc.Method[ProxyKey, ProxyCertificate] = "/control/v1/sign-proxy"
)

// WatchSecretsFor is shorter than a host's timeout for a call.
const WatchSecretsFor = 2 * time.Second

// WantedSecrets is the argument of WatchSecrets. It lists each secret of the host's VMs once.
type WantedSecrets struct {
	Wanted []WantedSecret `json:"wanted"`
}

// SecretRef names a secret, or the password of a SOCKSProxy.
type SecretRef struct {
	Team string `json:"team"`
	Name string `json:"name"`
}

// WantedSecret is a secret that a host needs.
type WantedSecret struct {
	SecretRef
	// Sandbox is the ID of the sandbox that was the last to be given settings that name it.
	Sandbox string `json:"sandbox"`
	// Oldest is the ID of the one that was given such settings longest ago. Raft may not show Sandbox yet,
	// and the others must not wait for that.
	Oldest string `json:"oldest,omitempty"`
	// Revision is that of the Secret that the host has, or empty.
	Revision string `json:"revision,omitempty"`
}

// SecretList is the result of WatchSecrets.
type SecretList struct {
	Secrets []Secret `json:"secrets,omitempty"`
}

// Secret replaces what the host has under that name.
type Secret struct {
	SecretRef
	// Revision is not empty, and changes with every other field.
	Revision string `json:"revision"`
	// Missing, if set, says why there is no value, as after a deletion.
	Missing string `json:"missing,omitempty"`
	Value   string `json:"value,omitempty"`
	Binding
}

// Binding limits where a secret is sent. With no Domains it limits nothing.
type Binding struct {
	// Domains are as the keys of HeaderRules.
	Domains []string `json:"domains,omitempty"`
	// Headers are the only ones that may carry it, since servers repeat some headers in their replies.
	Headers []string `json:"headers,omitempty"`
}

// CheckUse refuses to put the secret in that header of a request to the name, which may be a wildcard.
func (s Secret) CheckUse(name, header string) error {
	what := fmt.Sprintf("the secret %q", s.Name)
	if IsRandomName(s.Name) {
		what = "the secret of the randomized placeholder"
	}
	switch {
	case s.Missing != "":
		return fmt.Errorf("%s %s", what, s.Missing)
	case len(s.Domains) == 0:
		return nil
	case !slices.ContainsFunc(s.Domains, func(pattern string) bool { return Covers(pattern, name) }):
		return fmt.Errorf("%s is bound to %s, and cannot be sent to %s", what, strings.Join(s.Domains, ", "), name)
	case !slices.Contains(s.Headers, header):
		return fmt.Errorf("%s is bound to the headers %s, and cannot be sent in %s", what, strings.Join(s.Headers, ", "), header)
	}
	return nil
}

// ProxyKey is the argument of SignProxy.
type ProxyKey struct {
	// PublicKey is an ECDSA key in PKIX form.
	PublicKey []byte `json:"public_key"`
}

// ProxyCertificate is the result of SignProxy. Both are DER.
type ProxyCertificate struct {
	Certificate []byte `json:"certificate"`
	Authority   []byte `json:"authority"`
}

// RandomPrefix begins the name in a randomized placeholder. A header with one is set only on a request that
// has that header with the rule's very text, and is removed from the others.
const RandomPrefix = "v2."

var placeholderPattern = regexp.MustCompile(`\$\{e2b\.secrets\.([^{}]+)\}`)

// Placeholder returns the text that stands for a secret in a header's value.
func Placeholder(name string) string { return "${e2b.secrets." + name + "}" }

// Placeholders returns the names of the secrets in a header's value, in lower case.
func Placeholders(value string) (names []string) {
	for _, match := range placeholderPattern.FindAllStringSubmatch(value, -1) {
		names = append(names, strings.ToLower(match[1]))
	}
	return names
}

// IsRandomName reports whether a name is that of a randomized placeholder.
func IsRandomName(name string) bool { return strings.HasPrefix(name, RandomPrefix) }

// HasRandomPlaceholder reports whether a header's value holds a randomized placeholder.
func HasRandomPlaceholder(value string) bool {
	return slices.ContainsFunc(Placeholders(value), IsRandomName)
}

// fill replaces placeholders. It does not look for more of them in what it puts in.
func fill(value string, secret func(name string) (string, error)) (_ string, err error) {
	filled := placeholderPattern.ReplaceAllStringFunc(value, func(placeholder string) string {
		text, failed := secret(Placeholders(placeholder)[0])
		err = cmp.Or(err, failed)
		return text
	})
	if err != nil {
		return "", err
	}
	return filled, nil
}
