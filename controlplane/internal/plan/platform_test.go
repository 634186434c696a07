package plan

import (
	"testing"

	"github.com/warren-vm/warren/controlplane/internal/state"
)

func TestEverySpellingOfTheHostsPlatformBuilds(t *testing.T) {
	for platform, builds := range map[string]bool{
		"linux/x86_64": true, "linux/x86-64": true, "Linux/AMD64": true, "linux/amd64/v2": true, "$BUILDPLATFORM": true,
		"linux/aarch64": false, "linux/386": false, "windows/amd64": false, "what?": false,
	} {
		if _, err := Make(state.Recipe{Dockerfile: "FROM --platform=" + platform + " debian"}, "", sources{}); (err == nil) != builds {
			t.Errorf("--platform=%s gives %v", platform, err)
		}
	}
}
