package api

import (
	"cmp"
	"encoding/json"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/state"
)

// This file reads a sandbox's settings from the requests of both APIs, checks them, and shows them.
// From here on they travel whole, as a state.Settings, until vms.SettingsOf tells the host its share.

// fieldNames holds what an API calls the settings that both have, for the messages of checks.
type fieldNames struct{ env, allow, deny, dnsServers, headers, proxy string }

var (
	warrenFields = fieldNames{"env", "allow_out", "deny_out", "dns_servers", "headers", "proxy"}
	e2bFields    = fieldNames{"envVars", "allowOut", "denyOut", "dnsServers", "network.rules", "network.egressProxy"}
)

func checkSettings(s state.Settings, names fieldNames) error {
	return cmp.Or(checkEnv(names.env, s.Env), checkEgress(s.Egress, names), checkHTTPSPorts(s.HTTPSPorts),
		checkSize("metadata", s.Metadata, maxMetadataBytes), checkMounts(s.Mounts))
}

func readSettings(req client.CreateSandboxRequest) (state.Settings, error) {
	timeout, err := secondsOrDefault(req.TimeoutSeconds)
	size, badSize := readSize(req)
	s := state.Settings{
		Env: req.Env, Metadata: req.Metadata, Mounts: mapped(req.Mounts, readMount), Egress: readEgress(req.Egress),
		PrivateTraffic: req.PrivateTraffic, AutoPause: req.AutoPause, AutoResume: req.AutoResume, Timeout: timeout, Entrypoint: req.Entrypoint,
		Size: size,
	}
	return s, cmp.Or(err, badSize, checkSettings(s, warrenFields))
}

func readEgress(e client.Egress) state.Egress {
	return state.Egress{NoInternet: e.NoInternet, Allow: e.AllowOut, Deny: e.DenyOut, DNSServers: e.DNSServers, Forward: readForward(e.Headers, e.Proxy)}
}

// showSettings leaves out the variables, which may be secrets.
func showSettings(w *client.Sandbox, s state.Settings) {
	w.Metadata, w.Mounts, w.PrivateTraffic, w.AutoPause, w.AutoResume = s.Metadata, mapped(s.Mounts, wireMount), s.PrivateTraffic, s.AutoPause, s.AutoResume
	w.Entrypoint = s.Entrypoint
	if e := s.Egress; !e.IsZero() {
		w.Egress = client.Egress{NoInternet: e.NoInternet, AllowOut: e.Allow, DenyOut: e.Deny, DNSServers: e.DNSServers}
		w.Egress.Headers, w.Egress.Proxy = showForward(e.Forward)
	}
}

// egressFields are the outbound options, which create and PUT .../network share.
func egressFields(e *state.Egress, forward *e2bForward) fields {
	return fields{
		"allowOut":    &e.Allow,
		"denyOut":     &e.Deny,
		"dnsServers":  &e.DNSServers,
		"rules":       &forward.Rules,
		"egressProxy": &forward.EgressProxy,
	}
}

// readE2BSettings decodes the body of a create.
func readE2BSettings(r request, defaultTimeout int) (template string, s state.Settings, err error) {
	template = state.BaseTemplate
	var mcp json.RawMessage
	var mounts []e2bMount
	var retention *int
	var size e2bSize
	var forward e2bForward
	timeout, internet, public, keepMemory, loopback := defaultTimeout, true, true, true, true
	network := egressFields(&s.Egress, &forward)
	network["allowPublicTraffic"], network["maskRequestHost"], network["exposeLocalhostPorts"] = &public, &s.MaskHost, &loopback
	network["httpsPorts"] = &s.HTTPSPorts
	err = r.decodeFields(fields{
		"templateID": &template, "timeout": &timeout, "metadata": &s.Metadata, "envVars": &s.Env,
		"cpuCount": &size.cpus, "memoryMB": &size.memoryMiB,
		"secure":                new(bool), // every sandbox is
		"allow_internet_access": &internet, "network": network,
		"autoPause": &s.AutoPause, "autoPauseMemory": &keepMemory, "autoResume": fields{"enabled": &s.AutoResume},
		"volumeMounts": &mounts, "iam": unsupported("IAM tokens"), "mcp": &mcp, retentionField: &retention,
	})
	if err == nil {
		s.PausedRetention, err = readRetention(retention)
	}
	if err != nil {
		return "", s, err
	}
	s.Mounts, s.Egress.Forward = mapped(mounts, readE2BMount), forward.read()
	s.Egress.NoInternet, s.PrivateTraffic, s.AutoPauseDiskOnly = !internet, !public, !keepMemory
	switch {
	case mcp != nil:
		// Programs know these first words from the SDKs, for a template without a gateway.
		return "", s, invalidf(`Failed to start MCP gateway: the option "mcp" is not supported, since Warren has no MCP gateway`)
	case template == "":
		return "", s, invalidf("templateID is empty; leave it out for the template %q", state.BaseTemplate)
	case !loopback:
		return "", s, invalidf(`the option "network.exposeLocalhostPorts" cannot be false: the gateway reaches every port of a sandbox`)
	case s.AutoPauseDiskOnly && (s.AutoResume || !s.AutoPause):
		return "", s, invalidf("autoPauseMemory can be false only with autoPause, and without autoResume")
	case s.MaskHost != "" && !maskHostPattern.MatchString(s.MaskHost):
		return "", s, invalidf("network.maskRequestHost is %.100q, and must be a host name with an optional port", s.MaskHost)
	}
	if s.Size, err = size.read(); err != nil {
		return "", s, err
	}
	s.Timeout, err = seconds("timeout", timeout)
	return template, s, cmp.Or(err, checkSettings(s, e2bFields))
}

// e2bSettings is the part of a sandbox's details that shows its settings.
type e2bSettings struct {
	AllowInternetAccess bool `json:"allowInternetAccess"`
	Network             struct {
		AllowPublicTraffic bool     `json:"allowPublicTraffic"`
		AllowOut           []string `json:"allowOut,omitempty"`
		DenyOut            []string `json:"denyOut,omitempty"`
		DNSServers         []string `json:"dnsServers,omitempty"`
		HTTPSPorts         []int    `json:"httpsPorts,omitempty"`
		MaskRequestHost    string   `json:"maskRequestHost,omitempty"`
		e2bForward
	} `json:"network"`
	Lifecycle struct {
		OnTimeout  string `json:"onTimeout"`
		AutoResume bool   `json:"autoResume"`
	} `json:"lifecycle"`
}

func e2bSettingsOf(s state.Settings) e2bSettings {
	w := e2bSettings{AllowInternetAccess: !s.Egress.NoInternet}
	w.Network.AllowPublicTraffic, w.Network.MaskRequestHost = !s.PrivateTraffic, s.MaskHost
	w.Network.AllowOut, w.Network.DenyOut = s.Egress.Allow, s.Egress.Deny
	w.Network.DNSServers, w.Network.HTTPSPorts = s.Egress.DNSServers, s.HTTPSPorts
	w.Network.e2bForward = e2bForwardOf(s.Egress.Forward)
	if w.Lifecycle.OnTimeout, w.Lifecycle.AutoResume = "kill", s.AutoResume; s.AutoPause {
		w.Lifecycle.OnTimeout = "pause"
	}
	return w
}
