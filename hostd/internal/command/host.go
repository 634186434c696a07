package command

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/warren-vm/warren/hostd/internal/daemon"
	"github.com/warren-vm/warren/hostd/internal/setup/assets"
	"github.com/warren-vm/warren/hostd/internal/setup/hostcheck"
	"github.com/warren-vm/warren/hostd/internal/setup/platform"
	"github.com/warren-vm/warren/hostd/internal/storageapi"
	"github.com/warren-vm/warren/internal/flagenv"
	"github.com/warren-vm/warren/internal/machine/assetdir"
)

func newSetupCommand() *cobra.Command {
	var host platform.Options
	var o assets.Options
	cmd := &cobra.Command{
		Use:   "setup",
		Short: "Prepare the guest kernel, the base image and, where KVM is usable, Firecracker",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := hostcheck.CheckVMMFlag(host.VMM); err != nil {
				return err
			}
			o.Dir, o.AgentPath, o.Progress = host.AssetsDir, platform.AgentPath(), cmd.ErrOrStderr()
			o.Firecracker = hostcheck.OrEmulator(host.VMM, host.Kernel != "", hostcheck.KVM()) != "qemu"
			if err := assets.Setup(cmd.Context(), o); err != nil {
				return err
			}
			if vmm, err := hostcheck.ChooseVMM(host.VMM, host.Kernel != ""); err != nil {
				cmd.Printf("Ready for `warren dev` on the emulator, with the files in %s.\nhostd by itself will not start here: %v.\n", host.AssetsDir, err)
			} else {
				cmd.Printf("Ready to run sandboxes on %s, with the files in %s.\n", vmm, host.AssetsDir)
			}
			return nil
		},
	}
	f := cmd.Flags()
	platformFlags(f, &host)
	f.StringVar(&o.Mirror, "debian-mirror", "", "URL of a Debian mirror, then optionally a comma and that of its security archive")
	f.StringVar(&o.FirecrackerVersion, "firecracker-version", "", "release of Firecracker to use from now on (default: the last one given, or "+assetdir.FirecrackerVersion+")")
	f.StringVar(&o.FirecrackerSHA256, "firecracker-sha256", "", "SHA-256 of that release's archive for x86_64")
	return cmd
}

func newDoctorCommand() *cobra.Command {
	var host platform.Options
	var maxSandboxes int
	var output, dataDir, store string
	var onlyStore bool
	var block storageapi.Block
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Say what this host can run, and how to mend what it cannot",
		Args:  cobra.NoArgs,
		// Only the command line asks for the store's trial. Where hostd's WARREN_STORE is set, doctor still checks the host.
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			onlyStore = cmd.Flags().Changed("store")
			return flagenv.Apply(cmd.Flags())
		},
		RunE: func(cmd *cobra.Command, _ []string) error {
			show, ok := map[string]func(io.Writer, []hostcheck.Result) error{"table": showTable, "json": showJSON}[output]
			if !ok {
				return fmt.Errorf("--output is %q, and must be table or json", output)
			}
			report := func(results []hostcheck.Result, failure string) error {
				if err := show(cmd.OutOrStdout(), results); err != nil {
					return err
				}
				if slices.ContainsFunc(results, func(r hostcheck.Result) bool { return r.Status == hostcheck.Fail }) {
					return errors.New(failure + " until the failed checks are mended")
				}
				return nil
			}
			if onlyStore {
				return report(hostcheck.TryStore(cmd.Context(), store), "this store is not fit for Warren")
			}
			if err := hostcheck.CheckVMMFlag(host.VMM); err != nil {
				return err
			}
			if maxSandboxes < 0 {
				return fmt.Errorf("--max-sandboxes is %d, and must be positive", maxSandboxes)
			}
			results := append(hostcheck.Run(hostcheck.Options{
				VMM: host.VMM, Kernel: host.Kernel, AssetsDir: host.AssetsDir, AgentPath: platform.AgentPath(),
				MaxSandboxes: cmp.Or(maxSandboxes, daemon.DefaultMaxSandboxes),
			}), hostcheck.Block(block), hostcheck.Store(cmd.Context(), dataDir))
			return report(results, "this host cannot run sandboxes")
		},
	}
	platformFlags(cmd.Flags(), &host)
	blockFlag(cmd.Flags(), &block)
	dataDirFlag(cmd.Flags(), &dataDir)
	cmd.Flags().IntVar(&maxSandboxes, "max-sandboxes", daemon.DefaultMaxSandboxes, "the value that hostd will be given")
	cmd.Flags().StringVar(&store, "store", "", "instead of checking this host, try every operation on this directory or s3://bucket/prefix")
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
