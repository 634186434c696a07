package imageref

import (
	"strings"
	"testing"
)

var digest = "sha256:" + strings.Repeat("ab", 32)

func TestSpellingsOfOneNameAreEqual(t *testing.T) {
	for given, want := range map[string]string{
		"python":                              "docker.io/library/python:latest",
		"python:3.12":                         "docker.io/library/python:3.12",
		"index.docker.io/library/python:3.12": "docker.io/library/python:3.12",
		"team/app":                            "docker.io/team/app:latest",
		"localhost/a":                         "localhost/a:latest",
		"Registry.Example:5000/a/b__c:V1":     "registry.example:5000/a/b__c:V1",
		"[::1]:5000/a:1@" + digest:            "[::1]:5000/a@" + digest,
	} {
		if got, err := Parse(given); err != nil || got.String() != want {
			t.Errorf("Parse(%q) = %v, %v; want %s", given, got, err, want)
		}
	}
}

func TestMalformedReferencesAreRefused(t *testing.T) {
	for _, given := range []string{
		"", ":1", "a:", "A:1", "a b", "a\n:1", "host.example/../v2:1", "host.example//a", "host.example/a?b:1", "user@host.example/a",
		"https://host.example/a", "a@sha256:abc", "a@" + strings.ToUpper(digest), strings.Repeat("a", MaxBytes+1),
	} {
		if got, err := Parse(given); err == nil {
			t.Errorf("Parse(%q) = %v, want an error", given, got)
		}
	}
}

func TestTemplateNamesAreNotTakenForImages(t *testing.T) {
	for given, want := range map[string]bool{
		"web": false, "team/web": false, "team/web:default": false,
		"python:3.12": true, "host.example/web": true, "localhost:5000/web:default": true, "web@" + digest: true,
	} {
		if got := Unmistakable(given); got != want {
			t.Errorf("Unmistakable(%q) = %v, want %v", given, got, want)
		}
	}
}
