version: "2"

run:
  timeout: 15m

linters:
  default: standard
  enable:
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - misspell
    - nilnesserr
    - nolintlint
    - revive
    - unconvert
    - usestdlibvars
    - wastedassign
  settings:
    nolintlint:
      require-explanation: true
      require-specific: true
    revive:
      rules:
        - name: context-as-argument
          arguments:
            - allowTypesBefore: "*testing.T,testing.TB"
        - name: error-naming
        - name: exported
          arguments: [disableStutteringCheck]
        - name: package-comments
        - name: receiver-naming
    # The borders between Warren's parts. Go's own internal/ rule guards the rest. A name matches every
    # import that begins with it, unless it ends in $. In a lax rule, the longer of two matches wins.
    depguard:
      rules:
        shared:
          files: ["${config-path}/internal/**"]
          list-mode: lax
          deny:
            - pkg: github.com/warren-vm/warren/
              desc: internal/ is what the parts share, so it imports none of them
          allow:
            - github.com/warren-vm/warren/internal/
            - github.com/warren-vm/warren/testkit/ # only in tests, by the next rule
        testkit:
          files: ["!$test", "!${config-path}/bench/**", "!${config-path}/testkit/**", "!${config-path}/e2e/**"]
          list-mode: lax
          deny:
            - pkg: github.com/warren-vm/warren/testkit
              desc: only tests and benchmarks use test images, simulated hosts and the harness
        provider:
          files: ["${config-path}/provider/**", "${config-path}/cmd/terraform-provider-warren/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - github.com/hashicorp/terraform-plugin-
            - github.com/warren-vm/warren/controlplane/client
            # Reads a Dockerfile's context on the user's machine, as the CLI does.
            - github.com/warren-vm/warren/internal/contract/buildcontext
            - github.com/warren-vm/warren/internal/flagenv
            - github.com/warren-vm/warren/internal/version
            - github.com/warren-vm/warren/provider
        client:
          files: ["${config-path}/controlplane/client/**", "!$test"]
          list-mode: lax
          deny:
            - pkg: github.com/warren-vm/warren/controlplane/internal
              desc: users import the client, so it must not bring the server with it
            - pkg: github.com/hashicorp/raft
              desc: users import the client, so it must not bring the server with it
        controlplane:
          files: ["${config-path}/controlplane/**"]
          list-mode: lax
          deny:
            - pkg: github.com/warren-vm/warren/
              desc: the control plane imports no other part, and meets hostd only at internal/contract/hostrpc
          allow:
            - github.com/warren-vm/warren/controlplane
            - github.com/warren-vm/warren/internal/
            - github.com/warren-vm/warren/testkit/ # only in tests
        cli:
          files: ["${config-path}/cmd/warren/**", "${config-path}/cli/**", "${config-path}/bench/**", "${config-path}/testkit/**"]
          list-mode: lax
          deny:
            - pkg: github.com/warren-vm/warren/hostd
              desc: the CLI builds on macOS, so it and its test kit run warren-hostd instead of importing it
        # This also keeps bench and cli, and the test images and simulated hosts that they import, out of
        # warren-hostd and warren-guest.
        host:
          files: ["${config-path}/hostd/**", "${config-path}/cmd/warren-hostd/**"]
          list-mode: lax
          deny:
            - pkg: github.com/warren-vm/warren/
              desc: a host's programs import no other part, and meet the control plane only at internal/contract/hostrpc
          allow:
            - github.com/warren-vm/warren/hostd
            - github.com/warren-vm/warren/internal/
            - github.com/warren-vm/warren/testkit/ # only in tests
        # hostd itself, without the two other programs and the command line that starts the storage server.
        hostd:
          files:
            - "${config-path}/hostd/**"
            - "!${config-path}/hostd/guest/**"
            - "!${config-path}/hostd/internal/agent/**"
            - "!${config-path}/hostd/internal/command/**"
            - "!${config-path}/hostd/internal/storage/**"
            - "!$test"
          list-mode: lax
          deny:
            - { pkg: github.com/warren-vm/warren/hostd/guest, desc: &agentapi hostd meets the guest agent only at agentapi }
            - { pkg: github.com/warren-vm/warren/hostd/internal/agent$, desc: *agentapi }
            - { pkg: github.com/warren-vm/warren/hostd/internal/agent/, desc: *agentapi }
            - { pkg: github.com/warren-vm/warren/hostd/internal/storage$, desc: &storageapi hostd meets the storage server only at storageapi }
            - { pkg: github.com/warren-vm/warren/hostd/internal/storage/, desc: *storageapi }
          allow:
            # A build packs the archive of a COPY, and the agent unpacks it. One package holds both ends.
            - github.com/warren-vm/warren/hostd/internal/agent/filecopy$
            # A capture writes changed pages straight into the files of a new layer, to avoid a round trip for each.
            - github.com/warren-vm/warren/hostd/internal/storage/layer$
            # Volumes keep their objects behind the Store interface, which storageapi implements over its socket.
            - github.com/warren-vm/warren/hostd/internal/storage/store$
            # `warren doctor` asks whether the kernel has ublk before any storage server runs.
            - github.com/warren-vm/warren/hostd/internal/storage/ublk$
        command:
          files: ["${config-path}/hostd/internal/command/**", "!$test"]
          list-mode: lax
          deny:
            - { pkg: github.com/warren-vm/warren/hostd/guest, desc: *agentapi }
            - { pkg: github.com/warren-vm/warren/hostd/internal/agent$, desc: *agentapi }
            - { pkg: github.com/warren-vm/warren/hostd/internal/agent/, desc: *agentapi }
            - { pkg: github.com/warren-vm/warren/hostd/internal/storage/, desc: the command line only starts the storage server }
        storage:
          files: ["${config-path}/hostd/internal/storage/**", "!$test"]
          list-mode: lax
          deny:
            - pkg: github.com/warren-vm/warren/hostd
              desc: the storage server meets hostd only at storageapi, and never meets the guest agent
          allow:
            - github.com/warren-vm/warren/hostd/internal/linux/
            - github.com/warren-vm/warren/hostd/internal/storage # and storageapi
            # Images that are not converted are read from their registry, with the client and the rules of a pull.
            - github.com/warren-vm/warren/hostd/internal/image/registry$
            # The storage server freezes VMs whose lease lapses while hostd is down.
            - github.com/warren-vm/warren/hostd/internal/vm/lease$
            # It serves volumes' objects to hostd, and checks their folders and sizes.
            - github.com/warren-vm/warren/hostd/internal/volume/volumelog$
        guest:
          files: ["${config-path}/hostd/guest/**", "${config-path}/hostd/internal/agent/**", "${config-path}/hostd/internal/agentapi/**", "${config-path}/cmd/warren-guest/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - github.com/creack/pty
            - github.com/hanwen/go-fuse/v2/fuse
            - github.com/moby/patternmatcher
            - github.com/tonistiigi/dchapes-mode
            - github.com/vishvananda/netlink
            - github.com/warren-vm/warren/hostd/guest
            - github.com/warren-vm/warren/hostd/internal/agent # and agentapi
            - github.com/warren-vm/warren/internal/await
            - github.com/warren-vm/warren/internal/contract/envd
            - github.com/warren-vm/warren/internal/contract/hostrpc
            - github.com/warren-vm/warren/internal/contract/rpc
            - github.com/warren-vm/warren/internal/machine/modules
            - github.com/warren-vm/warren/internal/version
            - golang.org/x/
            - google.golang.org/protobuf
  exclusions:
    presets:
      - std-error-handling
    paths:
      - node_modules

formatters:
  enable:
    - gofmt
    - goimports
  settings:
    goimports:
      local-prefixes:
        - github.com/warren-vm/warren

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
