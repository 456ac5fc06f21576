BUF_VERSION      := v1.75.0
LINT_VERSION     := v2.15.0
PROTOC_GO        := v1.36.12
PROTOC_GO_GRPC   := v1.6.2

BIN := $(CURDIR)/bin
APILB_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/apilb
export APILB_CACHE
TOOLS := $(APILB_CACHE)/tools
PROTO_IMAGE := $(TOOLS)/buf build --exclude-source-info

ifeq ($(shell command -v go),)
$(error Go is not on PATH: install Go 1.26 or later)
endif

.PHONY: build static dist demo test-quick test test-versions test-install test-guest simulate bench lint generate check-generated

build: ## Build bin/xds-server, bin/apilb and bin/apilb-proxy.
	go build -o "$(BIN)/" ./cmd/...

static: ## Build them for this machine as the packages have them, in bin/static.
	sh deploy/package/compile.sh "$(BIN)/static"

PLATFORMS ?= linux/amd64 linux/arm64 darwin/amd64 darwin/arm64
dist: ## Build the archives and the Debian packages in dist/. PLATFORMS=linux/amd64 builds fewer.
	sh deploy/package/build.sh dist $(PLATFORMS)

demo: ## Show a plain and a balanced client side by side while their apiserver fails.
	@echo "==> Building the demo"
	@go build -C e2e -o "$(BIN)/demo" ./cmd/demo
	@APILB_KUBERNETES_VERSION="$${APILB_KUBERNETES_VERSION:-1.34}" "$(BIN)/demo"

test-quick: ## Run the unit tests without the race detector. It needs only Go.
	go test ./...

test: ## Run the unit and end-to-end tests.
	go test -race -timeout 20m ./...
	go test -C e2e -race -count=1 -timeout 60m -v . -run '^$$'
	$(MAKE) -j2 --output-sync --no-print-directory test-first-half test-second-half

# The end-to-end tests mostly wait, so two halves run at once, each in its own network namespace. The run of no test above fetches and builds for both.
.PHONY: test-first-half test-second-half
test-first-half:
	go test -C e2e -race -count=1 -timeout 60m -v . -skip '^Test[R-Z]' $(TESTFLAGS)
test-second-half:
	go test -C e2e -race -count=1 -timeout 60m -v . -skip '^Test[^R-Z]' $(TESTFLAGS)

# The end-to-end tests that hold the promises of docs/guarantees.md, in its order, and two of the version itself.
PROMISES := TestPromisesHoldThroughEachFault TestListsSurviveTheirServer TestWriteWhoseServerHangs TestWhichWritesAreFinishedElsewhere \
	TestWatchOnlyClientManagesAlone TestWatchesOnAStuckCache/one TestCachedReadsNeverGoBackInTime TestCachedReadsIncludeOwnWrites \
	TestAMoveNeverTakesBackAGrant TestClientsLeaveASlowServer TestKubeletCertificateGetsNoRequest TestClientGoFeaturesStillWork \
	TestNoObjectStepsBackInAPause TestServersThatHalfWork/./one TestTheServersAreOfTheChosenVersion TestEveryBuiltInGroupIsKnown
VERSIONS ?= 1.33.4 1.34.3 1.35.12 1.36.8 1.37.3
test-versions: ## Run the tests of the promises on each supported Kubernetes. VERSIONS=1.35 runs one.
	@for version in $(VERSIONS); do echo "==> Kubernetes $$version"; \
		APILB_KUBERNETES_VERSION=$$version go test -C e2e -count=1 -timeout 60m -v . -fetch-all=false -run "$$(echo $(PROMISES) | tr ' ' '|')" || exit 1; done

test-install: ## Test the package, the archive, go install and the manual's go mod steps.
	go test -C e2e -count=1 -timeout 20m -v ./install

$(APILB_CACHE)/guest/.installed: e2e/guest/image/build.sh e2e/guest/image/configure.sh
	sh e2e/guest/image/build.sh "$(@D)" && touch "$@"

test-guest: $(APILB_CACHE)/guest/.installed static ## Run apilb node, kubeadm and a kubelet in QEMU. Needs root, qemu-system-x86, mmdebstrap and haproxy.
	sh deploy/package/build.sh "$(BIN)/package" linux/amd64
	CGO_ENABLED=0 go build -C e2e -trimpath -ldflags '-s -w' -o "$(BIN)/static/" ./guest/witness
	APILB_E2E_GUEST="$(<D)" APILB_E2E_PACKAGE="$$(echo "$(BIN)"/package/*.deb)" \
		APILB_E2E_APILB="$(BIN)/static/apilb" APILB_E2E_APILB_PROXY="$(BIN)/static/apilb-proxy" \
		APILB_E2E_XDS_SERVER="$(BIN)/static/xds-server" APILB_E2E_WITNESS="$(BIN)/static/witness" \
		go test -C e2e -count=1 -timeout 2h -v ./guest $(TESTFLAGS)

simulate: ## Run the simulated networks at length, and print the figures.
	GOMAXPROCS=1 GOGC=400 go test ./internal/simulation -count=1 -timeout 2h -v -hours 100 -trials 100 $(TESTFLAGS)

bench: ## Compare apilb with its peers. ONLY=hang,kill runs some; ONLY=list names them all.
	@go build -C e2e -o "$(BIN)/bench" ./cmd/bench
	@"$(BIN)/bench" -only '$(ONLY)' $(BENCHFLAGS)

# $(call tool,NAME,PACKAGE,VERSION) installs a pinned tool once.
define tool
	@test -e $(TOOLS)/.$(1)-$(3) || { echo "==> Fetching and building $(1) $(3)"; \
		GOBIN=$(TOOLS) go install $(2)@$(3) && rm -f $(TOOLS)/.$(1)-v* && touch $(TOOLS)/.$(1)-$(3); }
endef

.PHONY: buf
buf:
	$(call tool,buf,github.com/bufbuild/buf/cmd/buf,$(BUF_VERSION))
	$(call tool,protoc-gen-go,google.golang.org/protobuf/cmd/protoc-gen-go,$(PROTOC_GO))
	$(call tool,protoc-gen-go-grpc,google.golang.org/grpc/cmd/protoc-gen-go-grpc,$(PROTOC_GO_GRPC))

generate: buf ## Regenerate the Go code in proto/ and docs/reference.md, and bring the lists in api/ up to date.
	$(TOOLS)/buf breaking --against api/proto.json
	PATH="$(TOOLS):$$PATH" buf generate
	$(PROTO_IMAGE) -o api/proto.json
	go test ./cmd/xds-server -run TestReferenceIsCurrent -update
	go test ./api -update

check-generated: buf ## Fail if the messages have changed in a way that breaks, or what is made from them is stale.
	$(TOOLS)/buf breaking --against api/proto.json
	@out=$$(mktemp -d) && trap 'rm -rf "$$out"' EXIT && PATH="$(TOOLS):$$PATH" buf generate -o "$$out" && \
		diff -r -x '*.proto' -x messages.go -x '*_test.go' proto "$$out/proto" && $(PROTO_IMAGE) -o "$$out/now.binpb" && \
		$(TOOLS)/buf breaking api/proto.json --against "$$out/now.binpb" || { echo "The generated code is stale: run make generate"; exit 1; }

lint: check-generated ## Run buf lint, go vet and golangci-lint on both modules.
	$(call tool,golangci-lint,github.com/golangci/golangci-lint/v2/cmd/golangci-lint,$(LINT_VERSION))
	$(TOOLS)/buf lint
	for module in . e2e; do (cd $$module && go mod tidy -diff && go vet ./... && $(TOOLS)/golangci-lint run) || exit 1; done
