# Each target installs what it needs and the machine lacks: see scripts/deps.sh.

SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.NOTPARALLEL:

TOOLS := $(CURDIR)/.tools
export PATH := $(TOOLS)/bin:$(PATH):/usr/sbin:/sbin
export CGO_ENABLED := 0
export CHECKPOINT_DISABLE := 1
# The linter's cache holds absolute paths, so a shared one reports another checkout's files.
export GOLANGCI_LINT_CACHE := $(TOOLS)/lint-cache

VERSION ?= $(or $(patsubst v%,%,$(shell git describe --tags --match 'v[0-9]*' --dirty 2>/dev/null)),0.0.0-dev)
LDFLAGS := -X github.com/warren-vm/warren/internal/version.Version=$(VERSION)
GO_BUILD := go build -buildvcs=false -ldflags '$(LDFLAGS)'

# More flags for go test, as in: sudo make test TESTFLAGS='-run Terraform -v'
TESTFLAGS ?=
TEST_TIMEOUT := 20m
# `make lint` vets. Doing so here too would add minutes to a run from cold caches.
GO_TEST = scripts/isolate.sh go test -count=1 -vet=off -timeout $(TEST_TIMEOUT)
# The longest come first, so that the others run beside them.
PACKAGES := ./e2e ./hostd/internal/vm/vmm ./...
# With RACE=1 all but these run under the race detector. They spend their time in other processes.
UNRACED := ./e2e/... ./hostd/internal/vm/vmm ./provider/... ./cmd/...

.PHONY: build deps demo lint cross test test-full test-lab test-soak test-bin docs docs-check dist clean root

build:
	@scripts/deps.sh build
	$(GO_BUILD) -o bin/ ./cmd/...

deps:
	@scripts/deps.sh test lint
	go mod download

demo: root build
	@scripts/deps.sh demo
	bin/warren setup
	@scripts/isolate.sh scripts/demo.sh

# The tests' programs can be made to die at named points.
test-bin: root build
	@scripts/deps.sh test
	$(GO_BUILD) -tags crashpoints -o '$(TOOLS)/testbin/' ./cmd/...
	bin/warren setup
	@go list -deps -test ./... >/dev/null # downloads modules while there is a network

test test-full test-lab test-soak: export WARREN_TEST_BIN := $(TOOLS)/testbin

RUN_TESTS = $(GO_TEST) $(PACKAGES) $(TESTFLAGS)
RUN_LAB = scripts/isolate.sh go run ./e2e/lab -v

# The end-to-end tests leave one core idle much of the time, which the race detector gets.
test: test-bin
ifdef RACE
	@status=0; \
	$(GO_TEST) $(UNRACED) $(TESTFLAGS) & unraced=$$!; \
	CGO_ENABLED=1 $(GO_TEST) -race -p 1 $$(go list ./... | grep -vxFf <(go list $(UNRACED))) $(TESTFLAGS) || status=1; \
	wait $$unraced || status=1; \
	exit $$status
else
	$(RUN_TESTS)
endif

# The lab has one processor, so it runs beside the other tests. All end-to-end tests take it about
# an hour, so here it runs those that depend most on the driver.
LAB_E2E := ^Test(StateSurvives|StateInHostSwap|SandboxesOutliveHostd|ForksDiffer|Ublk)
# The quickstart, a build, an image, kernel modules, a persistent volume, a drain and memory pressure.
LAB_FEATURES := ^Test(QuickstartOnFirecracker|ARebuildRuns|AnImageStartsByName|ModulesLoad|AMountLasts|ADrainMoves|GuestsThatWantTwice)
LAB_DRIVES = $(RUN_LAB) -run 'FrontEnds|Ublk' ./hostd/internal/storage ./hostd/internal/storage/fusefs
LAB_DEB := $(TOOLS)/dist/warren_0.1.0_amd64.deb
LAB_SYSTEMD = QUICK=1 scripts/dist.sh 0.1.0 '$(TOOLS)/dist' && WARREN_TEST_DEB='$(LAB_DEB)' $(RUN_LAB) -systemd -with '$(LAB_DEB)' ./e2e/systemd
test-full: export WARREN_TEST_FULL := 1
test-full: TEST_TIMEOUT := 3h
test-full: cross test-bin
	@scripts/deps.sh examples harnesses validators browser dist
	@status=0 lab=; \
	if command -v firecracker >/dev/null || compgen -G "$${WARREN_ASSETS_DIR:-/var/cache/warren}/firecracker/*" >/dev/null; then \
		{ $(RUN_LAB) ./hostd/internal/vm/vmm/... ./hostd/internal/vm/cgroup ./hostd/internal/vm/network && \
			$(LAB_DRIVES) && $(RUN_LAB) -run '$(LAB_E2E)|$(LAB_FEATURES)' ./e2e && $(LAB_SYSTEMD); } >'$(TOOLS)/lab.log' 2>&1 & lab=$$!; \
		echo "The lab's output goes to $(TOOLS)/lab.log, and is shown at the end."; \
	fi; \
	$(RUN_TESTS) || status=1; \
	if [ -n "$$lab" ]; then \
		wait $$lab || status=1; cat '$(TOOLS)/lab.log'; \
	else \
		echo "The lab did NOT run, so Firecracker is untested: firecracker and jailer are not on PATH."; \
	fi; \
	exit $$status

test-lab: test-bin
	$(RUN_LAB)
	$(LAB_DRIVES)

SOAK ?= 30m
test-soak: TEST_TIMEOUT := 0
test-soak: test-bin
	WARREN_TEST_SOAK='$(SOAK)' $(GO_TEST) -v -run '^TestSoak$$' ./e2e

lint:
	@scripts/deps.sh lint
	go vet -tags crashpoints ./...
	golangci-lint run
	terraform fmt -check -diff -recursive examples
	'$(TOOLS)/venv/bin/ruff' check
	'$(TOOLS)/venv/bin/ruff' format --check examples e2e
	'$(TOOLS)/venv/bin/mypy'
	node_modules/.bin/tsc
	node_modules/.bin/tsc --project controlplane/internal/console
	node_modules/.bin/eslint

cross:
	@scripts/deps.sh build
	GOOS=darwin GOARCH=arm64 go build ./cmd/terraform-provider-warren ./cmd/warren
	GOOS=windows GOARCH=amd64 go build -o /dev/null ./cmd/terraform-provider-warren

docs: build
	@scripts/deps.sh docs
	scripts/docs.sh

docs-check: build
	@scripts/deps.sh docs
	scripts/docs.sh --check

# With QUICK=1, only for x86-64 Linux.
dist:
	@scripts/deps.sh dist
	scripts/dist.sh '$(VERSION)'

clean:
	rm -rf bin dist .tools node_modules

root:
	@[ "$$(id -u)" = 0 ] || { echo "This runs virtual machines and needs root: sudo make $(MAKECMDGOALS)" >&2; exit 1; }
