package cli

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/warren-vm/warren/internal/atomicfile"
	"github.com/warren-vm/warren/internal/flagenv"
)

const (
	configVersion  = 1
	maxConfigBytes = 1 << 20
)

// config is the file of named contexts.
type config struct {
	Version  int              `json:"version"`
	Current  string           `json:"current,omitempty"`
	Contexts map[string]login `json:"contexts"`
}

// login is a cluster, and a key for it.
type login struct {
	Endpoint string `json:"endpoint"`
	APIKey   string `json:"api_key"`
}

// configPath returns the path of the file of contexts, or "" for a user without a home directory.
func configPath() string {
	if path := flagenv.Lookup("config"); path != "" {
		return path
	}
	dir, err := os.UserConfigDir()
	if err != nil {
		return ""
	}
	return filepath.Join(dir, "warren", "config.json")
}

// loadConfig reads the file of contexts. A missing file gives an empty config.
func loadConfig() (config, error) {
	c, path := config{Version: configVersion, Contexts: map[string]login{}}, configPath()
	f, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return c, nil
	} else if err != nil {
		return c, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxConfigBytes+1))
	if err != nil {
		return c, err
	}
	if info, err := f.Stat(); err == nil && len(data) > 0 && info.Mode().Perm()&0o077 != 0 {
		return c, fmt.Errorf("%s holds keys, and is open to other users\nRun: chmod 600 %s", path, shellQuote(path))
	}
	if err := c.parse(data); err != nil {
		return c, fmt.Errorf("%s: %w\nMend the file, or delete it and run `warren auth login`", path, err)
	}
	return c, nil
}

func (c *config) parse(data []byte) error {
	data = bytes.TrimPrefix(data, []byte("\ufeff"))
	switch {
	case len(data) > maxConfigBytes:
		return fmt.Errorf("the file exceeds %d bytes", maxConfigBytes)
	case bytes.IndexByte(data, 0) >= 0:
		return errors.New("the file seems to be UTF-16, and must be UTF-8")
	case len(bytes.TrimSpace(data)) == 0:
		return nil
	}
	var read config
	err := json.Unmarshal(data, &read)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return fmt.Errorf("line %d is not JSON: %w", 1+bytes.Count(data[:syntax.Offset], []byte("\n")), err)
	}
	if read.Version > configVersion {
		return fmt.Errorf("the file has version %d, which needs a newer warren", read.Version)
	}
	strict := json.NewDecoder(bytes.NewReader(data))
	strict.DisallowUnknownFields()
	if err := strict.Decode(&read); err != nil {
		return err
	}
	c.Current = flagenv.Clean(read.Current)
	for name, l := range read.Contexts {
		l = login{flagenv.Clean(l.Endpoint), flagenv.Clean(l.APIKey)}
		if l.Endpoint == "" || l.APIKey == "" {
			return fmt.Errorf("the context %q needs an endpoint and an api_key", name)
		}
		c.Contexts[flagenv.Clean(name)] = l
	}
	return nil
}

// editConfig changes the file under a lock, so that logins at the same time keep each other's keys.
func editConfig(change func(*config) error) error {
	path := configPath()
	if path == "" {
		return errors.New("there is no home directory to keep contexts in\nSet WARREN_CONFIG to a file's path")
	}
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file", path)
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer dir.Close()
	if err := syscall.Flock(int(dir.Fd()), syscall.LOCK_EX); err != nil {
		return fmt.Errorf("lock %s: %w", dir.Name(), err)
	}
	c, err := loadConfig()
	if err != nil {
		return err
	}
	if err := change(&c); err != nil {
		return err
	}
	data, err := json.MarshalIndent(c, "", "  ")
	if err != nil {
		return err
	}
	return atomicfile.Write(path, append(data, '\n'), 0o600)
}

func (c config) names() []string { return slices.Sorted(maps.Keys(c.Contexts)) }

func (c config) find(name string) (login, error) {
	l, ok := c.Contexts[name]
	if !ok {
		return l, fmt.Errorf("there is no context %q\n`warren auth list` shows what exists, and `warren auth login NAME` adds one", name)
	}
	return l, nil
}

// chooseLogin takes each setting from its flag, a context that was asked for, its variable, or the
// current context, in that order. A stored key goes only to the endpoint that it was stored with.
func (a *app) chooseLogin() (login, error) {
	given, name := login{a.endpoint, a.apiKey}, cmp.Or(a.context, flagenv.Lookup("context"))
	if name == "" {
		given = login{cmp.Or(given.Endpoint, flagenv.Lookup("endpoint")), cmp.Or(given.APIKey, flagenv.Lookup("api-key"))}
	}
	if given.Endpoint != "" && given.APIKey != "" {
		return given, nil
	}
	c, err := loadConfig()
	if err != nil {
		return given, err
	}
	stored := login{Endpoint: "http://" + defaultListen}
	if name = cmp.Or(name, c.Current); name != "" {
		if stored, err = c.find(name); err != nil {
			return given, err
		}
	}
	given.Endpoint = cmp.Or(given.Endpoint, stored.Endpoint)
	if given.APIKey == "" && strings.TrimRight(given.Endpoint, "/") == strings.TrimRight(stored.Endpoint, "/") {
		given.APIKey = stored.APIKey
	}
	if given.APIKey == "" {
		return given, fmt.Errorf("no API key for %s\n%s", given.Endpoint, keyAdvice)
	}
	return given, nil
}
