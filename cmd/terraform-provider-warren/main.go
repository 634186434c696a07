// Command terraform-provider-warren is the plugin that Terraform runs to manage a Warren cluster.
package main

import (
	"context"
	"flag"
	"fmt"
	"os"

	tfprovider "github.com/hashicorp/terraform-plugin-framework/provider"
	"github.com/hashicorp/terraform-plugin-framework/providerserver"

	"github.com/warren-vm/warren/internal/version"
	"github.com/warren-vm/warren/provider"
)

func main() {
	debug := flag.Bool("debug", false, "run on its own, for a debugger, and print how Terraform attaches")
	flag.Parse()
	err := providerserver.Serve(context.Background(),
		func() tfprovider.Provider { return provider.New(provider.Config{Version: version.String()}) },
		providerserver.ServeOpts{Address: "registry.terraform.io/warren-vm/warren", ProtocolVersion: 6, Debug: *debug})
	if err != nil {
		fmt.Fprintln(os.Stderr, "terraform-provider-warren:", err)
		os.Exit(1)
	}
}
