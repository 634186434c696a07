package buildcontext

import "testing"

func TestTerraformsStateIsNeitherSentNorHashed(t *testing.T) {
	dir := t.TempDir()
	for _, name := range []string{".terraform.lock.hcl", "main.tf", "sub/tfstate.go"} {
		write(t, dir, name, "1")
	}
	write(t, dir, IgnoreName, "!**/*.tfstate\n!.terraform\n")
	want, before := read(t, dir)
	for _, name := range []string{
		"terraform.tfstate", "terraform.tfstate.backup", "terraform.tfstate.1700000000.backup", ".terraform.tfstate.lock.info", "errored.tfstate",
		"terraform.tfstate.d/prod/terraform.tfstate", ".terraform/environment", "sub/.terraform/modules/a/main.tf", "sub/Prod.TFSTATE", "sub/a.tfstate~",
	} {
		write(t, dir, name, "secret")
	}
	if files, hash := read(t, dir); files != want || hash != before || want != ".dockerignore .terraform.lock.hcl main.tf sub/tfstate.go" {
		t.Errorf("the context holds %s with the hash %s, and held %s with %s", files, hash, want, before)
	}
	// A module that Terraform has downloaded lies in .terraform, and can be a context itself.
	if files, _ := read(t, dir+"/sub/.terraform/modules/a"); files != "main.tf" {
		t.Errorf("the module's context holds %s", files)
	}
}
