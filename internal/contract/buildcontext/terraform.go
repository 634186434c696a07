package buildcontext

import (
	"regexp"
	"slices"
	"strings"
)

// terraformName matches .terraform, and state files with their backups, locks and workspaces, such as
// prod.tfstate, terraform.tfstate.backup and terraform.tfstate.d.
var terraformName = regexp.MustCompile(`(?i)^\.terraform$|\.tfstate([^a-z]|$)`)

// IsTerraformState reports whether a path with slashes is or lies in Terraform's state or its working
// directory. Those hold keys and passwords, so no context has them, whatever its patterns say.
func IsTerraformState(path string) bool {
	return slices.ContainsFunc(strings.Split(path, "/"), terraformName.MatchString)
}
