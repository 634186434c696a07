package plan

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/internal/state"
)

// The examples' own tests replace the first stage, so this is what checks it.
func TestTheExamplesDockerfilesInstallTheirPackagesAndCopyFilesThatExist(t *testing.T) {
	paths, _ := filepath.Glob("../../../examples/*/template/Dockerfile")
	if len(paths) == 0 {
		t.Fatal("no example was found")
	}
	for _, path := range paths {
		text, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		final := planned(t, state.Recipe{Dockerfile: string(text), Context: "upload"})
		if steps := strings.Join(actions(final), "\n"); final.Base.Capture.ID != "base" || !strings.Contains(steps, "apt-get install") {
			t.Errorf("%s starts from %s, with the steps\n%s", path, final.Base.Capture.ID, steps)
		}
		for stage := final; stage != nil; stage = stage.Parent {
			for _, step := range stage.Steps {
				if step.Copy == nil {
					continue
				}
				for _, source := range step.Copy.Sources {
					if found, _ := filepath.Glob(filepath.Join(filepath.Dir(path), source)); len(found) == 0 {
						t.Errorf("%s copies %s, which is missing", path, source)
					}
				}
			}
		}
	}
}
