package command

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/hostd/internal/assets"
	"github.com/warren-vm/warren/hostd/internal/hostcheck"
	"github.com/warren-vm/warren/hostd/internal/platform"
	"github.com/warren-vm/warren/hostd/internal/volumeapi"
)

func newSetupCommand() *cobra.Command {
	var host platform.Options
	var mirror string
	cmd := &cobra.Command{
		Use:   "setup",
		Short: "Prepare the guest kernel, the base image and, where KVM is usable, Firecracker",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			vmm, err := hostcheck.ChooseVMM(host.VMM, host.Kernel != "")
			if err != nil {
				return err
			}
			err = assets.Setup(cmd.Context(), assets.Options{
				Dir: host.AssetsDir, AgentPath: platform.AgentPath(), Firecracker: vmm == "firecracker",
				Mirror: mirror, Progress: cmd.ErrOrStderr(),
			})
			if err == nil {
				cmd.Printf("Ready to run sandboxes on %s, with the files in %s.\n", vmm, host.AssetsDir)
			}
			return err
		},
	}
	platformFlags(cmd.Flags(), &host)
	cmd.Flags().StringVar(&mirror, "debian-mirror", "", "URL of a Debian mirror, then optionally a comma and that of its security archive")
	return cmd
}

func newDoctorCommand() *cobra.Command {
	var dir, kernel, output string
	var block volumeapi.Block
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Say what this host can run, and how to mend what it cannot",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			show, ok := map[string]func(io.Writer, []hostcheck.Result) error{"table": showTable, "json": showJSON}[output]
			if !ok {
				return fmt.Errorf("--output is %q, and must be table or json", output)
			}
			results := append(hostcheck.Run(dir, platform.AgentPath(), kernel), hostcheck.Block(block))
			if err := show(cmd.OutOrStdout(), results); err != nil {
				return err
			}
			if slices.ContainsFunc(results, func(r hostcheck.Result) bool { return r.Status == hostcheck.Fail }) {
				return errors.New("this host cannot run sandboxes until the failed checks are mended")
			}
			return nil
		},
	}
	assetsFlag(cmd.Flags(), &dir)
	blockFlag(cmd.Flags(), &block)
	cmd.Flags().StringVar(&kernel, "kernel", "", "ELF guest kernel that hostd will be given, as on a PVM host")
	cmd.Flags().StringVarP(&output, "output", "o", "table", "table or json")
	return cmd
}

func showJSON(w io.Writer, results []hostcheck.Result) error {
	e := json.NewEncoder(w)
	e.SetIndent("", "  ")
	return e.Encode(results)
}

func showTable(w io.Writer, results []hostcheck.Result) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for _, r := range results {
		fmt.Fprintf(table, "%s\t%s\t%s\n", r.Status, r.Name, r.Detail)
		if r.Fix != "" {
			fmt.Fprintf(table, "\t\t-> %s\n", r.Fix)
		}
	}
	return table.Flush()
}
