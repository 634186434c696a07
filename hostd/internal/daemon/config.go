package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"path/filepath"
	"strings"

	"github.com/warren-vm/warren/hostd/internal/image"
	"github.com/warren-vm/warren/hostd/internal/setup/platform"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/hostd/internal/vm/network"
	"github.com/warren-vm/warren/hostd/internal/vm/slot"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

// Defaults of Config's fields.
const (
	DefaultDataDir      = "/var/lib/warren-host"
	DefaultServer       = "127.0.0.1:8001"
	DefaultListen       = "127.0.0.1:8002"
	DefaultCacheBytes   = 20 << 30
	DefaultSpareSlots   = slot.Auto
	DefaultResumeSlots  = slot.Auto
	DefaultMaxSandboxes = 1024
	DefaultOvercommit   = 16
)

// minMemoryBytes is the lowest MemoryBytes.
const minMemoryBytes = 256 << 20

// Config is all that hostd's flags can say. A zero field has its default, except the numbers of slots.
type Config struct {
	platform.Options
	DataDir       string
	Server        string
	JoinTokenFile string
	Listen        string
	Advertise     string
	MetricsListen string
	Store         string
	CacheBytes    int64
	Block         storageapi.Block
	PersistentDir string
	CgroupParent  string
	SandboxNet    netip.Prefix
	DNS           []netip.AddrPort
	AllowPrivate  []netip.Prefix
	SpareSlots    int
	ResumeSlots   int
	MaxSandboxes  int
	MemoryBytes   int64
	Overcommit    float64
	Labels        hostrpc.Labels
	Images        image.Options
	Logger        *slog.Logger

	// pauseAndExit makes Run return once it has paused the sandboxes that it adopted.
	pauseAndExit bool
}

// servers returns the addresses in Server, which commas separate.
func (c *Config) servers() []string {
	return strings.Split(strings.ReplaceAll(c.Server, " ", ""), ",")
}

func (c *Config) complete() (err error) {
	c.Server = cmp.Or(c.Server, DefaultServer)
	for _, server := range c.servers() {
		if _, _, err := net.SplitHostPort(server); err != nil {
			return fmt.Errorf("--server: %q is not a node's cluster address, such as 10.0.0.1:8001", server)
		}
	}
	c.Serving = true
	c.Listen = cmp.Or(c.Listen, DefaultListen)
	c.CacheBytes = cmp.Or(c.CacheBytes, DefaultCacheBytes)
	c.MaxSandboxes = cmp.Or(c.MaxSandboxes, DefaultMaxSandboxes)
	c.Overcommit = cmp.Or(c.Overcommit, DefaultOvercommit)
	c.SandboxNet = cmp.Or(c.SandboxNet, network.DefaultRange)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	switch {
	case c.Store == "":
		return errors.New("--store is required: a directory that all hosts share, or s3://bucket/prefix")
	case c.SpareSlots < slot.Auto || c.SpareSlots > 1024:
		return fmt.Errorf("--spare-slots is %d, and must be from 0 to 1024, or -1", c.SpareSlots)
	case c.ResumeSlots < slot.Auto || c.ResumeSlots > 1024:
		return fmt.Errorf("--resume-slots is %d, and must be from 0 to 1024, or -1", c.ResumeSlots)
	case c.MaxSandboxes < 0:
		return fmt.Errorf("--max-sandboxes is %d, and must be positive", c.MaxSandboxes)
	case c.MemoryBytes != 0 && c.MemoryBytes < minMemoryBytes:
		return fmt.Errorf("--memory-limit is %d bytes, and must be at least 256MiB", c.MemoryBytes)
	case !(c.Overcommit >= 0.1 && c.Overcommit <= 1000): // or not a number
		return fmt.Errorf("--overcommit is %g, and must be from 0.1 to 1000", c.Overcommit)
	}
	if err := c.Labels.Check("--labels"); err != nil {
		return err
	}
	if !strings.Contains(c.Store, "://") {
		if c.Store, err = filepath.Abs(c.Store); err != nil {
			return err
		}
	}
	c.DataDir, err = filepath.Abs(cmp.Or(c.DataDir, DefaultDataDir))
	c.PersistentDir = cmp.Or(c.PersistentDir, filepath.Join(c.DataDir, "trees"))
	return err
}

// route returns the local and remote addresses of a connection to the server. It sends nothing.
func route(ctx context.Context, server string) (local, remote net.IP, err error) {
	conn, err := (&net.Dialer{Timeout: callTimeout}).DialContext(ctx, "udp", server)
	if err != nil {
		return nil, nil, err
	}
	defer conn.Close()
	return conn.LocalAddr().(*net.UDPAddr).IP, conn.RemoteAddr().(*net.UDPAddr).IP, nil
}

// checkReachable refuses to serve on loopback alone when a node is another machine. Such a host
// would join and report, and no call would reach it.
func checkReachable(ctx context.Context, cfg Config, listening *net.TCPAddr) error {
	if cfg.Advertise != "" || !listening.IP.IsLoopback() {
		return nil
	}
	for _, server := range cfg.servers() {
		// A name may not resolve yet, and joining waits for that.
		if local, remote, err := route(ctx, server); err == nil && !remote.IsLoopback() && !remote.Equal(local) {
			return fmt.Errorf("the node at %s cannot reach this host at %s: set --listen (WARREN_LISTEN) to an address such as %s",
				server, listening, &net.TCPAddr{IP: local, Port: listening.Port})
		}
	}
	return nil
}

// advertised returns the address at which the control plane can reach this host.
func advertised(ctx context.Context, cfg Config, listening *net.TCPAddr) (string, error) {
	if cfg.Advertise != "" {
		if _, _, err := net.SplitHostPort(cfg.Advertise); err != nil {
			return "", fmt.Errorf("--advertise: %w", err)
		}
		return cfg.Advertise, nil
	}
	if !listening.IP.IsUnspecified() {
		return listening.String(), nil
	}
	local, _, err := route(ctx, cfg.servers()[0])
	if err != nil {
		return "", fmt.Errorf("find this host's address, which --advertise can give: %w", err)
	}
	return (&net.TCPAddr{IP: local, Port: listening.Port}).String(), nil
}
