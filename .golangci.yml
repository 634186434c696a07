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
    # The borders between Warren's parts. Go's own internal/ rule guards the rest.
    depguard:
      rules:
        provider:
          files: ["**/provider/**", "**/cmd/terraform-provider-warren/**", "!$test"]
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
          files: ["**/controlplane/client/**", "!$test"]
          list-mode: lax
          deny:
            - pkg: github.com/warren-vm/warren/controlplane/internal
              desc: users import the client, so it must not bring the server with it
            - pkg: github.com/hashicorp/raft
              desc: users import the client, so it must not bring the server with it
        controlplane:
          files: ["**/controlplane/**"]
          list-mode: lax
          deny:
            - pkg: github.com/warren-vm/warren/hostd
              desc: the control plane and hostd meet only at internal/contract/hostrpc
            - pkg: github.com/warren-vm/warren/provider
              desc: the provider is a client of the control plane
        hostd:
          files: ["**/hostd/**", "**/cmd/warren-hostd/**"]
          list-mode: lax
          deny:
            - pkg: github.com/warren-vm/warren/controlplane
              desc: the control plane and hostd meet only at internal/contract/hostrpc
            - pkg: github.com/warren-vm/warren/provider
              desc: the provider is a client of the control plane
        cli:
          files: ["**/cmd/warren/**", "**/cli/**", "**/bench/*.go"]
          list-mode: lax
          deny:
            - pkg: github.com/warren-vm/warren/hostd
              desc: the CLI builds on macOS, so it runs warren-hostd instead of importing it
        guest:
          files: ["**/hostd/guest/**", "**/hostd/internal/agent/**", "**/cmd/warren-guest/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - github.com/creack/pty
            - github.com/hanwen/go-fuse/v2/fuse
            - github.com/vishvananda/netlink
            - github.com/warren-vm/warren/hostd/guest
            - github.com/warren-vm/warren/hostd/internal/agent
            - github.com/warren-vm/warren/internal/await
            - github.com/warren-vm/warren/internal/contract/envd
            - github.com/warren-vm/warren/internal/contract/hostrpc
            - github.com/warren-vm/warren/internal/contract/rpc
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
