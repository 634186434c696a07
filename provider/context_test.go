package provider_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/hashicorp/terraform-plugin-testing/helper/resource"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/ensure"
)

func TestAContextLeavesOutStateAndWhatItsDockerfileIgnores(t *testing.T) {
	dir := t.TempDir()
	write := func(files map[string]string) {
		for name, text := range files {
			ensure.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
		}
	}
	write(map[string]string{
		"Dockerfile": "FROM b\n", "Dockerfile.dockerignore": "app.py\n",
		"web.Dockerfile": "FROM a\r\n", "web.Dockerfile.dockerignore": "*.env\n",
	})
	config := template(fmt.Sprintf("dockerfile = file(%q)", filepath.Join(dir, "web.Dockerfile")), fmt.Sprintf("context = %q", dir))
	run(t, &faultyAPI{outcome: client.BuildReady},
		resource.TestStep{Config: config},
		resource.TestStep{PreConfig: func() { write(map[string]string{"secret.env": "1", "terraform.tfstate": "1"}) }, Config: config, PlanOnly: true},
		resource.TestStep{PreConfig: func() { write(map[string]string{"app.py": "1"}) }, Config: config, PlanOnly: true, ExpectNonEmptyPlan: true},
	)
}
