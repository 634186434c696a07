package state

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/warren-vm/warren/testkit/ensure"
)

// The files in testdata are logs and snapshots as releases wrote them. They are never edited: a new
// command or version gets a new pair of files.

// contains reports whether got has all that want has, since later releases may add fields.
func contains(got, want any) bool {
	switch want := want.(type) {
	case map[string]any:
		object, _ := got.(map[string]any)
		for key, value := range want {
			if !contains(object[key], value) {
				return false
			}
		}
		return true
	case []any:
		list, _ := got.([]any)
		for i, value := range want {
			if len(list) != len(want) || !contains(list[i], value) {
				return false
			}
		}
		return true
	}
	return got == want
}

func wantLines(t *testing.T, got, want []byte) {
	t.Helper()
	parse := func(data []byte) (lines []any) {
		for line := range bytes.Lines(data) {
			var v map[string]any
			ensure.NoError(t, json.Unmarshal(line, &v))
			delete(v, "version") // a release writes its own
			lines = append(lines, v)
		}
		return lines
	}
	if !contains(parse(got), parse(want)) {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
}

func TestEachStoredLogGivesItsStoredSnapshot(t *testing.T) {
	seen := map[reflect.Type]bool{}
	for _, log := range ensure.Value(filepath.Glob("testdata/*-log.jsonl")) {
		replayed, restored := NewStore(), NewStore()
		for line := range bytes.Lines(ensure.Value(os.ReadFile(log))) {
			c := ensure.Value(Decode(line))
			wantLines(t, ensure.Value(Encode(c)), line)
			apply(t, replayed, c)
			seen[reflect.TypeOf(c)] = true
		}
		snapshot := ensure.Value(os.ReadFile(strings.Replace(log, "-log.", "-snapshot.", 1)))
		ensure.NoError(t, restored.Restore(bytes.NewReader(snapshot)))
		for _, s := range []*Store{replayed, restored} {
			wantLines(t, save(s.View()), snapshot)
			if err := checkInvariants(s.View()); err != nil {
				t.Errorf("%s: %v", log, err)
			}
		}
	}
	for name, command := range commandTypes {
		if !seen[command] {
			t.Errorf("no stored log holds the command %s", name)
		}
	}
}

func TestUnreadableDataIsRefusedWhole(t *testing.T) {
	for entry, want := range map[string]string{
		`{"version":3,"type":"add_key","body":{}}`:        "version 3",
		`{"version":1,"type":"add_moon","body":{}}`:       "newer release",
		`{"version":1,"type":"add_key","body":{"key":1}}`: "add_key",
	} {
		if _, err := Decode([]byte(entry)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", entry, err, want)
		}
	}
	s := withTemplate(t)
	before := save(s.View())
	for snapshot, want := range map[string]string{
		`{"version":3}{"end":true}`:                             "version 3",
		`{"version":1}{"table":"moon","record":{}}{"end":true}`: "newer release",
		`{"version":1}{"table":"host","record":{"id":"h"}}`:     "EOF",
	} {
		if err := s.Restore(strings.NewReader(strings.ReplaceAll(snapshot, "}{", "}\n{"))); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", snapshot, err, want)
		}
	}
	if !bytes.Equal(save(s.View()), before) {
		t.Error("a refused snapshot changed the state")
	}
}
