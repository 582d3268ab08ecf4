# Each target installs the system packages that it needs, and says so.

# Extra flags for go test: make test TESTFLAGS=-race
TESTFLAGS ?=

LINT_VERSION := v2.15.0
LINT_DIR := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/cacheplugin/golangci-lint-$(LINT_VERSION)

.PHONY: test demo lint servers

# Fault tests run native servers of their own, wherever the shared ones come from.
test:
	@scripts/install.sh postgresql redis-server pgbouncer
	go test -count=1 -timeout=20m $(TESTFLAGS) ./...

demo: servers
	go run ./examples/quickstart

lint: $(LINT_DIR)/golangci-lint
	go vet ./...
	$< run --allow-serial-runners

# For targets whose programs call testenv.Start.
servers:
	@scripts/servers.sh

$(LINT_DIR)/golangci-lint:
	GOBIN=$(LINT_DIR) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)

.PHONY: model chaos chaos-mutants chaos-fleet

model:
	@scripts/install.sh spin gcc libc6-dev
	consistency/model/check.sh

CHAOS := go test -count=1 -v -timeout=90m ./integration_test/chaos -run '^TestChaos$$'

# About half an hour.
chaos:
	@scripts/install.sh postgresql redis-server
	$(CHAOS) -chaos.only= -chaos.faults=200 -chaos.repeats=300 -chaos.operations=10000000

# Removes four rules in turn, and requires a stale read each time.
chaos-mutants:
	@scripts/install.sh postgresql redis-server
	integration_test/chaos/mutants.sh

# The pause keeps two cores from saturating.
FLEET := -chaos.processes=50 -chaos.pause=1s -chaos.repeats=5 -chaos.calm=20s -chaos.faults=6 \
	-chaos.only=redis-hung,redis-refused,redis-flushed,redis-values-corrupt,one-cut-off,one-killed-loading

chaos-fleet:
	@scripts/install.sh postgresql redis-server
	$(CHAOS) $(FLEET)
	$(CHAOS) $(FLEET) -chaos.rtt=2ms

.PHONY: storm
storm: servers
	go run ./examples/shop -storm

.PHONY: bench try-install

# Extra flags for the benchmarks: make bench BENCH=Targets BENCHFLAGS=-rounds=15
BENCH ?= .
BENCHFLAGS ?=

bench:
	@scripts/install.sh postgresql redis-server
	go test ./benchmarks -run='^$$' -bench='$(BENCH)' -benchtime=1x -timeout=1h -chart=../docs/performance.svg $(BENCHFLAGS)

try-install: servers
	go test ./integration_test -tags=install -run=TestReadmeProgram -count=1 -v

.PHONY: differential

OPERATIONS ?= 1000000

# Compares generated programs with plain GORM, and reports the hit rate.
differential:
	@scripts/install.sh postgresql redis-server
	DIFFERENTIAL_OPERATIONS=$(OPERATIONS) go test -count=1 -v -timeout=3h ./integration_test/differential -run '^TestSameAsPlainGORM$$'
