# scripts/dist.sh runs this, and sets VERSION.
version: 2
project_name: warren

snapshot:
  version_template: "{{ .Env.VERSION }}"

# Hosts are x86-64 Linux. Every other platform gets only `warren` and the provider.
builds:
  - &program
    id: warren
    main: ./cmd/warren
    binary: warren
    targets: [linux_amd64]
    env: [CGO_ENABLED=0]
    flags: [-buildvcs=false]
    ldflags: ["-s -w -X github.com/warren-vm/warren/internal/version.Version={{ .Version }}"]
  - <<: *program
    id: hostd
    main: ./cmd/warren-hostd
    binary: warren-hostd
  - <<: *program
    id: guest
    main: ./cmd/warren-guest
    binary: warren-guest
  - <<: *program
    id: warren-cross
    targets: [linux_arm64, darwin_amd64, darwin_arm64]
    skip: '{{ isEnvSet "QUICK" }}'
  - &provider
    <<: *program
    id: provider
    main: ./cmd/terraform-provider-warren
    binary: terraform-provider-warren_v{{ .Version }}
  - <<: *provider
    id: provider-cross
    targets: [linux_arm64, darwin_amd64, darwin_arm64, windows_amd64]
    skip: '{{ isEnvSet "QUICK" }}'

archives:
  - id: programs
    ids: [warren, hostd, guest, warren-cross]
    name_template: warren_{{ .Version }}_{{ .Os }}_{{ .Arch }}
    wrap_in_directory: true
    allow_different_binary_count: true
    builds_info: &root { owner: root, group: root }
    files:
      - { src: LICENSE, info: *root }
      - { src: README.md, info: *root }
      - { src: examples/systemd/*, dst: systemd, info: *root }
  - id: provider
    ids: [provider, provider-cross]
    name_template: terraform-provider-warren_{{ .Version }}_{{ .Os }}_{{ .Arch }}
    formats: [zip]
    files: [LICENSE]

nfpms:
  - ids: [warren, hostd, guest, warren-cross]
    formats: [deb]
    file_name_template: warren_{{ .Version }}_{{ .Arch }}
    maintainer: The Warren project
    homepage: https://github.com/warren-vm/warren
    description: microVM sandboxes that start, pause and fork from captures
    section: admin
    priority: optional
    dependencies: [ca-certificates, debian-archive-keyring, e2fsprogs, mmdebstrap]
    suggests: [qemu-system-x86]
    scripts:
      postinstall: scripts/reload-units.sh
      postremove: scripts/reload-units.sh
    contents:
      - { src: LICENSE, dst: /usr/share/doc/warren/copyright, file_info: { mode: 0644 } }
      - src: examples/systemd/warren-{{ if eq .Arch "amd64" }}*{{ else }}server*{{ end }}.service
        dst: /usr/lib/systemd/system/
        file_info: { mode: 0644 }
      - src: examples/systemd/{{ if eq .Arch "amd64" }}*{{ else }}server*{{ end }}.env
        dst: /etc/warren/
        type: config
        file_info: { mode: 0600 }
      - src: examples/systemd/needrestart.conf
        dst: /etc/needrestart/conf.d/warren.conf
        type: config
        file_info: { mode: 0644 }

# The Terraform registry wants the provider's checksums in a file of their own, so dist.sh writes them.
checksum:
  disable: true

changelog:
  disable: true
