package cli

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/warren-vm/warren/testkit/ensure"
)

func TestSecretsAreReadAsDockerReadsThem(t *testing.T) {
	t.Chdir(t.TempDir())
	t.Setenv("TOKEN", "from the variable")
	ensure.NoError(t, os.WriteFile("key", []byte("from\xff the file\n"), 0o600))
	ensure.NoError(t, os.WriteFile("large", make([]byte, maxSecretBytes+1), 0o600))
	for flag, want := range map[string]string{
		"id=a,src=key": "from\xff the file\n", "type=file,source=key,id=a": "from\xff the file\n", "id=key": "from\xff the file\n",
		"id=a,env=TOKEN": "from the variable", "id=TOKEN": "from the variable", "type=env,id=a,src=TOKEN": "from the variable",
		"id=a,env=UNSET_TOKEN": "is not set", "id=a,src=absent": "absent", "id=a,src=large": "500 KiB", "a=hunter2": "id=ID,src=FILE", "src=key": "id=ID",
	} {
		secrets, err := readSecrets([]string{flag})
		got := fmt.Sprint(err)
		for _, value := range secrets {
			got = string(value)
		}
		if !strings.Contains(got, want) || strings.Contains(got, "hunter2") {
			t.Errorf("--secret %s gives %q, want %q", flag, got, want)
		}
	}
}
