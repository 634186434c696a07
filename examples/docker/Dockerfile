# One image for the control plane, hostd and the storage server. From the repository's root:
#   docker build --file examples/docker/Dockerfile --tag warren .

FROM golang:1.26-bookworm AS build
ENV CGO_ENABLED=0 GOTOOLCHAIN=auto
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY bench bench
COPY cli cli
COPY cmd cmd
COPY controlplane controlplane
COPY hostd hostd
COPY internal internal
COPY testkit testkit
ARG VERSION=0.0.0-dev
RUN go build -trimpath -ldflags "-s -w -X github.com/warren-vm/warren/internal/version.Version=$VERSION" \
    -o /out/ ./cmd/warren ./cmd/warren-hostd ./cmd/warren-guest

FROM debian:bookworm-slim
# QEMU is for WARREN_VMM=qemu, on hosts without KVM. With KVM, `warren setup` downloads Firecracker.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates debian-archive-keyring e2fsprogs mmdebstrap qemu-system-x86 \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 65532 -g 65532 -m 700 /var/lib/warren-server
COPY --from=build /out/ /usr/bin/
CMD ["warren", "server"]
