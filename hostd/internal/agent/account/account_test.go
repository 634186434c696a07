package account_test

import (
	"errors"
	"os"
	"testing"

	"github.com/warren-vm/warren/hostd/internal/agent/account"
	"github.com/warren-vm/warren/internal/contract/envd"
)

func TestLookupTakesEveryFormOfUser(t *testing.T) {
	etc := t.TempDir()
	d := account.NewDirectory(etc)
	expect := func(spec string, want account.User) {
		t.Helper()
		if got, err := d.Lookup(spec); err != nil || got != want {
			t.Errorf("Lookup(%q) = %+v, %v; want %+v", spec, got, err, want)
		}
	}
	// An image may have no tables at all.
	expect("", account.User{Name: "root", Home: "/root"})
	expect("65532:65532", account.User{Name: "65532", UID: 65532, GID: 65532, Home: "/", GroupGiven: true})

	if err := errors.Join(
		os.WriteFile(etc+"/passwd", []byte("# note\n\nbroken\nbad:x:one:1::/:\napp:x:1000:100:App:/srv/app:/bin/sh"), 0o644),
		os.WriteFile(etc+"/group", []byte("staff:x:50:\n"), 0o644),
	); err != nil {
		t.Fatal(err)
	}
	expect("app", account.User{Name: "app", UID: 1000, GID: 100, Home: "/srv/app"})
	expect("1000:staff", account.User{Name: "app", UID: 1000, GID: 50, Home: "/srv/app", GroupGiven: true})
	for _, spec := range []string{"user", "broken", "bad", "app:nogroup", "-1", "4294967295"} {
		if user, err := d.Lookup(spec); !errors.Is(err, envd.Unauthenticated) {
			t.Errorf("Lookup(%q) = %+v, %v; want a refusal", spec, user, err)
		}
	}
}
